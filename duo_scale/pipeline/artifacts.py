"""Getting the data sets and Hugging Face models that tasks need into the root."""

import contextlib
import logging
from collections.abc import Iterable, Iterator, Sequence

from duo_scale.config.recipe import Data, Recipe
from duo_scale.config.source import HUB, Source, portable
from duo_scale.data.encoding import Pool, ProcessPool
from duo_scale.data.shards import DataRef, Dataset, require_same_tokenizer
from duo_scale.data.splits import PlannedData, Splits, find_prepared, plan_scored, plan_splits
from duo_scale.data.tokenizer import RUN_TOKENIZER_PREFIX, TokenizerInfo
from duo_scale.data.too_long import require_few_too_long
from duo_scale.errors import SourceMissingError, StoreError, UserError
from duo_scale.evaluation.hf_model import copy_model
from duo_scale.old_formats import packing_v1
from duo_scale.registry.catalog import Entry, Registry, run_of
from duo_scale.registry.hf_model import HfModel, hf_key, hf_store, is_hf_model
from duo_scale.registry.records import DataPin, RunRecord
from duo_scale.registry.sweeps import Choices, SweepFolder
from duo_scale.runtime.progress import ProgressSink, ignore_progress
from duo_scale.storage.store import Store

log = logging.getLogger(__name__)

_ALLOW_TOO_LONG = "--set data.max_too_long="


class NotPreparedError(Exception):
    """Some data is missing, and there is no pool to prepare it with."""


def judging_run(ref: str, registry: Registry) -> Entry:
    """Returns the checkpoint that is to be the judge, and refuses one that is not autoregressive."""
    try:
        entry = registry.resolve(ref)
    except UserError as error:
        raise UserError(
            f"the judge: {error}. Write a Hugging Face model as OWNER/NAME, and a folder as ./NAME"
        ) from None
    method = entry.run.record.method
    if not method.is_causal:
        raise UserError(f"the judge: it must be autoregressive, and {entry.ref} is {method.title}")
    return entry


def _pins(record: RunRecord) -> tuple[DataPin, DataPin]:
    """Returns the run's records of its training data and its held-out data."""
    assert record.train_data and record.validation_data
    return record.train_data, record.validation_data


def _is_remote(url: str) -> bool:
    return url.startswith(HUB) or "://" in url.removeprefix("file://")


def _file_names(data: Data) -> list[str]:
    return [portable(source.url) for source in (*data.train, *data.validation)]


