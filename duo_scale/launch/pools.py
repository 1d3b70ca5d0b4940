"""Workers for tokenizing: local processes, or Ray tasks."""

import contextlib
import os
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from duo_scale.data.encoding import Encoder, Pool, ProcessPool, Submit
from duo_scale.data.sources import Document
from duo_scale.errors import DuoScaleError, UserError
from duo_scale.launch.embedded_ray import embedded_ray
from duo_scale.runtime.processes import available_cores


def _encode(encoder: Encoder, documents: list[Document]) -> np.ndarray:
    os.environ["TOKENIZERS_PARALLELISM"] = "false"
    return encoder(documents)


@contextlib.contextmanager
def _ray_cluster(address: str) -> Iterator[None]:
    import ray

    try:
        ray.init(address=address, log_to_driver=False, logging_level="ERROR")
    except (ConnectionError, ValueError, ray.exceptions.RayError) as error:
        cause = str(error).strip().splitlines()[0]
        raise UserError(f"cannot join the Ray cluster at RAY_ADDRESS: {cause}") from None
    try:
        yield
    finally:
        ray.shutdown()


@dataclass(frozen=True)
class RayPool:
    """Tasks on the cluster at RAY_ADDRESS, or on a private Ray. They need no shared disk."""

    workers: int | None

    @contextlib.contextmanager
    def start(self, encoder: Encoder) -> Iterator[tuple[Submit, int]]:
        address = os.environ.get("RAY_ADDRESS")
        with _ray_cluster(address) if address else embedded_ray(self.workers or available_cores(), gpus=0):
            import ray

            shared, encode = ray.put(encoder), ray.remote(_encode)
            workers = self.workers or max(1, int(ray.cluster_resources().get("CPU", 0)))
            try:
                yield lambda documents: encode.remote(shared, documents).future(), workers
            except ray.exceptions.RayError as error:
                raise DuoScaleError(
                    f"a Ray task failed; the same command goes on from here: {error}"
                ) from None


def tokenizing_pool(backend: str | None, workers: int | None) -> Pool:
    """Local processes unless Ray is asked for: on one machine it adds only its start-up time."""
    return RayPool(workers) if backend == "ray" else ProcessPool(workers or available_cores())
