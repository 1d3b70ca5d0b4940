"""Why a figure of ours cannot be set against the paper's. No reasons means that it can."""

import functools
from collections.abc import Iterator, Sequence

from duo_scale.config.recipe import DEFAULT_JUDGE, QUOTED, Recipe
from duo_scale.config.source import HUB, Source
from duo_scale.data.shard_format import Manifest
from duo_scale.data.shards import DataRef, Dataset
from duo_scale.errors import DuoScaleError
from duo_scale.recipes.load import load_recipe
from duo_scale.registry.blow_ups import blow_up
from duo_scale.registry.records import DataPin
from duo_scale.registry.results import HELD_OUT
from duo_scale.report.published import PAPER
from duo_scale.report.results import BOUND, HF_BOUND, Measurement
from duo_scale.report.runs import ReportedRun
from duo_scale.report.settings import (
    FlatSettings,
    format_setting,
    format_value,
    recipe_settings,
    round_settings,
)
from duo_scale.storage.store import Store

_SECTIONS = {"model.": "network", "objective.": "method settings", "train.": "training"}
# These keys pin or check a source. They do not make it other text.
_PINNING_KEYS = {"revision", "expected_records"}
# Up to this share of mask tokens in a text cannot move a perplexity's last printed digit by much.
NEGLIGIBLE_MASK_SHARE = 1e-4
# These reasons hold against any other figure, and not only against the paper's.
_GENERAL_REASONS = (
    "unfinished",
    "not the last checkpoint",
    "only some rows",
    "the strict protocol",
    "worse than",
    "mask tokens",
)

_packaged_recipe = functools.cache(load_recipe)


class Comparability:
    """Holds results against one of the paper's experiments, which is named by its packaged recipe."""

    def __init__(self, experiment: str, runs: list[ReportedRun], root: Store) -> None:
        self.experiment = experiment
        self.runs = {run.name: run for run in runs}
        self.root = root
        self._recipe_reasons = {run: list(_recipe_reasons(run, experiment)) for run in runs}

    @property
    def is_papers_task(self) -> bool:
        """Tells whether some model has the paper's text, tokenizer and rows, so that its figures apply."""
        paper = _packaged_recipe(self.experiment)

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
                fault = "has blown up" if run.round else "is worse than guessing"
                reasons.append(f"{row.ref} {fault}")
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
        left_out = row.record.tokens_left_out if row.kind == BOUND else 0
        if left_out is None:
            yield "may count mask tokens that were not scored, and its rows are gone"
        elif left_out > NEGLIGIBLE_MASK_SHARE * row.record.tokens:
            yield "mask tokens in the text were left out"

    def _is_papers_text(self, row: Measurement, label: str) -> bool:
        """Tells whether a bound was scored on the whole of the paper's text of this label, packed alike."""
        paper = _packaged_recipe(self.experiment)
        manifest = public_manifest(self.root, row.record.data)
        texts = {**paper.evaluate.zero_shot, HELD_OUT: paper.data.validation or paper.data.train}
        sources = texts.get(label)
        if not sources or not manifest or row.record.data.sources != [source.url for source in sources]:
            return False
        asked = self.runs[row.run].recipe.evaluate.zero_shot.get(label) if row.kind == BOUND else None
        if asked and _identities(asked) != _identities(sources):
            return False
        # Sources alone cannot tell a data set from a part of it.
        records = sum(source.expected_records or paper.data.hold_out for source in sources)
        is_whole = manifest.documents <= records <= manifest.documents + manifest.blank_documents
        return is_whole and manifest.eos_between_documents == (label == HELD_OUT)


def general_warnings(reasons: Sequence[str]) -> list[str]:
    """Returns, in short, the reasons that matter even where the paper's figures are not shown."""
    general = [reason for reason in reasons if any(words in reason for words in _GENERAL_REASONS)]
    return [reason.partition(",")[0] for reason in general]


def is_papers_judge(judge: str) -> bool:
    return judge in (DEFAULT_JUDGE, DEFAULT_JUDGE.rpartition("/")[2])


