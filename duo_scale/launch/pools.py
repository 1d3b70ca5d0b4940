"""Workers for tokenizing: local processes, or Ray tasks."""

import contextlib
import os
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from duo_scale.data.encoding import Encoder, Pool, ProcessPool, Submit
from duo_scale.data.sources import Document
from duo_scale.launch.embedded_ray import embedded_ray
from duo_scale.runtime.processes import available_cores


def _encode(encoder: Encoder, documents: list[Document]) -> np.ndarray:
    os.environ["TOKENIZERS_PARALLELISM"] = "false"
    return encoder(documents)


@dataclass(frozen=True)
class RayPool:
    workers: int

    @contextlib.contextmanager
    def start(self, encoder: Encoder) -> Iterator[Submit]:
        with embedded_ray(self.workers, gpus=0):
            import ray

            shared, encode = ray.put(encoder), ray.remote(_encode)
            yield lambda documents: encode.remote(shared, documents).future()


def tokenizing_pool(backend: str | None, workers: int | None) -> Pool:
    """Local processes unless Ray is asked for: on one machine it adds only its start-up time."""
    return (RayPool if backend == "ray" else ProcessPool)(workers or available_cores())
