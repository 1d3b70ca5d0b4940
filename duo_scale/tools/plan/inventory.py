"""A recipe's data sets: which are prepared, and how large they are or will be."""

import contextlib
import math
from collections.abc import Sequence
from dataclasses import dataclass

from duo_scale.config.recipe import Recipe
from duo_scale.config.source import Source
from duo_scale.data.shards import DataRef, Dataset
from duo_scale.data.splits import PlannedData, find_prepared, plan_scored, plan_splits, source_groups
from duo_scale.errors import SourceMissingError, UserError
from duo_scale.old_formats import packing_v1
from duo_scale.pipeline.artifacts import Artifacts, NotPreparedError
from duo_scale.registry.catalog import Registry
from duo_scale.registry.results import BoundResult
from duo_scale.registry.run import Run
from duo_scale.tools.plan.corpora import is_local, named_vocabulary, text_size


@dataclass(frozen=True)
class InventoryItem:
    """One data set. Until it is prepared, its rows are an estimate, or None."""

    name: str
    rows: int | None
    data: Dataset | None = None
    download_bytes: int = 0


class Inventory:
    def __init__(self, recipe: Recipe, registry: Registry, run: Run | None, runs: Sequence[str]) -> None:
        self._recipe, self._root, self._run = recipe, registry.root, run
        self._artifacts = Artifacts(registry)
        self._runs = runs
        self._packing_version = run.record.packing_version if run else Source.packing_version
        self._stored = registry.tokenizer_named(recipe.data.tokenizer)
        self.warnings: list[str] = []
        train, validation = (self._open(ref) for ref in self._split_refs())
        known = run.record.tokenizer if run else train.manifest.tokenizer if train else None
        known = known or (self._stored and self._stored.info)
        self.vocabulary, assumption = (known.size, None) if known else named_vocabulary(recipe.data.tokenizer)
        self.vocabulary_is_assumed = assumption is not None
        self.warnings += [assumption] if assumption else []
        data = recipe.data
        self.train = self._stock("train", train, data.train, None if data.validation else "train")
        self.validation = self._stock(
            "validation", validation, data.validation or data.train, None if data.validation else "validation"
        )
        self.zero_shot = [
            self._stock(name, self._open(self._zero_shot_ref(sources, train)), sources)
            for name, sources in recipe.evaluate.zero_shot.items()
            if sources is not None
        ]

    @property
    def items(self) -> list[InventoryItem]:
        return [self.train, self.validation, *self.zero_shot]

    def scored_at(self, placeholder: DataRef) -> InventoryItem:
        name = placeholder.url.partition("zero-shot/")[2]
        return next((item for item in self.zero_shot if item.name == name), self.validation)

    def _can_list(self, sources: Sequence[Source]) -> bool:
        """The root's own bucket is the only place on the network that a plan may look at."""
        bucket = "/".join(self._root.url.split("/")[:3]) + "/" if self._root.local_path is None else None
        return all(
            is_local(source) or (bucket and source.url.startswith(bucket) and "::" not in source.url)
            for source in sources
        )

    def _open(self, ref: DataRef | None) -> Dataset | None:
        return Dataset.open(self._root, ref) if ref and PlannedData(ref).is_ready(self._root) else None

    def _split_refs(self) -> Sequence[DataRef | None]:
        planned, record = self._planned_splits(), self._run.record if self._run else None
        if record is None or record.train_data is None or record.validation_data is None:
            return planned or (None, None)
        pinned = [record.train_data.ref, record.validation_data.ref]
        if planned != pinned if planned else record.recipe.data != self._recipe.data:
            self.warnings.append(
                f"Run {record.name} was made from other files or data settings. It goes on only if they give "
                "the same tokens, as this plan assumes; otherwise choose another --name."
            )
        return pinned

    def _planned_splits(self) -> list[DataRef] | None:
        data = self._recipe.data
        if not self._can_list([*data.train, *data.validation]):
            return None
        # Under another name, the tokenizer would be fetched to compare the two.
        groups = [*source_groups(data.train), *source_groups(data.validation)]
        if not self._stored and (prepared := next(filter(None, map(find_prepared, groups)), None)):
            name = prepared.manifest.tokenizer.name
            if name != data.tokenizer:
                self.warnings.append(
                    f"{prepared.store.url} was prepared with {name}, and the recipe names {data.tokenizer}. "
                    "The run starts only if they are the same tokenizer."
                )
            data = data.model_copy(update={"tokenizer": name})
        try:
            recipe = self._recipe.model_copy(update={"data": data})
            data = self._artifacts.data_to_read(recipe, recipe.name, self._runs)
            self._packing_version = data.train[0].packing_version
            return [each.ref for each in plan_splits(data, self._root, self._stored)]
        except NotPreparedError:
            return None
        except SourceMissingError as error:
            if self._run is None:
                self.warnings.append(str(error))
            return None

    def _zero_shot_ref(self, sources: Sequence[Source], train: Dataset | None) -> DataRef | None:
        if self._can_list(sources):
            with contextlib.suppress(UserError):
                if prepared := find_prepared(sources):
                    return DataRef(url=prepared.store.url)
                if train is None:
                    return None
                sources = packing_v1.sources_in_version(sources, self._packing_version)
                return plan_scored(sources, train.store, train.manifest.tokenizer, train.length, False).ref
        # Text on the web cannot be listed, nor text that has gone. A result names the shards made from it.
        urls = [source.url for source in sources]
        for result in self._run.results(BoundResult) if self._run else []:
            data = self._open(result.data.ref) if result.data.sources == urls else None
            if data and not data.manifest.eos_between_documents:
                return result.data.ref
        return None

    def _stock(
        self, name: str, data: Dataset | None, sources: Sequence[Source], side: str | None = None
    ) -> InventoryItem:
        if data:
            return InventoryItem(name, sum(part.rows for part in data.parts), data)
        sizes = [
            size
            for source in sources
            if (size := text_size(source, self.vocabulary, self._recipe.data.length))
        ]
        if len(sizes) < len(sources):
            return InventoryItem(name, None)
        tokens, documents = sum(size.tokens for size in sizes), sum(size.documents for size in sizes)
        if side:
            hold_out = self._recipe.data.hold_out
            held = min(1, hold_out / documents if hold_out >= 1 else hold_out)
            tokens *= held if side == "validation" else 1 - held
        download = 0 if side == "validation" else sum(size.download_bytes for size in sizes)
        # Each row spends two places on BOS and EOS.
        return InventoryItem(name, math.ceil(tokens / (self._recipe.data.length - 2)), None, download)

    def in_root(self, item: InventoryItem) -> bool:
        """Data that the user prepared elsewhere takes no room in the root."""
        return item.data is None or item.data.store.url.startswith(self._root.url_of(""))
