"""A private Ray instance that listens on loopback and contacts nothing outside this machine."""

import contextlib
import logging
import secrets
import socket
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

from duo_scale.backends.ray.connect import keeping_sigterm
from duo_scale.errors import UserError, WorkerLostError, first_line
from duo_scale.runtime.processes import environment, shielding_children

_OBJECT_STORE_BYTES = 200 * 2**20
# Ray's sockets lie some 70 characters below its folder, and a socket's path may have 107.
_LONGEST_TEMP_FOLDER = 20


def scratch_folder() -> "tempfile.TemporaryDirectory[str]":
    """Returns a temporary folder whose path is short enough for Ray's sockets."""
    parent = tempfile.gettempdir() if len(tempfile.gettempdir()) <= _LONGEST_TEMP_FOLDER else "/tmp"
    return tempfile.TemporaryDirectory(prefix="duo-", dir=parent, ignore_cleanup_errors=True)


@contextlib.contextmanager
def embedded_ray(cpus: int, gpus: int, folder: str) -> Iterator[None]:
    """Runs a private Ray for the length of a block.

    Ray's processes get the scratch `folder` as their HOME, so workers must be given the real one back.
    """
    if "ray" in sys.modules and sys.modules["ray"]._private.ray_constants.ENABLE_RAY_CLUSTER:
        raise UserError("Ray was imported before it could be confined to loopback; use --on local")
    with socket.socket() as closed_port:
        scratch = Path(folder)
        # Without this file in its HOME, Ray asks three clouds' metadata servers where it is.
        (scratch / "ray_bootstrap_config.yaml").write_text("{}")
        (scratch / "token").write_text(secrets.token_hex(32))
        # Ray posts one usage report even when told not to. This port is ours, and accepts nothing.
        closed_port.bind(("127.0.0.1", 0))
        with environment(
            RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0",
            RAY_USAGE_STATS_ENABLED="0",
            RAY_USAGE_STATS_REPORT_URL=f"http://127.0.0.1:{closed_port.getsockname()[1]}/",
            RAY_AUTH_MODE="token",
            RAY_AUTH_TOKEN=None,
            RAY_AUTH_TOKEN_PATH=str(scratch / "token"),
            RAY_TRAIN_METRICS_ENABLED="0",
            # Ray runs workers at the lowest priority, so any other program would starve them.
            RAY_worker_niceness="0",
            RAY_CHDIR_TO_TRIAL_DIR="0",
            RAY_ACCEL_ENV_VAR_OVERRIDE_ON_ZERO="0",
        ):
            import ray

            try:
                with environment(HOME=folder), shielding_children(), keeping_sigterm():
                    _start(cpus, gpus, folder)
                yield
            finally:
                ray.shutdown()


def _start(cpus: int, gpus: int, folder: str) -> None:
    import ray

    try:
        ray.init(
            address="local",
            num_cpus=cpus,
            num_gpus=gpus,
            object_store_memory=_OBJECT_STORE_BYTES,
            include_dashboard=False,
            log_to_driver=False,
            logging_level=logging.ERROR,
            _temp_dir=folder,
        )
    # Ray gives its node 30 s, which a busy machine may miss, and then raises a plain Exception.
    except Exception as error:
        raise WorkerLostError(f"Ray did not start ({first_line(error)}); --on local needs no Ray") from None