def public_manifest(root: Store, pin: DataPin) -> Manifest | None:
    """Finds how the rows were packed, if they are all that was prepared from public sources."""
    is_public = all(source.startswith((HUB, "https:")) for source in pin.sources)
    if not is_public or pin.ref.rows or pin.ref.mixture:
        return None
    return _manifest(root, pin.ref.url)


@functools.lru_cache(maxsize=32)
def _manifest(root: Store, url: str) -> Manifest | None:
    try:
        return Dataset.open(root, DataRef(url=url)).manifest
    except (DuoScaleError, OSError):
        return None


def _recipe_reasons(run: ReportedRun, experiment: str) -> Iterator[str]:
    """Yields the ways in which a run's recipe differs from the paper's for its method."""
    paper = _papers_recipe(run.kind, experiment)
    if run.base.record.imported:
        yield "imported weights, whose training is not recorded"
    else:
        yield from _training_reasons(run, paper, experiment)
    if run.round:
        yield from _distillation_reasons(run, paper)


def _papers_recipe(kind: str, experiment: str) -> Recipe:
    is_baseline = kind in PAPER.methods and kind != PAPER.proposed
    if not is_baseline:
        return _packaged_recipe(experiment)
    # The quoted models are LM1B's, and some can read no other tokens.
    family = "lm1b" if kind in QUOTED else experiment
    return _packaged_recipe(f"{family}-{kind}")


def _training_reasons(run: ReportedRun, paper: Recipe, experiment: str) -> Iterator[str]:
    settings = run.settings
    if settings["scale"]:
        yield f"a scaled run ({settings['scale']})"
    yield from _data_reasons(run.base.recipe, _packaged_recipe(experiment))
    for prefix, name in _SECTIONS.items():
        if prefix == "objective." and run.kind not in PAPER.methods:
            yield "a method that the paper does not have"
        else:
            yield from _differences(name, prefix, settings, recipe_settings(paper))
    if settings["start"]:
        yield f"{run.base.record.relation} from another run"


def _distillation_reasons(run: ReportedRun, paper: Recipe) -> Iterator[str]:
    yield from _data_reasons(run.recipe, paper)
    if "distill.kind" in run.settings:
        yield f"distilled with {run.distiller}, which the paper does not use for this method"
    elif paper.distill:
        papers = round_settings(paper, run.method.distiller)
        yield from _differences("distillation", "distill.", run.settings, papers)
    else:
        yield "the paper does not distil this method"
    if run.settings.get("teacher"):
        yield "not distilled from the end of the round before"


def _differences(what: str, prefix: str, own: FlatSettings, papers: FlatSettings) -> Iterator[str]:
    """Yields one reason that lists the settings under `prefix` that are not the paper's, if any are not."""
    changes = []
    for key, value in own.items():
        # A section that is on has keys below it, and one that is off is None.
        is_on_in_paper = any(name.startswith(f"{key}.") for name in papers)
        wanted = papers.get(key, True if is_on_in_paper else None)
        if key.startswith(prefix) and key != "distill.text" and value != wanted:
            change = format_setting(key, value).removeprefix(prefix.replace(".", " "))
            is_replaced_part = key not in papers and value is not None
            changes.append(change if is_replaced_part else f"{change} (paper: {format_value(wanted)})")
    if changes:
        yield f"other {what}: {', '.join(changes)}"


def _identities(sources: Sequence[Source]) -> list[str]:
    """Returns what decides the text of each source."""
    return [source.model_dump_json(exclude=_PINNING_KEYS) for source in sources]


def _data_reasons(recipe: Recipe, paper: Recipe) -> Iterator[str]:
    own = recipe.data
    papers = paper.data
    is_same_text = _identities(own.train) == _identities(papers.train)
    is_same_validation = _identities(own.validation) == _identities(papers.validation)
    is_same_split = papers.validation or own.hold_out == papers.hold_out
    changes = [] if is_same_text and is_same_validation and is_same_split else ["not the paper's text"]
    for key in ("tokenizer", "length"):
        if getattr(own, key) != getattr(papers, key):
            changes.append(f"{key} {getattr(own, key)} (paper: {getattr(papers, key)})")
    if changes:
        yield f"other data: {', '.join(changes)}"
