"""A recipe's training and validation data: where they belong in the root, and how they get there."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from duo_scale.config.choice import omit_if_default
from duo_scale.config.recipe import Data
from duo_scale.config.source import MIXING_OPTIONS, Source, portable
from duo_scale.data import tokenizer as tokenizers
from duo_scale.data.encoding import Pool
from duo_scale.data.hold_out import held_out_count
from duo_scale.data.prepare import LoadTokenizer, Preparation, Text, named_tokenizer, prepare
from duo_scale.data.shard_format import MANIFEST, Manifest
from duo_scale.data.shards import DataRef, Dataset, MixturePart
from duo_scale.data.tokenizer import StoredTokenizer
from duo_scale.errors import UserError
from duo_scale.old_formats import packing_v1
from duo_scale.runtime.progress import ProgressSink
from duo_scale.storage.records import Part
from duo_scale.storage.schemes import is_bucket
from duo_scale.storage.store import Store, locate, open_store


class Splits(Part):
    """References to a run's training data and its validation data."""

    train: DataRef
    validation: DataRef
    # The rules by which the sources were read and divided.
    packing_version: int = omit_if_default(1)


@dataclass(frozen=True)
class PlannedData:
    """Where a data set is or will be, and how to make it unless the user brought it."""

    ref: DataRef
    preparation: Preparation | None = None
    parts: tuple["PlannedData", ...] = ()

    @classmethod
    def in_root(cls, preparation: Preparation) -> "PlannedData":
        return cls(DataRef(url=f"data/{preparation.key[:16]}"), preparation)

    def is_ready(self, root: Store) -> bool:
        return Dataset.find(root, self.ref) is not None

    def make(self, root: Store, pool: Pool, report: ProgressSink) -> Dataset:
        """Prepares whatever is still missing, and opens the data set."""
        for part in self.parts:
            part.make(root, pool, report)
        if self.preparation and not self.is_ready(root):
            prepare(self.preparation, locate(root, self.ref.url), pool, report)
        return Dataset.open(root, self.ref)


def find_prepared(sources: Sequence[Source]) -> Dataset | None:
    """Returns the prepared data set that `sources` names, or None if they name text."""
    for source in sources:
        if "://" in source.url.removeprefix("file://") and not is_bucket(source.url):
            continue
        store = open_store(source.url)
        if not store.exists(MANIFEST) or Manifest.FORMAT.encode() not in store.read(MANIFEST, (0, 200)):
            continue
        options = source.model_dump(exclude_defaults=True, exclude={"url", "limit", *MIXING_OPTIONS})
        if len(sources) > 1 or options:
            raise UserError(
                f"{source.url} is a prepared data set, so it must stand alone or have a weight, "
                "without options"
            )
        return Dataset(store, Manifest.read(store, MANIFEST))
    return None


def source_groups(sources: Sequence[Source]) -> list[Sequence[Source]]:
    """Groups sources by data set: each source that has a weight stands alone, and others go together."""
    if sources and sources[0].weight:
        return [[source] for source in sources]
    return [sources]


def plan_splits(
    data: Data, root: Store, stored: StoredTokenizer | None = None
) -> tuple[PlannedData, PlannedData]:
    """Plans the training and validation sets from the sources' names and sizes, without reading text."""
    groups = source_groups(data.train)
    hold_outs = [None if data.validation else group[0].hold_out or data.hold_out for group in groups]
    found: list[Dataset | Preparation] = [
        _find_as_described(group, data, stored)
        or Preparation(
            Text(group),
            data.length,
            *named_tokenizer(data.tokenizer, stored),
            side=("train", hold_out) if hold_out else None,
        )
        for group, hold_out in zip(groups, hold_outs, strict=True)
    ]
    if len(found) > 1 and tokenizers.is_trained(data.tokenizer):
        found = _with_one_tokenizer(found, root)
    if not data.validation:
        may_spread = not packing_v1.holds_out_only_the_end(data.train[0])
        sides = [
            _divided(part, share, root, may_spread) for part, share in zip(found, hold_outs, strict=True)
        ]
        train, held_out = zip(*sides, strict=True)
        return _mixed(train, data.train), _mixed(held_out, data.train)
    validation = [
        _find_as_described(group, data, stored)
        or Preparation(Text(group), data.length, *_tokenizer_of(found[0], root))
        for group in source_groups(data.validation)
    ]
    return (
        _mixed([_whole(part, root) for part in found], data.train),
        _mixed([_whole(part, root) for part in validation], data.validation),
    )


def _whole(found: Dataset | Preparation, root: Store) -> PlannedData:
    if isinstance(found, Dataset):
        return PlannedData(DataRef.to(found.store, root))
    return PlannedData.in_root(found)