class Artifacts:
    """Finds what tasks need in the root. Given a pool, it also prepares what is missing."""

    def __init__(
        self, registry: Registry, pool: Pool | None = None, report: ProgressSink = ignore_progress
    ) -> None:
        self.registry = registry
        self.pool = pool
        self.report = report

    def splits(self, recipe: Recipe, earlier_run: str, runs: Iterable[str] = ()) -> Splits:
        """Returns the recipe's training and held-out data.

        `earlier_run` is the recipe's own run or its teacher, and `runs` are all that share these rows.
        """
        runs = list(runs)
        allowed = self._max_too_long(recipe, runs)
        try:
            data = self.data_to_read(recipe, earlier_run, runs)
            planned = self._plan(data)
        except SourceMissingError:
            # The text is no longer needed once a run, or the one that it starts from, has its shards.
            if stored := self._stored_splits(recipe, earlier_run, runs, allowed):
                return stored
            raise
        train = self._make(planned[0])
        validation = self._make(planned[1])
        for dataset in (train, validation):
            require_same_tokenizer(dataset, train.manifest.tokenizer, "the training data")
        version = data.train[0].packing_version
        self._require_few_too_long(planned, allowed, _ALLOW_TOO_LONG)
        return Splits(train=planned[0].ref, validation=planned[1].ref, packing_version=version)

    def _stored_splits(
        self, recipe: Recipe, earlier_run: str, runs: list[str], allowed: float
    ) -> Splits | None:
        """Returns the data of an earlier run whose recipe names the same data, if there is such a run."""
        for record in self._records([earlier_run, run_of(recipe.start_from or "")]):
            own = record.recipe.data.model_copy(update={"max_too_long": recipe.data.max_too_long})
            with_its_tokenizer = own.model_copy(update={"tokenizer": RUN_TOKENIZER_PREFIX + record.name})
            if recipe.data not in (own, with_its_tokenizer):
                continue
            train, validation = _pins(record)
            if record.name not in runs:
                stored = [PlannedData(part) for part in (*train.ref.parts, *validation.ref.parts)]
                self._require_few_too_long(stored, allowed, _ALLOW_TOO_LONG)
            return Splits(train=train.ref, validation=validation.ref, packing_version=record.packing_version)
        return None

    def _max_too_long(self, recipe: Recipe, runs: Iterable[str]) -> float:
        """Returns the share of examples that may be too long. Runs of packing version 1 have no limit."""
        is_begun = any(packing_v1.allows_any_share_too_long(record) for record in self._records(runs))
        return 1 if is_begun else recipe.data.max_too_long

    def _require_few_too_long(self, planned: Sequence[PlannedData], allowed: float, option: str) -> None:
        sets = []
        for data in planned:
            for part in data.parts or [data]:
                corpus = part.preparation.text.corpus if part.preparation else None
                sets.append((self._make(part), corpus))
        require_few_too_long(sets, allowed, option, self.pool or ProcessPool(1))

    def data_to_read(self, recipe: Recipe, earlier_run: str, runs: Iterable[str]) -> Data:
        """Returns the recipe's data with the packing rules that apply to it.

        A stored run keeps its rules, and so do the runs that share its rows. A run that starts from another's
        weights takes over its rules only on the same text, so that what was held out stays unseen.
        """
        if stored := next(self._records(runs), None):
            is_v1 = stored.packing_version == 1
        else:
            names = [earlier_run, run_of(recipe.start_from or "")]
            if not recipe.data.validation:
                names.append(run_of(recipe.init_from or ""))
            is_v1 = any(self._has_v1_text_of(parent, recipe.data) for parent in self._records(names))
        return packing_v1.packed_as_v1(recipe.data) if is_v1 else recipe.data

    def _has_v1_text_of(self, parent: RunRecord, data: Data) -> bool:
        """Says whether these sources give the parent's rows, once they are packed as the parent's were."""
        if parent.packing_version != 1:
            return False
        own = parent.recipe.data
        if not data.validation:
            data = data.model_copy(update={"length": own.length, "hold_out": own.hold_out})
        data = packing_v1.packed_as_v1(data)
        pins = _pins(parent)
        # The parent's tokenizer may be gone from where its recipe names it.
        with contextlib.suppress(UserError):
            planned = self._plan(data.model_copy(update={"tokenizer": own.tokenizer}))
            if [split.ref.parts for split in planned] == [pin.ref.parts for pin in pins]:
                return True
        if _file_names(data) != _file_names(own):
            return False
        # Only their rows can tell files that were moved or touched from files that were edited.
        try:
            fingerprints = [self._make(split).fingerprint for split in self._plan(data)]
        except UserError:
            return False
        return fingerprints == [pin.fingerprint for pin in pins]

    def _records(self, names: Iterable[str]) -> Iterator[RunRecord]:
        """Yields the records of those runs that exist and were trained here."""
        for name in names:
            if (run := self.registry.find(name)) and run.record.train_data:
                yield run.record

    def _plan(self, data: Data) -> tuple[PlannedData, PlannedData]:
        return plan_splits(data, self.registry.root, self.registry.tokenizer_named(data.tokenizer))

    def has_text(self, splits: Splits) -> bool:
        """Says whether some training rows are plain text, and not prompts with responses."""
        return not all(part.has_pairs for part in Dataset.open(self.registry.root, splits.train).parts)

    def text_in(self, ref: DataRef) -> DataRef | None:
        """Returns the data set or, if it has prompts and responses, its first part that has none."""
        if not Dataset.open(self.registry.root, ref).has_pairs:
            return ref
        return next(filter(None, (self.text_in(part.ref) for part in ref.mixture)), None)

    def zero_shot(self, recipe: Recipe, splits: Splits, runs: Iterable[str] = ()) -> dict[str, DataRef]:
        """Returns the recipe's zero-shot sets that are available, by name.

        One that has gone from the web must not hold up the training, and none may stop a run that has begun.
        Any other fault is the user's to mend.
        """
        train = Dataset.open(self.registry.root, splits.train)
        sets = {}
        allowed = self._max_too_long(recipe, runs)
        for name, sources in recipe.evaluate.zero_shot.items():
            if sources is None:
                continue
            try:
                sets[name] = self.to_score(
                    packing_v1.sources_in_version(sources, splits.packing_version),
                    train.store,
                    train.manifest.tokenizer,
                    train.length,
                    eos_between_documents=False,
                    max_too_long=allowed,
                    option=_ALLOW_TOO_LONG,
                )
            except (UserError, StoreError) as error:
                if not any(_is_remote(source.url) for source in sources) and not self._has_begun(recipe):
                    raise UserError(f"evaluate.zero_shot.{name}: {error}") from None
                log.warning("Leaving out the zero-shot set %s; a later run tries again. %s", name, error)
        return sets

    def _has_begun(self, recipe: Recipe) -> bool:
        return self.registry.find(recipe.name) is not None

    def chosen(self, sweep: str) -> dict[str, Choices]:
        """Returns what the sweep's search has chosen so far. A setting with no run may be chosen anew."""
        points = SweepFolder(self.registry.root, sweep).points()
        begun = {name.rpartition(".seed")[0] for name in self.registry.names()} if points else set()
        return {setting: point.choices for setting, point in points.items() if setting in begun}

    def judge(self, name: str) -> str:
        """Returns the judge as a JudgeTask names it."""
        return self.hf_model(name) if is_hf_model(name) else judging_run(name, self.registry).ref

    def judge_if_any(self, name: str, recipe: Recipe) -> str | None:
        """Returns the judge, or None if the hub withholds it, which must not hold up the training."""
        try:
            return self.judge(name)
        except UserError as error:
            if name.startswith((".", "/", "~")) and not self._has_begun(recipe):
                raise
            log.warning("Leaving out generative perplexity; a later run tries again. %s", error)
            return None

    def hf_model(self, name: str) -> str:
        """Returns the key of a Hugging Face model's copy in the root."""
        root = self.registry.root
        key = hf_key(name)
        if HfModel.find(root, key) is None:
            if self.pool is None:
                raise NotPreparedError
            root.check(writable=True)
            log.info("Copying %s into the root.", name)
            copy_model(name, hf_store(root, key))
        return key

    def to_score(
        self,
        sources: Sequence[Source],
        tokenizer_store: Store,
        tokenizer: TokenizerInfo,
        length: int,
        eos_between_documents: bool,
        max_too_long: float = 1,
        option: str = "--max-too-long ",
    ) -> DataRef:
        """Returns a prepared data set as it is, or text prepared with a model's tokenizer."""
        if prepared := find_prepared(sources):
            require_same_tokenizer(prepared, tokenizer, "the model")
            planned = PlannedData(DataRef.to(prepared.store, self.registry.root))
        else:
            planned = plan_scored(sources, tokenizer_store, tokenizer, length, eos_between_documents)
        self._require_few_too_long([planned], max_too_long, option)
        return planned.ref

    def _make(self, planned: PlannedData) -> Dataset:
        """Opens the data set, and first prepares it if it is missing."""
        root = self.registry.root
        if data := Dataset.find(root, planned.ref):
            return data
        if self.pool is None:
            raise NotPreparedError
        root.check(writable=True)
        return planned.make(root, self.pool, self.report)


class Placeholders(Artifacts):
    """Lets a request list its tasks without a root: a data set's name stands for its URL."""

    def __init__(self, judge: str | None = None, chosen: dict[str, Choices] | None = None) -> None:
        self._judge = judge
        self._chosen = chosen or {}

    def chosen(self, sweep: str) -> dict[str, Choices]:
        return self._chosen

    def judge(self, name: str) -> str:
        return self._judge or name

    def splits(self, recipe: Recipe, earlier_run: str, runs: Iterable[str] = ()) -> Splits:
        return Splits(train=DataRef(url="train"), validation=DataRef(url="validation"))

    def has_text(self, splits: Splits) -> bool:
        return True

    def text_in(self, ref: DataRef) -> DataRef | None:
        return ref

    def zero_shot(self, recipe: Recipe, splits: Splits, runs: Iterable[str] = ()) -> dict[str, DataRef]:
        sets = recipe.evaluate.zero_shot
        return {name: DataRef(url=f"zero-shot/{name}") for name in sets if sets[name] is not None}

    def judge_if_any(self, name: str, recipe: Recipe) -> str | None:
        return self._judge
