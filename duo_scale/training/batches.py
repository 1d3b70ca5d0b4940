"""How a global batch is divided among workers and micro-batches."""

import functools
import math
from dataclasses import dataclass
from typing import TYPE_CHECKING

import torch

from duo_scale.diffusion.noise import Noise
from duo_scale.methods.base import Batch
from duo_scale.methods.prompts import unmark

if TYPE_CHECKING:
    import numpy as np


@dataclass(frozen=True)
class Share:
    """One worker's rows of the global batch.

    Every worker runs as many micro-batches, all of one shape. Where the rows do not come out even, the rest
    is padding with no weight: FSDP stays in step, and nothing is compiled twice.
    """

    batch: int
    # This worker's places in the global batch.
    slots: range
    micro_batches: int
    micro_rows: int
    # A mixture's sources keep to their places, and each must still meet every noise level.
    shuffles_times: bool = False
    has_prompts: bool = False

    @classmethod
    def of(cls, batch: int, rank: int, workers: int, most_rows: int) -> "Share":
        """Returns a worker's share, in the fewest equal micro-batches of at most `most_rows` rows."""
        largest = math.ceil(batch / workers)
        count = math.ceil(largest / most_rows)
        slots = range(rank * batch // workers, (rank + 1) * batch // workers)
        return cls(batch, slots, count, math.ceil(largest / count))

    def split(
        self, rows: "np.ndarray | torch.Tensor", seed: int, step: int, device: torch.device
    ) -> list[Batch]:
        """Turns this worker's rows into micro-batches, with each row's time and noise."""
        padded = self.micro_batches * self.micro_rows
        tokens = torch.zeros(padded, rows.shape[1], dtype=torch.long, pin_memory=device.type == "cuda")
        tokens[: len(rows)] = torch.as_tensor(rows)
        on_host = functools.cache(
            functools.partial(self.split, tokens[: len(rows)], seed, step, torch.device("cpu"))
        )
        tokens = tokens.to(device, non_blocking=True)
        given = None
        if self.has_prompts:
            tokens, given = unmark(tokens)
        places = torch.arange(padded, device=device)
        slots = (places + self.slots.start) % self.batch
        weights = (places < len(rows)).double() / self.batch
        noise = Noise.for_rows(slots, seed, "train", step)
        strata = slots
        if self.shuffles_times:
            everyone = torch.arange(self.batch, device=device)
            strata = Noise.for_rows(everyone, seed, "strata", step).keys.argsort()[slots]
        time = noise.stratified(strata, self.batch)

        def micro_batch(number: int) -> Batch:
            span = slice(number * self.micro_rows, (number + 1) * self.micro_rows)
            return Batch(
                tokens=tokens[span],
                time=time[span],
                noise=Noise(noise.keys[span]),
                weights=weights[span],
                step=step,
                given=None if given is None else given[span],
                on_host=lambda: on_host()[number],
            )

        return [micro_batch(number) for number in range(self.micro_batches)]
