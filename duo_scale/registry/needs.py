"""Which runs need which others.

Shared steps and frozen weights make no such link, as each run has its own copies.
"""

from collections.abc import Collection, Iterator
from typing import NamedTuple

from duo_scale.data.tokenizer import RUN_TOKENIZER_PREFIX
from duo_scale.errors import DamagedError, UnknownFormatError
from duo_scale.registry.catalog import Registry, is_run, run_of
from duo_scale.registry.links import entry_sha256
from duo_scale.registry.records import WeightSet
from duo_scale.registry.results import MetricResult, QualityResult, RealTextResult
from duo_scale.registry.run import Run
from duo_scale.registry.sweeps import SweepFolder


class Need(NamedTuple):
    """One link, which reads "`needed` is the `role` of `user`"."""

    needed: str
    role: str
    user: str


def needs_of(registry: Registry, names: Collection[str]) -> list[Need]:
    """Returns what the other runs need of these, with one reason for each pair."""
    runs = {run.name: run for run in registry.readable_runs()}
    # Results are many, and only an autoregressive run can have judged them.
    may_have_judged = any(name not in runs or runs[name].record.method.is_causal for name in names)
    found: list[Need] = []
    for run in runs.values():
        if run.name not in names:
            found += _in_record(run, names, registry)
            found += _in_results(run, names, registry) if may_have_judged else ()
    found += (need for need in _in_sweeps(registry) if need.user in runs)
    for name in names:
        unreadable = (other for other in registry.possible_children(name) if other not in runs)
        found += (Need(name, "possible parent", other) for other in unreadable if registry.has_record(other))

    by_pair: dict[tuple[str, str], Need] = {}
    for need in found:
        # A run whose record is gone is of no use to any other.
        if need.needed in names and need.user not in names and registry.has_record(need.needed):
            by_pair.setdefault((need.needed, need.user), need)
    return list(by_pair.values())


def _in_record(run: Run, names: Collection[str], registry: Registry) -> Iterator[Need]:
    record = run.record
    recipe = record.recipe
    roles: dict[str, str] = {}
    # The run's command looks these three up again whenever it is given.
    if recipe.evaluate.judge:
        roles[run_of(recipe.evaluate.judge)] = "judge"
    if recipe.data.tokenizer.startswith(RUN_TOKENIZER_PREFIX):
        roles[recipe.data.tokenizer.removeprefix(RUN_TOKENIZER_PREFIX)] = "source of the tokenizer"
    if recipe.init_from and not record.round:
        roles[run_of(recipe.init_from)] = "start"
    if (parent := record.parent) and parent.run in names:
        roles[parent.run] = "teacher" if record.round else "start"
        if _is_gone(str(parent), parent.weights, parent.weights_sha256, registry):
            del roles[parent.run]
    return (Need(needed, role, run.name) for needed, role in roles.items())


def _is_gone(ref: str, which: WeightSet, sha256: str | None, registry: Registry) -> bool:
    """Says whether the run of that name no longer has these weights, as when it was trained anew."""
    try:
        run = registry.find(run_of(ref))
        if run and run.journal.unreadable:
            return False
        entry = registry.find_entry(ref)
        return entry is None or sha256 not in (None, entry_sha256(entry, which))
    except (DamagedError, UnknownFormatError):
        # It may yet be restored.
        return False


def _in_results(run: Run, names: Collection[str], registry: Registry) -> Iterator[Need]:
    """Yields the judges of the run's scores. No new score could be set beside those without them."""
    results: list[QualityResult | MetricResult | RealTextResult] = [
        *run.results(QualityResult),
        *run.results(MetricResult),
        *run.results(RealTextResult),
    ]
    for judge, sha256 in dict.fromkeys((result.judge, result.judge_sha256) for result in results):
        if judge and run_of(judge) in names and not _is_gone(judge, "ema", sha256, registry):
            yield Need(run_of(judge), "judge", run.name)


def _in_sweeps(registry: Registry) -> Iterator[Need]:
    """Yields the judge of each sweep's trials, which may not have scored them yet."""
    for _, record in SweepFolder.readable(registry.root):
        if record.judge and is_run(record.judge):
            for trial in record.trials:
                yield from (Need(run_of(record.judge), "judge", name) for name in trial.runs)
