"""Running `compare`: grouping runs by their seeds, scoring them alike, and contrasting the groups."""

import fnmatch
import math
import os
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import pandas as pd

from duo_scale.api.compare_result import CompareResult, Difference, Group
from duo_scale.api.launching import GivenData, LaunchOptions
from duo_scale.config.recipe import Scoring
from duo_scale.config.validation import validate
from duo_scale.errors import UserError
from duo_scale.evaluation.bound import perplexity
from duo_scale.evaluation.contrast import Contrast, contrast
from duo_scale.pipeline.evaluation import CompareRequest, text_to_score
from duo_scale.recipes.plugins import load_plugin
from duo_scale.registry.catalog import Registry, run_of
from duo_scale.registry.hf_model import is_hf_model
from duo_scale.registry.results import BoundResult
from duo_scale.report import head_to_head
from duo_scale.report.head_to_head import Budget, Contender
from duo_scale.report.results import pairing_columns, source_names
from duo_scale.report.runs import ReportedRun, read_models
from duo_scale.report.settings import FlatSettings, differing_settings, recipe_settings
from duo_scale.tasks.evaluation_specs import EvaluateTask


class _Seeds(NamedTuple):
    """Checkpoints that differ only in their seeds, by those seeds."""

    name: str
    members: dict[tuple[int, int], Contender]

    @property
    def first(self) -> Contender:
        return next(iter(self.members.values()))


def run_comparison(
    options: LaunchOptions,
    given: Sequence[str],
    *,
    data: GivenData | None,
    protocol: str,
    draws: int | None,
    rows: int | None,
    eos: bool,
    max_too_long: float,
    seed: int,
    plugins: Sequence[str | os.PathLike[str]],
) -> CompareResult:
    """Scores what the root has not scored yet, and sets each group of seeds against the first."""
    resources = options.resources()
    sources = text_to_score(data, eos)
    with options.pipeline() as pipeline:
        for plugin in plugins:
            load_plugin(plugin)
        refs = [ref for pattern in given for ref in _matching(pattern, pipeline.registry)]
        known = _read_runs(refs, pipeline.registry)
        groups = _group_seeds(refs, known, pipeline.registry)
        contenders = [contender for group in groups for contender in group.members.values()]
        head_to_head.require_comparable([contender.run for contender in contenders], bool(sources))

        if draws is None:
            # These are the draws with which `reproduce` has scored them already.
            draws = max(contender.run.recipe.evaluate.draws for contender in contenders)
        wanted = {"protocol": protocol, "draws": draws, "rows": rows, "seed": seed}
        with_held_out = [contender for contender in contenders if contender.run.record.validation_data]
        request = {
            "ref": (with_held_out or contenders)[0].ref,
            "refs": [contender.ref for contender in contenders],
            "settings": validate(Scoring, wanted, "compare"),
            "sources": sources,
            "eos": eos,
            "max_too_long": max_too_long,
            "resources": resources,
        }
        tasks = pipeline.run(validate(CompareRequest, request, "compare")).tasks

    bounds = {}
    for task in tasks:
        assert isinstance(task, EvaluateTask)
        bound = task.result(pipeline.registry)
        assert bound is not None
        bounds[task.ref] = bound
    head_to_head.require_same_tokens(bounds)
    notes = [*_notes(groups, bounds, protocol), *_seeds_not_named(groups, known)]
    if not sources and any(ref.endswith("@best") for ref in refs):
        notes.append("A best checkpoint was chosen on some of these rows, which flatters it.")
    return _result(groups, bounds, draws, notes)


def _matching(pattern: str, registry: Registry) -> list[str]:
    """Returns the refs that a ref or a pattern such as `idea*@best` stands for."""
    if is_hf_model(pattern):
        raise UserError(
            f"compare takes runs of this root, and {pattern} is none. To score a Hugging Face model on a "
            f"run's rows, use `duo-scale evaluate {pattern} --rows-of RUN`"
        )
    name, at, checkpoint = pattern.partition("@")
    if not set(name) & set("*?["):
        return [pattern]
    runs = [run for match in fnmatch.filter(registry.names(), name) if (run := registry.find(match))]
    # Students are named after their teachers, so a pattern for the teachers cannot help matching them.
    runs = [run for run in runs if not run.record.round] or runs
    if not runs:
        raise UserError(f"no run in {registry.root.url} matches {name!r}; see `duo-scale registry list`")
    return sorted(run.name + at + checkpoint for run in runs)


def _read_runs(refs: Sequence[str], registry: Registry) -> dict[str, ReportedRun]:
    """Reads the named runs as the report does, and the runs that may be other seeds of them."""
    named = [recipe_settings(registry.get(run_of(ref)).record.recipe) for ref in refs]
    stored = registry.readable_runs()
    alike = {run.name for run in stored if recipe_settings(run.record.recipe) in named}
    return {run.name: run for model in read_models(registry, stored, alike) for run in model.family}


