"""Runs that differ only in their seeds and so share a row, and the labels that tell the rows apart."""

import itertools
import re
from collections import Counter
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field
from typing import Any

from duo_scale.config.source import portable
from duo_scale.registry.traits import MethodTraits
from duo_scale.report.published import PAPER
from duo_scale.report.runs import ReportedRun
from duo_scale.report.settings import (
    PAPERS_DISTILLERS,
    FlatSettings,
    format_setting,
    is_distillation_key,
)
from duo_scale.storage.records import digest

# Beyond either of these, a label has the runs' name in place of their settings.
_MOST_SETTINGS_NAMED = 3
_LONGEST_DETAIL = 40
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
    def run_names(self) -> list[str]:
        return [run.name for run in self.runs]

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
            start = _describe_setting(variant, "start") if variant.settings.get("start") else ""
            variant.detail = _joined(variant.origin, variant.name, start)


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


def detail_of(
    variant: Variant, variants: list[Variant], ignored: Collection[str] = (), name: str = ""
) -> str:
    """Writes what sets a variant's training apart. If that is too much, `name` or its own stands for it."""
    shared = shared_parts(variants)
    keys = [key for key in variant.replaced_parts if key not in shared]
    for key in itertools.filterfalse(is_distillation_key, variant.settings):
        if key not in keys and key not in ignored and _varies(variant, key, variants):
            keys.append(key)
    # A model that started from another always says so.
    start = _describe_setting(variant, "start") if "start" in keys else ""
    settings = _describe_settings(variant, [key for key in keys if key != "start"], name)
    return _joined(variant.origin, settings, start)


def shared_parts(variants: list[Variant]) -> FlatSettings:
    """Returns the replaced parts that several models all have, which their labels then leave out."""
    models = [variant for variant in variants if not variant.round]
    if len(models) < 2:
        return {}
    first = {key: models[0].settings[key] for key in models[0].replaced_parts}
    return {key: part for key, part in first.items() if all(own.settings.get(key) == part for own in models)}


def common_name(names: list[str]) -> str:
    """Returns the words that all the names begin with, such as `idea` for seeds of it, or else the first."""
    by_place = zip(*(re.split(r"(?=[-_.])", name) for name in names), strict=False)
    shared = itertools.takewhile(lambda words: len(set(words)) == 1, by_place)
    return "".join(words[0] for words in shared) or names[0]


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


def _describe_settings(variant: Variant, keys: list[str], name: str = "") -> str:
    detail = ", ".join(_describe_setting(variant, key) for key in keys)
    if len(keys) <= _MOST_SETTINGS_NAMED and len(detail) <= _LONGEST_DETAIL:
        return detail
    return name or (variant.name if variant.round else common_name(variant.run_names))


def _describe_setting(variant: Variant, key: str) -> str:
    """Writes a setting. Those that are hashes are given by the names of what they stand for."""
    run = variant.runs[0] if is_distillation_key(key) else variant.runs[0].base
    if key == "start":
        return f"from {run.record.parent}"
    if key in ("text", "distill.text") and run.record.train_data:
        return f"on {' and '.join(map(portable, run.record.train_data.sources))}"
    if key == "objective.training_loss":
        return variant.settings[key]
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
