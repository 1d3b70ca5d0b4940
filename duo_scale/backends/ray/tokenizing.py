"""Tokenizing as Ray tasks."""

import contextlib
import os
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from duo_scale.backends.ray.connect import cluster_address, connected, is_job_server, require_ray
from duo_scale.backends.ray.embedded import embedded_ray, scratch_folder
from duo_scale.config.site import load_site
from duo_scale.data.encoding import Encoder, Submit
from duo_scale.data.sources import Document
from duo_scale.errors import DuoScaleError, UserError
from duo_scale.runtime.processes import available_cores


def _encode(encoder: Encoder, documents: list[Document]) -> np.ndarray:
    os.environ["TOKENIZERS_PARALLELISM"] = "false"
    return encoder(documents)


@dataclass(frozen=True)
class RayPool:
    """Tokenizes in tasks on the cluster at RAY_ADDRESS, or on a private Ray. They need no shared disk."""

    workers: int | None

    @contextlib.contextmanager
    def start(self, encoder: Encoder) -> Iterator[tuple[Submit, int]]:
        """Yields a function that submits documents, and the number of tasks that can run at once."""
        require_ray()
        address = cluster_address(load_site(None))
        cpus = self.workers or available_cores()
        if address and is_job_server(address):
            raise UserError(
                f"{address} is a job server, which takes whole commands; use `ray job submit`, or --on local"
            )
        with scratch_folder() as scratch, connected(address) if address else embedded_ray(cpus, 0, scratch):
            import ray

            shared = ray.put(encoder)
            encode = ray.remote(_encode)
            workers = self.workers or max(1, int(ray.cluster_resources().get("CPU", 0)))
            try:
                yield lambda documents: encode.remote(shared, documents).future(), workers
            except ray.exceptions.RayError as error:
                raise DuoScaleError(
                    f"a Ray task failed; the same command goes on from here: {error}"
                ) from None
