"""Models that can share a table, and the variants among them that share a row."""

import re
from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Any

import pandas as pd

from duo_scale.config.source import portable
from duo_scale.registry.records import DataPin
from duo_scale.registry.results import HELD_OUT
from duo_scale.registry.traits import MethodTraits
from duo_scale.registry.warnings import held_out_sources
from duo_scale.report.comparability import Comparability, public_manifest
from duo_scale.report.published import PAPER
from duo_scale.report.results import BOUND, HF_BOUND, SEEDS, select, source_names
from duo_scale.report.runs import ReportedRun
from duo_scale.report.settings import FAST_RECIPE, FlatSettings, fast_parts, format_setting
from duo_scale.storage.store import Store

_MOST_SETTINGS_NAMED = 3
_REPLACED_PART = re.compile(
    r"(model|(train|distill)\.(optimizer|schedule))\.kind|model\.mixing|objective\.training_loss"
)
Runs = list[ReportedRun]


@dataclass(eq=False)
class Variant:
    """Runs that differ only in their seeds: one model, or one round of its distillation."""

    kind: str
    # The method's traits come from a run's record or, for a row that has no runs, from the paper.
    method: MethodTraits
    round: int = 0
    key: str = ""
    settings: FlatSettings = field(default_factory=dict)
    runs: Runs = field(default_factory=list)
    # What sets it apart from the others. The rounds of one distillation have the same.
    detail: str = ""
    # This numbers the details within one method, so that a variant looks the same in every figure.
    number: int = 0

    @property
    def name(self) -> str:
        """Returns the name of its first run, without the suffix of a round."""
        return self.runs[0].name.removesuffix(f"-{self.method.distiller}{self.round}")

    @property
    def title(self) -> str:
        """Returns what its rounds are all called, such as `Duo with DCD (tau 0)`."""
        name = self.method.title
        if self.round:
            name += f" with {str(self.method.distiller).upper()}"
        return f"{name} ({self.detail})" if self.detail else name

    @property
    def label(self) -> str:
        return f"{self.title}, round {self.round}" if self.round else self.title

    @property
    def origin(self) -> str:
        return "imported" if "weights" in self.settings else ""

    @property
    def replaced_parts(self) -> list[str]:
        """Returns the keys that name its network, loss, optimiser and schedule, if not the paper's."""
        return [key for key in self.settings if _REPLACED_PART.fullmatch(key)]

    @property
    def finished(self) -> dict[tuple[int, int], ReportedRun]:
        """Returns its finished runs by their seeds, in the order of the seeds."""
        by_seeds = {run.seeds: run for run in self.runs if run.state == "finished"}
        return dict(sorted(by_seeds.items()))


class Comparison:
    """Models with one tokenizer, one length of row and the same held-out rows, if they have any."""

    def __init__(self, models: Runs, held_out: DataPin | None, results: pd.DataFrame, root: Store) -> None:
        self.models = models
        self.held_out = held_out
        self.text = held_out.fingerprint if held_out else None
        self.is_public = bool(held_out and public_manifest(root, held_out))
        trained = [model for model in models if not model.record.imported] or models
        # The comparison is named after its main model, which has the paper's method if any has.
        self.main = min(trained, key=lambda model: (model.kind != PAPER.proposed, model.name))
        self.name = self.main.name
        self.variants = _variants(models)
        self.undistilled = [variant for variant in self.variants if not variant.round]
        self.undistilled_main_first = sorted(
            self.undistilled, key=lambda variant: self.main not in variant.runs
        )
        runs = [run for model in models for run in model.family]
        self.results = results[results.run.isin([run.name for run in runs]) | (results.kind == HF_BOUND)]
        self._final = select(self.results, is_final=True, is_main_precision=True, sampler="")
        sources = held_out.sources if held_out else []
        self.is_lm1b = any(re.search(r"lm1b[^/]*/?$", source, re.IGNORECASE) for source in sources)
        self.comparability = Comparability("lm1b" if self.is_lm1b else "owt", runs, root)

    @property
    def description(self) -> str:
        record = self.models[0].record
        text = "Not scored"
        if self.held_out:
            text = f"{self.held_out.rows:,} rows held out of {source_names(self.held_out)}"
        tokenizer = f"{portable(record.tokenizer.name)} ({record.tokenizer.size:,} tokens)"
        return f"{text}; tokenizer {tokenizer}; rows of {record.recipe.data.length} tokens."

    @property
    def held_out_entropy(self) -> float | None:
        """Returns the entropy of the held-out text, which is known once a bound was scored on it."""
        bounds = select(self.results, kind=BOUND, text=self.text)
        return None if bounds.empty else bounds.record.iloc[0].data_entropy

    def students_of(self, teacher: Variant) -> list[Variant]:
        """Returns the rounds that descend from an undistilled variant."""
        rounds = [variant for variant in self.variants if variant.round]
        return [variant for variant in rounds if variant.runs[0].base in teacher.runs]

    def final(self, variant: Variant, *keys: str, **wanted: Any) -> pd.DataFrame:
        """Returns the results that can test a claim, indexed by seed: one for each value of `keys`."""
        found = select(self._final, variant=variant.key, **wanted)
        return found.drop_duplicates([*SEEDS, *keys]).set_index(SEEDS).sort_index()


