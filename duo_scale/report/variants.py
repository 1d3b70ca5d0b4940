"""Runs that differ only in their seeds and so share a row, and the labels that tell the rows apart."""

import itertools
import re
from collections import Counter
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field
from typing import Any

from duo_scale.registry.traits import MethodTraits
from duo_scale.report.published import PAPER
from duo_scale.report.runs import ReportedRun
from duo_scale.report.settings import (
    FAST_RECIPE,
    PAPERS_DISTILLERS,
    FlatSettings,
    fast_parts,
    format_setting,
    is_distillation_key,
)
from duo_scale.storage.records import digest

_MOST_SETTINGS_NAMED = 3
_REPLACED_PART = re.compile(
    r"(model|train\.(optimizer|schedule))\.kind|model\.mixing|objective\.training_loss"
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
    # These describe a student: its distiller's title, and whether its name includes its round.
    distiller: str = ""
    is_numbered: bool = False
    # The undistilled variant that a student descends from, unless that is gone.
    teacher: "Variant | None" = None
    # What sets it apart from the others. The rounds of one distillation have the same.
    detail: str = ""
    # This numbers the details within one method, so that a variant looks the same in every figure.
    number: int = 0

    @classmethod
    def of(cls, run: ReportedRun) -> "Variant":
        """Returns the variant that a run belongs to, with no runs yet."""
        student: dict[str, Any] = {"distiller": run.distiller, "is_numbered": run.is_numbered}
        return cls(run.kind, run.method, run.round, run.variant, run.settings, **student)

    @classmethod
    def printed(cls, kind: str, number: int) -> "Variant":
        """Returns a model of the paper's Table 4, after this number of rounds."""
        method = PAPER.methods[kind]
        distiller = PAPERS_DISTILLERS[str(method.distiller)] if number else ""
        return cls(kind, method, number, distiller=distiller, is_numbered=number > 0)

    @property
    def other_distiller(self) -> str:
        """Returns the kind of a student's distiller, or "" if that is its method's own."""
        return self.settings.get("distill.kind", "")

    @property
    def is_trial(self) -> bool:
        """Tells whether it is a student that only a sweep has trained."""
        return bool(self.runs) and all(run.is_trial for run in self.runs)

    @property
    def name(self) -> str:
        """Returns the name of its first run, without the suffix of a round."""
        return self.runs[0].name.removesuffix(f"-{self.method.distiller}{self.round}")

    @property
    def title(self) -> str:
        """Returns what its rounds are all called, such as `Duo with DCD (tau 0)`."""
        name = f"{self.method.title} with {self.distiller}" if self.round else self.method.title
        return f"{name} ({self.detail})" if self.detail else name

    @property
    def label(self) -> str:
        return f"{self.title}, round {self.round}" if self.is_numbered else self.title

    def short_label(self, shown: list["Variant"]) -> str:
        """Names a student beside its teacher, with only what sets it apart from the others that are shown."""
        detail = _distillation_detail(self, shown)
        title = f"{self.distiller} ({detail})" if detail else self.distiller
        return f"{title}, round {self.round}" if self.is_numbered else title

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


def distillations(variants: Iterable[Variant]) -> list[list[Variant]]:
    """Groups the rounds of each distillation, in the order given. An undistilled variant is its own group."""
    groups: dict[str, list[Variant]] = {}
    for variant in dict.fromkeys(variants):
        groups.setdefault(digest(variant.settings), []).append(variant)
    return list(groups.values())


def without_earlier_rounds(variants: Iterable[Variant]) -> list[Variant]:
    """Keeps the undistilled variants, and of each distillation the last round that is given."""
    return [max(rounds, key=lambda variant: variant.round) for rounds in distillations(variants)]


def variants_of(models: Runs) -> list[Variant]:
    """Groups the runs into variants that each have a label of their own, in the order of the tables."""
    found: dict[str, Variant] = {}
    for model in sorted(models, key=lambda model: model.name):
        for run in model.family:
            variant = found.setdefault(run.variant, Variant.of(run))
            variant.runs.append(run)
            if run.round and not model.round:
                variant.teacher = found[model.variant]
    variants = list(found.values())
    for variant in variants:
        variant.detail = detail_of(variant, variants)
    _name_lookalikes([variant for variant in variants if not variant.round])
    for student in (variant for variant in variants if variant.round):
        training = (student.teacher or student).detail
        student.detail = _joined(training, _distillation_detail(student, variants))
    _name_lookalikes(variants)
    variants.sort(key=_sort_key)
    _number_within_methods(variants)
    return variants


def _name_lookalikes(variants: list[Variant]) -> None:
    """Tells variants that have the same label apart by their names."""
    labels = Counter(variant.label for variant in variants)
    for variant in variants:
        if labels[variant.label] > 1:
            variant.detail = _joined(variant.origin, variant.name)


def _sort_key(variant: Variant) -> tuple:
    """Sorts each model before its students, and those of its method's own distiller first among them."""
    model = (PAPER.position(variant.kind), variant.origin, (variant.teacher or variant).detail)
    return (*model, variant.round > 0, variant.other_distiller, variant.detail, variant.round)


def _number_within_methods(variants: list[Variant]) -> None:
    numbers_by_kind: dict[str, dict[tuple[str, str], int]] = {}
    # A recipe's own model sorts before its variations by name, and so gets the solid line.
    by_name = sorted(variants, key=lambda variant: (variant.origin, variant.runs[0].base.name))
    for variant in sorted(by_name, key=lambda variant: variant.round > 0):
        numbers = numbers_by_kind.setdefault(variant.kind, {})
        variant.number = numbers.setdefault((variant.detail, variant.other_distiller), len(numbers))


def detail_of(variant: Variant, variants: list[Variant], ignored: Collection[str] = ()) -> str:
    """Writes what sets a variant's training apart. If too many settings do, its name stands for them."""
    fast_keys = fast_parts(variant.settings)
    replaced = [key for key in variant.replaced_parts if key not in fast_keys]
    # The fast recipe's name stands for its own way of training, but not for another size or text.
    trained_alike = [other for other in variants if bool(fast_parts(other.settings)) == bool(fast_keys)]
    varied = []
    for key in itertools.filterfalse(is_distillation_key, variant.settings):
        others = trained_alike if key.startswith(("train.", "objective.")) else variants
        if key not in replaced and key not in ignored and _varies(variant, key, others):
            varied.append(key)

    details = [variant.origin] if variant.origin else []
    if fast_keys and not are_all_fast(variants):
        details.append(FAST_RECIPE)
    details += [_describe_setting(variant, key) for key in replaced]
    return _joined(*details, _describe_settings(variant, varied))


def are_all_fast(variants: list[Variant]) -> bool:
    """Tells whether several models all have the fast recipe, which their labels then leave out."""
    models = [variant for variant in variants if not variant.round]
    return len(models) > 1 and all(fast_parts(model.settings) for model in models)


def _distillation_detail(student: Variant, variants: list[Variant]) -> str:
    """Writes what sets a student apart from the others that its distiller made from its teacher."""
    siblings = [other for other in variants if other.round and other.teacher is student.teacher]
    # A sweep's trials do not lengthen the labels of the other students.
    siblings = [other for other in siblings if student.is_trial or not other.is_trial]
    alike = [other for other in siblings if other.distiller == student.distiller]
    varied = []
    for key in filter(is_distillation_key, student.settings):
        value = student.settings[key]
        if key == "teacher":
            is_varied = value is not None and any(other.settings[key] != value for other in siblings)
        else:
            # A replaced optimiser or schedule is named by its kind, and not by settings that the others lack.
            default = None if key.endswith(".kind") else value
            is_varied = any(other.settings.get(key, default) != value for other in alike)
        if is_varied:
            varied.append(key)
    # A sweep varies many settings at once, and its trials' names say how.
    return student.name if student.is_trial and len(varied) > 1 else _describe_settings(student, varied)


def _joined(*details: str) -> str:
    return ", ".join(dict.fromkeys(filter(None, details)))


def _describe_settings(variant: Variant, keys: list[str]) -> str:
    if len(keys) > _MOST_SETTINGS_NAMED:
        return variant.name
    return ", ".join(_describe_setting(variant, key) for key in keys)


def _describe_setting(variant: Variant, key: str) -> str:
    if key == "start":
        return f"from {variant.runs[0].base.record.parent}"
    return format_setting(key, variant.settings[key])


def _varies(variant: Variant, key: str, variants: list[Variant]) -> bool:
    """Tells whether a setting varies within its method, or from what the other methods mostly have."""
    value = variant.settings[key]
    if key == "weights" or (value is None and key in ("scale", "start")):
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
