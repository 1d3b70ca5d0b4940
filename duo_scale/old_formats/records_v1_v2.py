"""Reading records of format versions 1 and 2.

A format that has only gained fields needs nothing here, because a missing field takes its default.
"""

from collections.abc import Callable, Iterator
from typing import Any

Fields = dict[str, Any]

# The title, process and distiller of each method that a run's record of version 1 can name.
_METHODS_V1 = {
    "ar": ("Transformer", "autoregressive", None),
    "mdlm": ("MDLM", "absorbing", "sdtt"),
    "sedd-absorb": ("SEDD Absorb", "absorbing", None),
    "d3pm-absorb": ("D3PM Absorb", "absorbing", None),
    "duo": ("Duo", "uniform", "dcd"),
    "udlm": ("UDLM", "uniform", "dcd"),
    "sedd-uniform": ("SEDD Uniform", "uniform", None),
    "d3pm-uniform": ("D3PM Uniform", "uniform", None),
    "plaid": ("Plaid", "gaussian", None),
}
# The keys under which a launch's request can name a run that it only reads.
_KEYS_OF_RUNS = {"ref", "teacher", "judge", "rows_of", "start_from", "init_from", "tokenizer"}


def _with_method(run: Fields) -> Fields:
    """Describes the run's method, of which the record has only the kind. An unknown kind stays invalid."""
    kind = run["recipe"]["objective"]["kind"]
    if kind not in _METHODS_V1:
        return run
    title, process, distiller = _METHODS_V1[kind]
    return {**run, "method": {"title": title, "process": process, "distiller": distiller}}


def _as_unweighted(result: Fields) -> Fields:
    """Marks a result that scored a mixture only until its first source ran out of rows."""
    return {**result, "weighs_sources": False}


def _as_counting_masks(bound: Fields) -> Fields:
    """Marks a bound that is unweighted, and also counts the text's mask tokens, which were not scored."""
    return {**_as_unweighted(bound), "tokens_left_out": None}


def _as_unusable(bookmark: Fields) -> Fields:
    """Makes packing start again, because the bookmark counted a long document's pieces as one."""
    return {**bookmark, "tokenizer": ""}


def _with_reads(launch: Fields) -> Fields:
    """Lists the runs that the launch only reads, as it may still be queued when one of them is deleted."""
    return {**launch, "reads": sorted(set(_runs_named(launch["request"])) - set(launch["runs"]))}


def _runs_named(tree: Fields) -> Iterator[str]:
    """Yields what may be the names of runs. One that is a hub's model or tokenizer does no harm."""
    for key, value in tree.items():
        if isinstance(value, dict):
            yield from _runs_named(value)
        elif isinstance(value, str) and key in _KEYS_OF_RUNS:
            yield value.removeprefix("run:").partition("@")[0]


# Each of these leads from a format's old version straight to its present one.
_UPGRADES: dict[tuple[str, int], Callable[[Fields], Fields]] = {
    ("duo-scale/run", 1): _with_method,
    ("duo-scale/bound", 1): _as_counting_masks,
    ("duo-scale/bound", 2): _as_unweighted,
    ("duo-scale/outside-score", 1): _as_unweighted,
    ("duo-scale/packing-bookmark", 1): _as_unusable,
    ("duo-scale/launch", 1): _with_reads,
    ("duo-scale/launch", 2): _with_reads,
}


def upgrade(fields: Fields, format: str, version: int) -> Fields:
    """Returns a stored record's fields as the present version of its format has them."""
    convert = _UPGRADES.get((format, version))
    return convert(fields) if convert else fields


def urls_after_move(url: str, absolute_url: str) -> list[str]:
    """Returns the places in a moved root where data may lie, if a record names it by its whole path.

    A run's record of version 1 did so even for data in the root. The places are the tails of that path.
    """
    if url != absolute_url:
        return []
    parts = url.split("/")
    return ["/".join(parts[start:]) for start in range(2, len(parts)) if parts[start]]