def group_models(models: Runs, results: pd.DataFrame, root: Store) -> list[Comparison]:
    """Groups the models into comparisons. Those on public text come first, and then the newest."""
    bounds = {model: select(results, kind=BOUND, run=model.name) for model in models}
    own_texts = {model: _held_out_texts(model, bounds[model]) for model in models}
    # A comparison's key is a tokenization and the fingerprint of a text that some model held out.
    held_out = {}
    for model in models:
        for text, pin in own_texts[model].items():
            held_out[model.tokenization, text] = pin
    groups: dict[tuple[str, str], Runs] = {}
    for model in models:
        # A model also joins the comparison of another's held-out text, if it was scored on that.
        texts = dict.fromkeys([*own_texts[model], *bounds[model].text])
        shared_texts = [text for text in texts if (model.tokenization, text) in held_out]
        for text in shared_texts or [""]:
            groups.setdefault((model.tokenization, text), []).append(model)
    comparisons = [Comparison(group, held_out.get(key), results, root) for key, group in groups.items()]
    return sorted(comparisons, key=lambda comparison: not comparison.is_public)


def _held_out_texts(model: ReportedRun, bounds: pd.DataFrame) -> dict[str, DataPin]:
    """Returns the texts that a model was validated on or scored on as held out, by their fingerprints."""
    texts = {}
    # An imported model has none of its own, but its rounds do.
    for run in model.family:
        if pin := run.record.validation_data:
            texts[pin.fingerprint] = pin.model_copy(update={"sources": held_out_sources(run.record)})
            break
    for result in select(bounds, label=HELD_OUT).record:
        texts.setdefault(result.data.fingerprint, result.data)
    return texts


def _variants(models: Runs) -> list[Variant]:
    """Groups the runs into variants that each have a label of their own, in the order of the tables."""
    found: dict[str, Variant] = {}
    for model in sorted(models, key=lambda model: model.name):
        for run in model.family:
            variant = Variant(model.kind, model.method, run.round, run.variant, run.settings)
            found.setdefault(run.variant, variant).runs.append(run)
    variants = list(found.values())
    for variant in variants:
        variant.detail = detail_of(variant, variants)
    labels = Counter(variant.label for variant in variants)
    for variant in variants:
        if labels[variant.label] > 1:
            variant.detail = ", ".join(filter(None, [variant.origin, variant.name]))
    variants.sort(
        key=lambda variant: (PAPER.position(variant.kind), variant.origin, variant.detail, variant.round)
    )
    _number_within_methods(variants)
    return variants


def _number_within_methods(variants: list[Variant]) -> None:
    numbers_by_kind: dict[str, dict[str, int]] = {}
    # A recipe's own model sorts before its variations by name, and so gets the solid line.
    for variant in sorted(variants, key=lambda variant: (variant.origin, variant.runs[0].base.name)):
        numbers = numbers_by_kind.setdefault(variant.kind, {})
        variant.number = numbers.setdefault(variant.detail, len(numbers))


def detail_of(variant: Variant, variants: list[Variant], ignored: Collection[str] = ()) -> str:
    """Writes what sets a variant apart from the others. If too many settings do, its name stands for them."""
    fast_keys = fast_parts(variant.settings)
    replaced = [key for key in variant.replaced_parts if key not in fast_keys]
    # The fast recipe's name stands for its own way of training, but not for another size or text.
    trained_alike = [other for other in variants if bool(fast_parts(other.settings)) == bool(fast_keys)]
    varied = []
    for key in variant.settings:
        others = trained_alike if key.startswith(("train.", "objective.")) else variants
        if key not in replaced and key not in ignored and _varies(variant, key, others):
            varied.append(key)

    details = [variant.origin] if variant.origin else []
    if fast_keys:
        details.append(FAST_RECIPE)
    details += [_describe_setting(variant, key) for key in replaced]
    if len(varied) > _MOST_SETTINGS_NAMED:
        details.append(variant.name)
    else:
        details += [_describe_setting(variant, key) for key in varied]
    return ", ".join(details)


def _describe_setting(variant: Variant, key: str) -> str:
    if key == "start":
        return f"from {variant.runs[0].base.record.parent}"
    return format_setting(key, variant.settings[key])


def _varies(variant: Variant, key: str, variants: list[Variant]) -> bool:
    """Tells whether a setting varies within its method, or from what the other methods mostly have."""
    value = variant.settings[key]
    if key == "weights" or (value is None and key in ("scale", "start", "teacher")):
        return False
    # Two networks may each have a `width` without its meaning the same.
    if key.startswith("model."):
        network = variant.settings.get("model.kind")
        variants = [other for other in variants if other.settings.get("model.kind") == network]
    for settings in (other.settings for other in variants if other.kind == variant.kind):
        # A section that is off here has keys below it where it is on.
        if settings.get(key, value) != value or any(name.startswith(f"{key}.") for name in settings):
            return True
    if not key.startswith(("model.", "train.", "text", "scale")):
        return False
    undistilled = [other.settings for other in variants if not other.round]
    counts = Counter(str(settings[key]) for settings in undistilled if key in settings)
    if not counts:
        return False
    commonest, _ = counts.most_common(1)[0]
    return commonest != str(value)
