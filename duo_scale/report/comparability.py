"""Why a figure of ours cannot be set against the paper's. No reasons means that it can."""

import functools
from collections.abc import Iterator, Sequence

from duo_scale.config.recipe import DEFAULT_JUDGE, QUOTED, Recipe
from duo_scale.config.source import HUB, Source
from duo_scale.data.shards import DataRef, Dataset, Manifest
from duo_scale.errors import DuoScaleError
from duo_scale.recipes.load import load_recipe
from duo_scale.registry.cautions import blow_up
from duo_scale.registry.records import HELD_OUT, DataPin
from duo_scale.report.published import PAPER
from duo_scale.report.results import BOUND, HF_BOUND, Measurement
from duo_scale.report.runs import ReportedRun
from duo_scale.report.settings import (
    FAST,
    Flat,
    fast_parts,
    recipe_settings,
    round_settings,
    spell,
    spell_value,
)
from duo_scale.storage.store import Store

_SECTIONS = {"model.": "network", "objective.": "method settings", "train.": "training"}
# These pin or check a source. They do not make it other text.
_HARMLESS = {"revision", "expected_records"}
# So few mask tokens in a text cannot move a perplexity's last printed digit by much.
_FEW_MASKS = 1e-4
# These reasons hold against any other figure, and not only against the paper's.
_GENERAL = (
    "unfinished",
    "not the last checkpoint",
    "only some rows",
    "the strict protocol",
    "worse than",
    "mask tokens",
)

_packaged = functools.cache(load_recipe)


class Comparability:
    """Holds results against one of the paper's experiments, which is named by its packaged recipe."""

    def __init__(self, experiment: str, runs: list[ReportedRun], root: Store) -> None:
        self.experiment, self.runs, self.root = experiment, {run.name: run for run in runs}, root
        self._recipe_reasons = {run: list(_recipe_reasons(run, experiment)) for run in runs}

    @property
    def is_papers_task(self) -> bool:
        """Whether the paper's figures mean anything here: some model has its text, tokenizer and rows."""
        paper = _packaged(self.experiment)

        def has_its_data(run: ReportedRun) -> bool:
            data = run.recipe.data
            if run.record.imported:
                return (data.tokenizer, data.length) == (paper.data.tokenizer, paper.data.length)
            return not (run.recipe.scale or any(_data_reasons(run.recipe, paper)))

        return any(map(has_its_data, self.runs.values()))

    def reasons(self, row: Measurement, label: str = "") -> list[str]:
        """Lists what sets a result apart. `label` names the text that a bound should have been scored on."""
        if row.kind == HF_BOUND:
            return ["an outside model, trained elsewhere", *self._score_reasons(row, label)]
        run = self.runs[row.run]
        reasons = self._recipe_reasons[run].copy()
        if not row.is_final:
            reasons.append("not the last checkpoint" if run.state == "finished" else "unfinished")
        if row.kind == BOUND:
            reasons += self._score_reasons(row, label)
            if blow_up(run.stored, row.step):
                reasons.append(f"{row.ref} is worse than guessing")
        if row.sampler:
            reasons.append("not the method's own sampler")
        if row.judge and not is_papers_judge(row.judge):
            reasons.append("the judge is not gpt2-large")
        if not row.is_main_precision:
            reasons.append(f"computed in {row.precision}, and most other figures in {row.main_precision}")
        return reasons

    def _score_reasons(self, row: Measurement, label: str) -> Iterator[str]:
        if not self._is_papers_text(row, label):
            yield "not scored on the paper's text"
        if not row.is_whole:
            yield "only some rows were scored"
        if row.examples_left_out:
            yield "examples that are too long were left out"
        if not row.is_paper_protocol:
            yield "the strict protocol, which the paper does not use"
        if (left_out := row.record.tokens_left_out if row.kind == BOUND else 0) is None:
            yield "may count mask tokens that were not scored, and its rows are gone"
        elif left_out > _FEW_MASKS * row.record.tokens:
            yield "mask tokens in the text were left out"

    def _is_papers_text(self, row: Measurement, label: str) -> bool:
        paper, manifest = _packaged(self.experiment), public_manifest(self.root, row.record.data)
        texts = {**paper.evaluate.zero_shot, HELD_OUT: paper.data.validation or paper.data.train}
        sources = texts.get(label)
        if not sources or not manifest or row.record.data.sources != [source.url for source in sources]:
            return False
        asked = self.runs[row.run].recipe.evaluate.zero_shot.get(label) if row.kind == BOUND else None
        if asked and _essence(asked) != _essence(sources):
            return False
        # Sources alone cannot tell a data set from a part of it.
        records = sum(source.expected_records or paper.data.hold_out for source in sources)
        is_whole = manifest.documents <= records <= manifest.documents + manifest.blank_documents
        return is_whole and manifest.eos_between_documents == (label == HELD_OUT)


