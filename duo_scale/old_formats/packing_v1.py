"""The rules by which packing version 1 turned files into rows.

A run that was begun on such rows keeps these rules, so that its rows can be found and made again. Each
predicate names one difference from today's rules, and is asked where that difference arises.
"""

import glob
from collections.abc import Sequence
from pathlib import PurePosixPath
from typing import Any, ClassVar, Protocol

from duo_scale.config.recipe import Data
from duo_scale.config.source import BUILTIN, HUB, Source

_ROLES = {"human": "user", "gpt": "assistant"}


class HasPackingVersion(Protocol):
    """A source, a run's record, or anything else that says by which rules it is packed."""

    @property
    def packing_version(self) -> int: ...


class SourceV1(Source):
    """A source that is read by the rules of packing version 1."""

    packing_version: ClassVar[int] = 1


def sources_as_v1(sources: Sequence[Source]) -> tuple[Source, ...]:
    """Returns the same sources, to be read as packing version 1 did."""
    return tuple(SourceV1.model_construct(**dict(source)) for source in sources)


def sources_in_version(sources: Sequence[Source], packing_version: int) -> Sequence[Source]:
    """Returns a recipe's sources, to be read by the rules of the given version."""
    return sources_as_v1(sources) if packing_version == 1 else sources


def packed_as_v1(data: Data) -> Data:
    """Returns the same data, to be read and divided as packing version 1 did."""
    changes = {"train": sources_as_v1(data.train), "validation": sources_as_v1(data.validation)}
    return data.model_copy(update=changes)


def ignores_indexes(source: HasPackingVersion) -> bool:
    """Says whether Megatron's .bin is read as a flat stream, with its .idx no part of the key."""
    return source.packing_version == 1


def splits_only_at_eos(source: HasPackingVersion) -> bool:
    """Says whether a BOS in a flat file of token ids fails to begin a new document."""
    return source.packing_version == 1


def takes_lookalikes_for_text(source: HasPackingVersion) -> bool:
    """Says whether FASTA and most tables are read as plain text when they are named like it."""
    return source.packing_version == 1


def takes_json_for_text(source: HasPackingVersion) -> bool:
    """Says whether JSON in a column stays text, unless the column has a usual name for a chat or for ids."""
    return source.packing_version == 1


def ignores_other_columns(source: HasPackingVersion) -> bool:
    """Says whether only the first choice of columns is read, and none that says more about a chat or ids."""
    return source.packing_version == 1


def learns_only_last_answer(source: HasPackingVersion) -> bool:
    """Says whether a chat makes a single example, the one that `last_answer` gives."""
    return source.packing_version == 1


def allows_huge_examples(source: HasPackingVersion) -> bool:
    """Says whether a pair of any size is tokenized, where today a huge one is refused."""
    return source.packing_version == 1


def allows_any_share_too_long(run: HasPackingVersion) -> bool:
    """Says whether any share of the examples may be left out for being longer than a row."""
    return run.packing_version == 1


def ignores_pad_and_chat_template(text: HasPackingVersion) -> bool:
    """Says whether the pad token and the chat template in a tokenizer's settings go unused."""
    return text.packing_version == 1


def keeps_bos_and_eos(encoder: HasPackingVersion) -> bool:
    """Says whether a BOS or EOS that a text has at its ends is encoded with it, and not stripped."""
    return encoder.packing_version == 1


def holds_out_only_the_end(text: HasPackingVersion) -> bool:
    """Says whether the held-out part is the end of the whole text, and not the end of each file."""
    return text.packing_version == 1


def logs_unweighted_bounds(run: HasPackingVersion) -> bool:
    """Says whether the run may have logged a mixture's bound that is not the weighted mean of its parts'."""
    return run.packing_version == 1


def leaves_files_uncounted(text: HasPackingVersion) -> bool:
    """Says whether the manifest omits the number of files, which `names_several_files` then stands in for."""
    return text.packing_version == 1


def names_several_files(sources: Sequence[str]) -> bool:
    """Says whether a manifest's sources look like several files.

    The disk is not consulted, since a run's split must not change when its text is gone.
    """
    first, *others = sources
    if others:
        return True
    if first.startswith((HUB, BUILTIN)):
        return False
    return not PurePosixPath(first).suffix or glob.has_magic(first)


def last_answer(messages: Sequence[Any]) -> tuple[str, str]:
    """Returns a prompt and a response: a chat's earlier turns as one text, and its last answer.

    Raises ValueError if the chat has no such answer, or a turn that is not text.
    """
    *earlier, (last_role, response) = map(_role_and_content, messages)
    if last_role != "assistant":
        raise ValueError(f"the chat ends with a turn of {last_role!r}, so it has no response. Remove it.")
    if [role for role, _ in earlier] == ["user"]:
        return earlier[0][1], response
    return "\n".join(f"{role}: {content}" for role, content in earlier), response


def _role_and_content(message: Any) -> tuple[str, str]:
    fields = dict(message)
    role = fields.get("role", fields.get("from"))
    content = fields.get("content", fields.get("value"))
    if isinstance(content, list):
        parts = [dict(part).get("text") if isinstance(part, dict | tuple) else None for part in content]
        content = "\n".join(map(str, parts)) if all(isinstance(part, str) for part in parts) else None
    if not isinstance(role, str) or not isinstance(content, str):
        raise ValueError("each turn of a chat needs a `role`, and text as its `content`.")
    role = role.strip().lower()
    return _ROLES.get(role, role), content
