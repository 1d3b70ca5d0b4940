"""What a run measures at each validation. None of it changes the weights."""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from torch import Tensor

from duo_scale.config.recipe import Recipe, Sampling, Scoring
from duo_scale.data.pairs import is_counted
from duo_scale.data.shards import Dataset
from duo_scale.data.stream import RowStream
from duo_scale.diffusion.noise import derive_seed
from duo_scale.evaluation.bound import estimate_bound, weighed, weighted_score
from duo_scale.models.network import Network
from duo_scale.registry.run import VALIDATION_METRIC, VALIDATION_PADDING, VALIDATION_ROWS, Run
from duo_scale.runtime.world import World
from duo_scale.tasks.drawing import draw
from duo_scale.tasks.networks import method_in
from duo_scale.tasks.student_validation import StudentValidation
from duo_scale.training.batches import Share
from duo_scale.training.callbacks import Callback, TrainingView
from duo_scale.training.state import TrainingLoss, TrainState

_SAMPLING_STEPS = 32


def _padding(data: Dataset) -> float:
    """Returns the positions that a bound pays for, padding included, for each token that is counted."""
    if not data.has_pairs:
        return 1.0
    marked = data.read(0, data.rows)
    return float((marked >= 0).sum() / is_counted(marked).sum())


@dataclass(frozen=True)
class Validation:
    """Calling it returns the figures and the sample texts of the run as it stands."""

    run: Run
    recipe: Recipe
    state: TrainState
    objective: TrainingLoss
    train: Dataset
    validation: Dataset
    share: Share
    world: World
    callbacks: Sequence[Callback]
    # None unless the run is a student.
    of_student: StudentValidation | None

    def __call__(self) -> tuple[dict[str, float], list[str]]:
        # Gradients come first, while the EMA is still sharded.
        figures = self._callback_figures() | self._bound(self.state.ema)
        # A network with no finite bound cannot be sampled, and is about to be refused.
        if self.of_student and math.isfinite(figures[VALIDATION_METRIC]):
            figures |= self.of_student(self.state.ema).as_row()
        return figures, self._texts()

    @property
    def _rows_at_once(self) -> int:
        return self.recipe.resources.rows_at_once(self.recipe.data.length)

    def bound_of(self, network: Network) -> float:
        """Returns what other weights would score in this validation."""
        return self._bound(network)[VALIDATION_METRIC]

    def _bound(self, model: Network) -> dict[str, float]:
        """Scores at τ = 0 with no window, on the same rows and noise in every run, so that runs compare."""
        settings = Scoring(rows=self.recipe.cadence.validation_rows)
        bound = method_in(self.run.record).bound("paper")
        data = self.validation
        record = self.run.record
        scored = [part.sample(settings.rows) for part in data.parts]
        scores = [
            estimate_bound(model, bound, rows, settings, self._rows_at_once, self.world) for rows in scored
        ]
        whole = weighted_score(scores, data.shares, record.method.is_causal)
        figures = {VALIDATION_METRIC: whole.nll}
        for name, score in zip(data.names, scores, strict=False):
            figures[f"{VALIDATION_METRIC}/{name}"] = score.nll
        if data.has_pairs and not record.method.is_causal:
            figures[VALIDATION_PADDING] = weighed([_padding(rows) for rows in scored], data.shares)
        figures["validation_stderr"] = whole.stderr
        if data.examples_left_out:
            figures["validation_examples_left_out"] = data.examples_left_out
        most = max(rows.rows for rows in scored)
        if most != min(record.recipe.cadence.validation_rows, max(part.rows for part in data.parts)):
            figures[VALIDATION_ROWS] = most
        return figures

    def _callback_figures(self) -> dict[str, float]:
        view = TrainingView(
            run=self.run.name,
            step=self.state.step,
            device=self.world.device,
            ema=self.state.ema,
            gradients=self._gradients,
            squared_norm=self.state.layout.squared_norm,
        )
        figures: dict[str, float] = {}
        for callback in self.callbacks:
            figures |= {name: float(value) for name, value in callback.on_validation(view).items()}
        # A record is JSON, which has no other numbers.
        return {name: value for name, value in figures.items() if math.isfinite(value)}

    def _gradients(self, count: int) -> Iterator[list[Tensor]]:
        """Yields gradients under the last step's τ and window, on rows that are the same in every run."""
        share = self.share
        step = self.state.step - 1
        with RowStream(self.train, share.batch, derive_seed(0, "variance"), share.slots, 0) as stream:
            for number, rows in enumerate(itertools.islice(stream, count)):
                batches = share.split(rows, derive_seed(0, "variance", number), step, self.world.device)
                yield self.state.peek_gradients(self.objective, batches, number + 1)

    def _texts(self) -> list[str]:
        count = self.recipe.cadence.sample_texts
        if not count:
            return []
        settings = Sampling(steps=_SAMPLING_STEPS, count=count)
        world = self.world
        if self.state.layout.frees_gathered:
            # Every call of the network then needs all workers, and samples differ in how many calls they
            # take. So each worker draws all the samples.
            world = World(world.device.type, alone=True)
        return draw(self.state.ema, self.run, settings, self._rows_at_once, world).texts