def _divided(
    found: Dataset | Preparation, hold_out: float | None, root: Store, may_spread: bool
) -> list[PlannedData]:
    """Plans the training side and the held-out side of one data set.

    With `may_spread`, a prepared data set of several files has rows held out from all over it.
    """
    assert hold_out is not None
    if isinstance(found, Dataset):
        if found.manifest.has_chats_of_several_rows:
            raise UserError(
                f"{found.store.url} has chats of several answers, so holding out some of its rows would put "
                "one chat on both sides. Give other chats as data.validation, or name the chats' own files "
                "in data.train"
            )
        boundary = found.rows - held_out_count(hold_out, found.rows, "rows")
        is_spread = may_spread and _is_of_several_files(found.manifest)
        return [
            PlannedData(DataRef.to(found.store, root, rows).model_copy(update={"is_spread": is_spread}))
            for rows in ((0, boundary), (boundary, found.rows))
        ]
    held_out = Preparation(
        found.text, found.length, *_tokenizer_of(found, root), side=("validation", hold_out)
    )
    return [PlannedData.in_root(found), PlannedData.in_root(held_out)]


def _is_of_several_files(manifest: Manifest) -> bool:
    if manifest.files is None:
        return packing_v1.names_several_files(manifest.sources)
    return manifest.files > 1


def _tokenizer_of(found: Dataset | Preparation, root: Store) -> tuple[object, LoadTokenizer]:
    """Returns the signature and the loader of a data set's tokenizer, for another Preparation to share."""
    ref = _whole(found, root).ref
    info = found.manifest.tokenizer if isinstance(found, Dataset) else None
    signature = info.signature(info.fingerprint) if info else ref.url
    return signature, lambda _: Dataset.open(root, ref).tokenizer()


def _with_one_tokenizer(found: list[Dataset | Preparation], root: Store) -> list[Dataset | Preparation]:
    """Makes the parts of a mixture share one trained tokenizer.

    A part that is already prepared brings it. Otherwise the first part trains it, on the text of them all.
    """
    plans = [part for part in found if isinstance(part, Preparation)]
    if len(plans) == len(found):
        first = replace(plans[0], tokenizer_signature=[plan.key for plan in plans], others=tuple(plans[1:]))
        found = [first, *plans[1:]]
    owner = next((part for part in found if isinstance(part, Dataset)), found[0])
    signature, load = _tokenizer_of(owner, root)
    return [
        replace(part, tokenizer_signature=signature, load_tokenizer=load)
        if isinstance(part, Preparation) and part is not owner
        else part
        for part in found
    ]


def _mixed(parts: Sequence[PlannedData], sources: Sequence[Source]) -> PlannedData:
    """Plans a mixture of the parts, in their sources' weights. A single part stays as it is."""
    if len(parts) == 1:
        return parts[0]
    names = [portable(source.url) for source in sources]
    names = [name if names.count(name) == 1 else f"{name} ({number})" for number, name in enumerate(names, 1)]
    mixture = tuple(
        MixturePart(name=name, weight=source.weight or 1, ref=part.ref)
        for name, source, part in zip(names, sources, parts, strict=True)
    )
    return PlannedData(DataRef(url=parts[0].ref.url, mixture=mixture), parts=tuple(parts))


def plan_scored(
    sources: Sequence[Source],
    store: Store,
    tokenizer: tokenizers.TokenizerInfo,
    length: int,
    eos_between_documents: bool,
) -> PlannedData:
    """Plans a data set of text to score, packed with a tokenizer that lies in `store`."""
    return PlannedData.in_root(
        Preparation(
            Text(sources),
            length,
            tokenizer.signature(tokenizer.file.sha256),
            lambda _: tokenizers.Tokenizer.load(store, tokenizer),
            eos_between_documents,
        )
    )


def _find_as_described(
    sources: Sequence[Source], data: Data, stored: StoredTokenizer | None
) -> Dataset | None:
    """Returns the prepared data set that `sources` names, if any. It must agree with `data`."""
    if (prepared := find_prepared(sources)) is None:
        return None
    found = prepared.manifest.tokenizer
    if not _is_same_tokenizer(data.tokenizer, stored, found):
        raise UserError(
            f"the tokenizer does not match the data: the recipe asks for {data.tokenizer}, but "
            f"{prepared.store.url} was prepared with {found}. Set data.tokenizer to that, or prepare again"
        )
    if data.length != prepared.length:
        raise UserError(
            f"the recipe asks for rows of length {data.length}, but {prepared.store.url} has length "
            f"{prepared.length}. Set data.length to that, or prepare again"
        )
    return prepared


def _is_same_tokenizer(name: str, stored: StoredTokenizer | None, found: tokenizers.TokenizerInfo) -> bool:
    if name == found.name:
        return True
    if tokenizers.is_trained(name):
        return False
    wanted = stored.info if stored else tokenizers.load_pretrained(name)
    return wanted.fingerprint == found.fingerprint
