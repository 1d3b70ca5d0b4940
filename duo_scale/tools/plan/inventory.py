"""A recipe's data sets: which are prepared, and how large they are or will be."""

import contextlib
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from duo_scale.config.recipe import Recipe
from duo_scale.config.source import Source
from duo_scale.data.shards import DataRef, Dataset
from duo_scale.data.splits import PlannedData, find_prepared, plan_scored, plan_splits, source_groups
from duo_scale.errors import SourceMissingError, UserError
from duo_scale.models.hf_causal import HfCausal
from duo_scale.models.network import Architecture
from duo_scale.old_formats import packing_v1
from duo_scale.pipeline.artifacts import Artifacts, NotPreparedError
from duo_scale.recipes.components import build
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
    """Looks a recipe's data sets up in the root, and estimates those that are not there.

    `run` is the recipe's main run if it exists, and `runs` names all of its runs that do.
    """

    def __init__(self, recipe: Recipe, registry: Registry, run: Run | None, runs: Sequence[str]) -> None:
        self._recipe = recipe
        self._root = registry.root
        self._run = run
        self._runs = runs
        self._artifacts = Artifacts(registry)
        self._packing_version = run.record.packing_version if run else Source.packing_version
        self._stored_tokenizer = registry.tokenizer_named(recipe.data.tokenizer)
        self.warnings: list[str] = []

        train, validation = (self._open(ref) for ref in self._split_refs())
        self.vocabulary, assumption = self._vocabulary(train)
        self.vocabulary_is_assumed = assumption is not None
        if assumption:
            self.warnings.append(assumption)

        data = recipe.data
        if data.validation:
            self.train = self._item("train", train, data.train)
            self.validation = self._item("validation", validation, data.validation)
        else:
            self.train = self._item("train", train, data.train, split="train")
            self.validation = self._item("validation", validation, data.train, split="validation")
        self.zero_shot = [
            self._item(name, self._open(self._zero_shot_ref(sources, train)), sources)
            for name, sources in recipe.evaluate.zero_shot.items()
            if sources is not None
        ]

    @property
    def items(self) -> list[InventoryItem]:
        return [self.train, self.validation, *self.zero_shot]

    def scored_at(self, placeholder: DataRef) -> InventoryItem:
        """Returns the data set that an evaluation's placeholder stands for."""
        name = placeholder.url.partition("zero-shot/")[2]
        return next((item for item in self.zero_shot if item.name == name), self.validation)

    def _vocabulary(self, train: Dataset | None) -> tuple[int, str | None]:
        """Returns the size of the vocabulary, and a warning if that size is only assumed."""
        if self._run:
            return self._run.record.tokenizer.size, None
        if train:
            return train.manifest.tokenizer.size, None
        if self._stored_tokenizer:
            return self._stored_tokenizer.info.size, None
        network = build(Architecture, self._recipe.model)
        if isinstance(network, HfCausal):
            return network.transformers_config().vocab_size, None
        return named_vocabulary(self._recipe.data.tokenizer)

    def _can_list(self, sources: Sequence[Source]) -> bool:
        """Says whether a plan may list these sources. On the network it looks only at the root's bucket."""
        return all(is_local(source) or self._is_in_root_bucket(source.url) for source in sources)

    def _is_in_root_bucket(self, url: str) -> bool:
        if self._root.local_path is not None or "::" in url:
            return False
        bucket = "/".join(self._root.url.split("/")[:3])
        return url.startswith(f"{bucket}/")

    def _open(self, ref: DataRef | None) -> Dataset | None:
        return Dataset.open(self._root, ref) if ref and PlannedData(ref).is_ready(self._root) else None

    def _split_refs(self) -> Sequence[DataRef | None]:
        """Returns where the training and validation rows are or will be. A run keeps its own."""
        planned = self._planned_splits()
        record = self._run.record if self._run else None
        if record is None or record.train_data is None or record.validation_data is None:
            return planned or (None, None)
        pinned = [record.train_data.ref, record.validation_data.ref]
        has_changed = planned != pinned if planned else record.recipe.data != self._recipe.data
        if has_changed:
            self.warnings.append(
                f"Run {record.name} was made from other files or data settings. It goes on only if they give "
                "the same tokens, as this plan assumes; otherwise choose another --name."
            )
        return pinned

    def _planned_splits(self) -> list[DataRef] | None:
        """Returns where preparing would put the two splits, or None if that cannot be known offline."""
        data = self._recipe.data
        if not self._can_list([*data.train, *data.validation]):
            return None
        # Under another name, the tokenizer would be fetched to compare the two.
        groups = [*source_groups(data.train), *source_groups(data.validation)]
        if not self._stored_tokenizer and (prepared := next(filter(None, map(find_prepared, groups)), None)):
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
            return [split.ref for split in plan_splits(data, self._root, self._stored_tokenizer)]
        except NotPreparedError:
            return None
        except SourceMissingError as error:
            if self._run is None:
                self.warnings.append(str(error))
            return None

    def _zero_shot_ref(self, sources: Sequence[Source], train: Dataset | None) -> DataRef | None:
        """Returns where a zero-shot set's rows are or will be, if that can be known offline."""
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

    def _item(
        self,
        name: str,
        data: Dataset | None,
        sources: Sequence[Source],
        split: Literal["train", "validation"] | None = None,
    ) -> InventoryItem:
        """Counts prepared rows, or estimates them. `split` is given if the two splits share these sources."""
        if data:
            return InventoryItem(name, sum(part.rows for part in data.parts), data)
        estimates = [text_size(source, self.vocabulary, self._recipe.data.length) for source in sources]
        sizes = [size for size in estimates if size is not None]
        if len(sizes) < len(sources):
            return InventoryItem(name, None)
        tokens = sum(size.tokens for size in sizes)
        documents = sum(size.documents for size in sizes)
        if split:
            # This is a count of documents or, below 1, a share of them.
            hold_out = self._recipe.data.hold_out
            held_share = min(1, hold_out / documents) if hold_out >= 1 else hold_out
            tokens *= held_share if split == "validation" else 1 - held_share
        download = 0 if split == "validation" else sum(size.download_bytes for size in sizes)
        # Each row spends two places on BOS and EOS.
        return InventoryItem(name, math.ceil(tokens / (self._recipe.data.length - 2)), None, download)

    def in_root(self, item: InventoryItem) -> bool:
        """Says whether a data set takes room in the root, which one that was prepared elsewhere does not."""
        return item.data is None or item.data.store.url.startswith(self._root.url_of(""))