def general_cautions(reasons: Sequence[str]) -> list[str]:
    return [each.partition(",")[0] for each in reasons if any(part in each for part in _GENERAL)]


def is_papers_judge(judge: str) -> bool:
    return judge in (DEFAULT_JUDGE, DEFAULT_JUDGE.rpartition("/")[2])


def public_manifest(root: Store, pin: DataPin) -> Manifest | None:
    """Finds how the rows were packed, if they are all that was prepared from public sources."""
    is_public = all(source.startswith((HUB, "https:")) for source in pin.sources)
    return _manifest(root, pin.ref.url) if is_public and not (pin.ref.rows or pin.ref.mixture) else None


@functools.lru_cache(maxsize=32)
def _manifest(root: Store, url: str) -> Manifest | None:
    try:
        return Dataset.open(root, DataRef(url=url)).manifest
    except (DuoScaleError, OSError):
        return None


def _recipe_reasons(run: ReportedRun, experiment: str) -> Iterator[str]:
    is_baseline = run.kind in PAPER.methods and run.kind != PAPER.proposed
    # The quoted models are LM1B's, and some can read no other tokens.
    family = "lm1b" if run.kind in QUOTED else experiment
    paper, settings = _packaged(f"{family}-{run.kind}" if is_baseline else experiment), run.settings
    if run.base.record.imported:
        yield "imported weights, whose training is not recorded"
    else:
        if settings["scale"]:
            yield f"a scaled run ({settings['scale']})"
        if fast_parts(settings):
            yield f"{FAST}, not the paper's"
        yield from _data_reasons(run.base.recipe, _packaged(experiment))
        for prefix, name in _SECTIONS.items():
            if prefix == "objective." and run.kind not in PAPER.methods:
                yield "a method that the paper does not have"
            else:
                yield from _differences(name, prefix, settings, recipe_settings(paper))
        if settings["start"]:
            yield f"{run.base.record.relation} from another run"
    if run.round:
        yield from _data_reasons(run.recipe, paper)
        if paper.distill:
            papers = round_settings(paper, run.method.process)
            yield from _differences("distillation", "distill.", settings, papers)
        else:
            yield "the paper does not distil this method"
        if settings.get("teacher"):
            yield "not distilled from the end of the round before"


def _differences(what: str, prefix: str, own: Flat, papers: Flat) -> Iterator[str]:
    changes = []
    for key, value in own.items():
        # A section that is on has keys below it, and one that is off is None.
        wanted = papers.get(key, any(name.startswith(f"{key}.") for name in papers) or None)
        if key.startswith(prefix) and key != "distill.text" and value != wanted:
            change = spell(key, value).removeprefix(prefix.replace(".", " "))
            is_replaced_part = key not in papers and value is not None
            changes.append(change if is_replaced_part else f"{change} (paper: {spell_value(wanted)})")
    if changes:
        yield f"other {what}: {', '.join(changes)}"


def _essence(sources: Sequence[Source]) -> list[str]:
    return [source.model_dump_json(exclude=_HARMLESS) for source in sources]


def _data_reasons(recipe: Recipe, paper: Recipe) -> Iterator[str]:
    own, papers = recipe.data, paper.data
    is_same_text = _essence(own.train) == _essence(papers.train)
    is_same_validation = _essence(own.validation) == _essence(papers.validation)
    is_same_split = papers.validation or own.hold_out == papers.hold_out
    changes = [] if is_same_text and is_same_validation and is_same_split else ["not the paper's text"]
    for key in ("tokenizer", "length"):
        if getattr(own, key) != getattr(papers, key):
            changes.append(f"{key} {getattr(own, key)} (paper: {getattr(papers, key)})")
    if changes:
        yield f"other data: {', '.join(changes)}"