def _group_seeds(refs: Sequence[str], known: dict[str, ReportedRun], registry: Registry) -> list[_Seeds]:
    """Groups the checkpoints in the order given. Each seed's best counts as one step, wherever it lies."""
    entries = {ref: registry.resolve(ref) for ref in refs}
    steps = {(entry.run.name, entry.checkpoint.step) for entry in entries.values()}
    times_named = Counter(name for name, _ in steps)
    grouped: dict[tuple, _Seeds] = {}
    seen = set()
    for ref, entry in entries.items():
        if entry.ref in seen:
            continue
        seen.add(entry.ref)
        run = known[entry.run.name]
        step = entry.checkpoint.step
        name = entry.ref if times_named[run.name] > 1 else run.name
        key = (run.variant, run.tokenization, "best" if ref.endswith("@best") else step)
        members = grouped.setdefault(key, _Seeds(name, {})).members
        if twin := members.get(run.seeds):
            raise UserError(
                f"{twin.name} and {name} have the same settings and seed, so they cannot count as two; "
                "name only one of them, or train one with another seed"
            )
        members[run.seeds] = Contender(name, run, step, Budget.of(registry, entry))
    if len(grouped) < 2:
        found = f"{', '.join(sorted(seen))} differ only in their seeds"
        if len(seen) < 2:
            found = f"got {''.join(seen) or 'none'}"
        raise UserError(f"compare needs two models, and {found}; name the baseline first, then its rivals")
    return list(grouped.values())


def _contrast(group: _Seeds, baseline: _Seeds, bounds: dict[str, BoundResult]) -> Contrast:
    def by_seed(side: _Seeds) -> pd.DataFrame:
        own = [bounds[contender.ref] for contender in side.members.values()]
        rows = [{"value": bound.nll, "stderr": bound.stderr, **pairing_columns(bound)} for bound in own]
        return pd.DataFrame(rows, index=list(map(str, side.members)))

    found = contrast(by_seed(group), by_seed(baseline))
    assert found is not None
    return found


def _result(
    groups: list[_Seeds], bounds: dict[str, BoundResult], draws: int, notes: list[str]
) -> CompareResult:
    baseline, *rivals = groups
    scored = bounds[baseline.first.ref]
    return CompareResult(
        text=source_names(scored.data),
        tokens=scored.tokens,
        protocol=scored.settings.protocol,
        draws=draws,
        groups=[_summary(group, bounds) for group in groups],
        differences=[_difference(rival, baseline, bounds) for rival in rivals],
        notes=list(dict.fromkeys(notes)),
    )


def _summary(group: _Seeds, bounds: dict[str, BoundResult]) -> Group:
    members = group.members.values()
    losses = [bounds[contender.ref].nll for contender in members]
    nll = math.fsum(losses) / len(losses)
    return Group(
        name=group.name,
        refs=[contender.ref for contender in members],
        seeds=[contender.run.recipe.seed for contender in members],
        nll_by_seed=losses,
        nll=nll,
        ppl=perplexity(nll),
        tokens_trained=group.first.budget.tokens,
        parameters=group.first.budget.parameters,
    )


def _difference(group: _Seeds, baseline: _Seeds, bounds: dict[str, BoundResult]) -> Difference:
    found = _contrast(group, baseline, bounds)
    return Difference(
        name=group.name,
        baseline=baseline.name,
        nll=found.gap,
        interval=None if found.margin is None else (found.gap - found.margin, found.gap + found.margin),
        verdict=found.verdict,
        seeds=found.seeds,
        training=found.training,
        scoring=found.scoring,
        settings=differing_settings(_readable_settings(group), _readable_settings(baseline)),
    )


def _readable_settings(group: _Seeds) -> FlatSettings:
    """Returns a group's settings, with its start by name. A note says whether the training text differs."""
    run = group.first.run
    settings = {key: value for key, value in run.settings.items() if key not in ("text", "distill.text")}
    return settings | {"start": str(run.base.record.parent or "") or None, "round": run.round or None}


def _notes(groups: list[_Seeds], bounds: dict[str, BoundResult], protocol: str) -> Iterator[str]:
    baseline, *rivals = groups
    for rival in rivals:
        yield from head_to_head.caveats(baseline.first, rival.first, protocol)
        if _contrast(rival, baseline, bounds).training == "paired":
            for side, other in ((rival, baseline), (baseline, rival)):
                for seeds, contender in side.members.items():
                    if seeds not in other.members:
                        yield (
                            f"{contender.name} is left out of the difference, as neither {other.name} nor "
                            "a run grouped with it has that seed."
                        )
    for group in groups:
        for contender in group.members.values():
            yield from head_to_head.own_caveats(contender)
    precisions = sorted({bound.precision for bound in bounds.values() if bound.precision})
    if len(precisions) > 1:
        yield f"The stored bounds are in {' and '.join(precisions)}; --set resources.precision chooses one."
    # A single row has no terms either, and scoring it again would not help.
    unpaired = [ref for ref, bound in bounds.items() if not bound.error_terms]
    if unpaired and min(bound.settings.rows or bound.data.rows for bound in bounds.values()) > 1:
        yield (
            f"An earlier release stored the bound of {', '.join(unpaired)} without what pairs its rows and "
            "noise. Another --seed scores all anew."
        )
    if len(rivals) > 1:
        yield f"Each of the {len(rivals)} intervals is at 95%; nothing corrects for their number."


def _seeds_not_named(groups: list[_Seeds], known: dict[str, ReportedRun]) -> Iterator[str]:
    named = [contender.run for group in groups for contender in group.members.values()]
    for group in groups:
        own = group.first.run
        seeds = {run.seeds for run in named if _alike(run, own)}
        others = [run.name for run in known.values() if _alike(run, own) and run.seeds not in seeds]
        if others:
            yield f"{own.name} has other seeds, which count if you name them: {', '.join(sorted(others))}."


def _alike(first: ReportedRun, second: ReportedRun) -> bool:
    return (first.variant, first.tokenization) == (second.variant, second.tokenization)
