"""Joining a Ray cluster that is already running."""

import contextlib
import importlib.util
import logging
import os
import signal
import socket
from collections.abc import Iterator
from typing import Any
from urllib.parse import urlsplit

from duo_scale.config.environment import CHECKSUM_VARIABLE, PATIENCE_VARIABLE, STALL_VARIABLE
from duo_scale.config.site import Site
from duo_scale.errors import RayRefusedError, UserError
from duo_scale.version import PACKAGE

TOKEN_ADVICE = "set RAY_AUTH_MODE=token, and put the cluster's token in RAY_AUTH_TOKEN or ~/.ray/auth_token"
# No keys: Ray shows a job's environment in its dashboard and logs. Nodes bring their own.
_PASSED_ON = (
    "AWS_ENDPOINT_URL",
    "AWS_REGION",
    "AWS_DEFAULT_REGION",
    "AZURE_STORAGE_ACCOUNT_NAME",
    "STORAGE_EMULATOR_HOST",
    "WANDB_BASE_URL",
    "WANDB_DIR",
    "WANDB_ENTITY",
    "WANDB_MODE",
    "WANDB_PROJECT",
    CHECKSUM_VARIABLE,
    PATIENCE_VARIABLE,
    STALL_VARIABLE,
)
_PROBE_SECONDS = 10


def in_ray_job() -> bool:
    return "RAY_JOB_CONFIG_JSON_ENV_VAR" in os.environ


def in_kuberay_job() -> bool:
    """Says whether KubeRay runs this command. It rents a new cluster for any status but 0, to try again."""
    return in_ray_job() and "KUBERNETES_SERVICE_HOST" in os.environ


def cluster_address(site: Site) -> str | None:
    """Returns the address of the cluster to use, or None for a private Ray.

    A Ray job stays on the cluster that runs it, whatever its profile says.
    """
    from_profile = site.ray.address if site.ray and not in_ray_job() else None
    address = from_profile or os.environ.get("RAY_ADDRESS")
    if address and "://" in address and not is_job_server(address):
        raise UserError(
            "Ray Train cannot run over Ray Client; give the job server's address, as http://HOST:8265, or "
            "HOST:6379 from a node of the cluster"
        )
    return None if address in ("", "local") else address


def is_job_server(address: str) -> bool:
    return address.startswith(("http://", "https://"))


def passed_on() -> dict[str, str]:
    """Returns the variables of this environment that the cluster's workers get as defaults."""
    return {name: os.environ[name] for name in _PASSED_ON if name in os.environ}


def our_code() -> dict[str, Any]:
    """Returns a runtime environment in which every node runs this very code."""
    return {"py_modules": [str(PACKAGE)], "excludes": ["__pycache__"]}


def require_ray() -> None:
    if not importlib.util.find_spec("ray"):
        raise RayRefusedError("Ray is not installed; install ray[default,train], or use --on local")


def probe_address(address: str) -> None:
    """Fails at once if nothing listens at the address, which Ray itself would try for many minutes."""
    if address == "auto":
        return
    try:
        parts = urlsplit(address if "://" in address else f"//{address}")
        port = parts.port or {"http": 80, "https": 443}.get(parts.scheme)
        if not parts.hostname or not port:
            raise ValueError
    except ValueError:
        raise UserError(f"{address!r} is not a Ray address; write HOST:PORT or http://HOST:PORT") from None
    try:
        socket.create_connection((parts.hostname, port), _PROBE_SECONDS).close()
    except OSError as error:
        raise RayRefusedError(
            f"Ray is unreachable at {address} ({error.strerror or error}); check the address, and that the "
            "head is up"
        ) from None


@contextlib.contextmanager
def keeping_sigterm() -> Iterator[None]:
    """Restores the handler of SIGTERM after a block, since that of `ray.init` exits with nothing saved."""
    handler = signal.getsignal(signal.SIGTERM)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, handler)


@contextlib.contextmanager
def connected(address: str, with_code: bool = True) -> Iterator[None]:
    """Connects this process to the cluster for the length of a block."""
    probe_address(address)
    import ray

    # A job has its own runtime environment, and Ray refuses to merge two lists of modules.
    runtime_env = our_code() if with_code and not in_ray_job() else None
    try:
        with keeping_sigterm():
            ray.init(address, runtime_env=runtime_env, log_to_driver=False, logging_level=logging.ERROR)
    # Ray has many kinds of error for this, and some are plain ones.
    except Exception as error:
        raise RayRefusedError(f"cannot join the Ray cluster at {address}: {refusal(error)}") from None
    try:
        yield
    finally:
        ray.shutdown()


def refusal(error: Exception) -> str:
    """Words the reason why Ray refused a connection, with the fix where one is known."""
    text = " ".join(str(error).split())
    if "Authentication" in type(error).__name__ or "uthenticat" in text or "Unauthorized" in text:
        return f"it did not accept our token; {TOKEN_ADVICE}"
    if "Version mismatch" in text:
        return f"{text} Install the cluster's versions here"
    return text[:500]
