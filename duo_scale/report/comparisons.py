"""Models that can share a table, and the variants among them that share a row."""

import re
from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Any

import pandas as pd

from duo_scale.config.source import portable
from duo_scale.registry.cautions import held_out_sources
from duo_scale.registry.records import HELD_OUT, DataPin
from duo_scale.report.comparability import Comparability, public_manifest
from duo_scale.report.published import PAPER
from duo_scale.report.results import BOUND, HF_BOUND, SEEDS, select
from duo_scale.report.runs import ReportedRun
from duo_scale.report.settings import FAST, Flat, fast_parts, spell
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
    # From a run's record or, for a row that has no runs, from the paper.
    method: Any
    round: int = 0
    key: str = ""
    settings: Flat = field(default_factory=dict)
    runs: Runs = field(default_factory=list)
    # What sets it apart from the others. The rounds of one distillation have the same.
    detail: str = ""
    # Counts the details of one method, so that a variant looks the same in every figure.
    number: int = 0

    @property
    def name(self) -> str:
        return self.runs[0].name.removesuffix(f"-{self.method.distiller}{self.round}")

    @property
    def title(self) -> str:
        name = self.method.title + (f" with {str(self.method.distiller).upper()}" if self.round else "")
        return f"{name} ({self.detail})" if self.detail else name

    @property
    def label(self) -> str:
        return f"{self.title}, round {self.round}" if self.round else self.title

    @property
    def origin(self) -> str:
        return "imported" if "weights" in self.settings else ""

    @property
    def replaced_parts(self) -> list[str]:
        """The keys that name its network, loss, optimiser and schedule, where they are not the paper's."""
        return [key for key in self.settings if _REPLACED_PART.fullmatch(key)]

    @property
    def finished(self) -> dict[tuple[int, int], ReportedRun]:
        return dict(sorted({run.seeds: run for run in self.runs if run.state == "finished"}.items()))


class Comparison:
    """Models with one tokenizer, one length of row and the same held-out rows, if they have any."""

    def __init__(self, models: Runs, held_out: DataPin | None, results: pd.DataFrame, root: Store) -> None:
        self.models, self.held_out = models, held_out
        self.text = held_out.fingerprint if held_out else None
        self.is_public = bool(held_out and public_manifest(root, held_out))
        trained = [model for model in models if not model.record.imported] or models
        self.main = min(trained, key=lambda model: (model.kind != PAPER.proposed, model.name))
        self.name = self.main.name
        self.variants = _variants(models)
        self.undistilled = [variant for variant in self.variants if not variant.round]
        runs = [run for model in models for run in model.family]
        self.results = results[results.run.isin([run.name for run in runs]) | (results.kind == HF_BOUND)]
        self._final = select(self.results, is_final=True, is_main_precision=True, sampler="")
        sources = held_out.sources if held_out else []
        self.is_lm1b = any(re.search(r"lm1b[^/]*/?$", each, re.IGNORECASE) for each in sources)
        self.comparability = Comparability("lm1b" if self.is_lm1b else "owt", runs, root)

    @property
    def description(self) -> str:
        record, pin = self.models[0].record, self.held_out
        text = pin and f"{pin.rows:,} rows held out of {', '.join(map(portable, pin.sources))}"
        tokenizer = f"{portable(record.tokenizer.name)} ({record.tokenizer.size:,} tokens)"
        return f"{text or 'Not scored'}; tokenizer {tokenizer}; rows of {record.recipe.data.length} tokens."

    def final(self, variant: Variant, *keys: str, **wanted: Any) -> pd.DataFrame:
        """Returns the results that can test a claim, indexed by seed: one for each value of `keys`."""
        found = select(self._final, variant=variant.key, **wanted)
        return found.drop_duplicates([*SEEDS, *keys]).set_index(SEEDS).sort_index()


def compare(models: Runs, results: pd.DataFrame, root: Store) -> list[Comparison]:
    """Groups the models. The paper's own experiments come first, and then the newest."""
    bounds = {model: select(results, kind=BOUND, run=model.name) for model in models}
    own = {model: _held_out_texts(model, bounds[model]) for model in models}
    texts = {(model.tokenization, text): pin for model in models for text, pin in own[model].items()}
    groups: dict[tuple[str, str], Runs] = {}
    for model in models:
        keys = dict.fromkeys((model.tokenization, text) for text in [*own[model], *bounds[model].text])
        for key in [key for key in keys if key in texts] or [(model.tokenization, "")]:
            groups.setdefault(key, []).append(model)
    found = [Comparison(group, texts.get(key), results, root) for key, group in groups.items()]
    return sorted(found, key=lambda each: not each.is_public)


def _held_out_texts(model: ReportedRun, bounds: pd.DataFrame) -> dict[str, DataPin]:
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
    variants.sort(key=lambda each: (PAPER.position(each.kind), each.origin, each.detail, each.round))
    # A recipe's own model is named before its variations, and so gets the solid line.
    details: dict[str, dict[str, int]] = {}
    for variant in sorted(variants, key=lambda each: (each.origin, each.runs[0].base.name)):
        numbers = details.setdefault(variant.kind, {})
        variant.number = numbers.setdefault(variant.detail, len(numbers))
    return variants


def detail_of(variant: Variant, everyone: list[Variant], ignored: Collection[str] = ()) -> str:
    fast = fast_parts(variant.settings)
    parts = [key for key in variant.replaced_parts if key not in fast]
    # The fast recipe's name stands for its own way of training, but not for another size or text.
    alike = [each for each in everyone if bool(fast_parts(each.settings)) == bool(fast)]
    varied = [
        key
        for key in variant.settings
        if key not in (*parts, *ignored)
        and _varies(variant, key, alike if key.startswith(("train.", "objective.")) else everyone)
    ]
    named = [
        f"from {variant.runs[0].base.record.parent}" if key == "start" else spell(key, variant.settings[key])
        for key in [*parts, *varied]
    ]
    if len(varied) > _MOST_SETTINGS_NAMED:
        named[len(parts) :] = [variant.name]
    return ", ".join(filter(None, [variant.origin, FAST * bool(fast), *named]))


def _varies(variant: Variant, key: str, everyone: list[Variant]) -> bool:
    """Tells whether a setting varies within its method, or from what the other methods mostly have."""
    value = variant.settings[key]
    if key == "weights" or (value is None and key in ("scale", "start", "teacher")):
        return False
    # Two networks may each have a `width` without its meaning the same.
    if key.startswith("model."):
        network = variant.settings.get("model.kind")
        everyone = [each for each in everyone if each.settings.get("model.kind") == network]
    for other in (each.settings for each in everyone if each.kind == variant.kind):
        if other.get(key, value) != value or any(name.startswith(f"{key}.") for name in other):
            return True
    if not key.startswith(("model.", "train.", "text", "scale")):
        return False
    usual = Counter(str(each.settings[key]) for each in everyone if key in each.settings and not each.round)
    return bool(usual) and usual.most_common(1)[0][0] != str(value)
