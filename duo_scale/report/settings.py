"""What decides a model, seed aside, as flat mappings that can be compared and written out."""

from typing import Any

from duo_scale.config.choice import PLUGIN_REF, Choice, shortened
from duo_scale.config.recipe import Recipe
from duo_scale.config.training import WINDOW_UNITS, Window
from duo_scale.registry.records import RunRecord
from duo_scale.registry.run import Run
from duo_scale.storage.records import digest

# This maps a dotted key, such as `train.lr`, to its value.
FlatSettings = dict[str, Any]
# The titles of the paper's distillers, by their kinds. Any other is called by its kind.
PAPERS_DISTILLERS = {"dcd": "DCD", "sdtt": "SDTT"}


def flatten(tree: dict[str, Any], prefix: str = "") -> FlatSettings:
    """Turns nested settings into dotted keys. A window becomes one value, and plug-ins are shortened."""
    flat = {}
    for key, value in tree.items():
        if isinstance(value, dict) and value.keys() == Window.model_fields.keys():
            flat[prefix + key] = format_window(value)
        elif isinstance(value, dict):
            flat |= flatten(value, f"{prefix}{key}.")
        else:
            flat[prefix + key] = shortened(value) if PLUGIN_REF.fullmatch(str(value)) else value
    return flat


def without_nulls(tree: Any) -> Any:
    """Leaves out the keys whose value is null, at any depth. pydantic keeps those of a plain mapping."""
    if isinstance(tree, dict):
        return {key: without_nulls(value) for key, value in tree.items() if value is not None}
    return tree


def distiller_title(record: RunRecord) -> str:
    """Returns the name of a student's distiller, such as `DCD` or `moment matching`."""
    distill = record.recipe.distill
    kind = distill.kind if distill and distill.kind else str(record.method.distiller)
    return PAPERS_DISTILLERS.get(kind, kind.replace("-", " "))


def is_one_of_several_rounds(record: RunRecord) -> bool:
    """Tells whether a student needs its round in its name. The paper's always do, as its tables have it."""
    distill = record.recipe.distill
    has_several = distill is not None and distill.rounds > 1
    return has_several or distiller_title(record) in PAPERS_DISTILLERS.values()


def round_title(record: RunRecord) -> str:
    """Says how a student was distilled, such as `DCD, round 2` or `moment matching`."""
    title = distiller_title(record)
    return f"{title}, round {record.round}" if is_one_of_several_rounds(record) else title


def format_window(window: dict[str, Any]) -> str:
    """Writes a window of noise levels, such as `alpha 0.05 to 0.95`."""
    unit = next(unit for unit in WINDOW_UNITS if window[unit])
    meaning = "" if window["linear_in"] == "variance" else " of the signal"
    low, high = window[unit]
    return f"{unit} {low:g} to {high:g}{meaning}"


def format_choice(choice: Choice) -> str:
    """Returns a name that no other sampler or metric has, such as `top-k (k 5, idea.py@0123456789ab)`."""
    details = [f"{key} {value}" for key, value in sorted(choice.settings.items())]
    if choice.plugin:
        details.append(shortened(choice.plugin))
    return f"{choice.kind} ({', '.join(details)})" if details else choice.kind


def format_setting(key: str, value: Any) -> str:
    """Gives `tau 0.001` for objective.curriculum.tau. A name that several sections use keeps its section."""
    parts = key.removesuffix(".kind").split(".")
    needs_section = parts[-1] in ("steps", "plugin") or parts[0] == "distill"
    name = " ".join(parts[-2:]) if needs_section else parts[-1]
    return f"no {name}" if value is None or value is False else f"{name} {format_value(value)}"


def format_value(value: Any) -> str:
    if value is None or isinstance(value, bool):
        return "on" if value else "none"
    return f"{value:g}" if isinstance(value, float) else str(value)


def recipe_settings(recipe: Recipe) -> FlatSettings:
    """Returns the settings of a recipe that decide its undistilled model."""
    return flatten(recipe.as_chosen.model_dump(mode="json", include={"scale", "model", "objective", "train"}))


def round_settings(recipe: Recipe, distiller: str | None) -> FlatSettings:
    """Returns the settings of a recipe that decide one round of distillation."""
    # SDTT has a window only so that it can share DCD's settings, and never reads it.
    unused = {"rounds", "also", "window"} if distiller == "sdtt" else {"rounds", "also"}
    return flatten(recipe.model_dump(mode="json", include={"distill"}, exclude={"distill": unused}))


def training_settings(run: Run, parents: dict[str, Run]) -> FlatSettings:
    """Describes a model. `parents` maps a run's name to its parent, if that still has the same weights."""
    record = run.record
    if record.imported:
        return {"objective.kind": record.recipe.objective.kind, "weights": record.imported.sha256[:8]}
    start = None
    if parent := record.parent:
        # The parent is described and not named, so that the seeds of a continued study still share a row.
        parent_run = parents.get(run.name)
        origin = training_settings(parent_run, parents) if parent_run else parent.weights_sha256
        start = f"step {parent.step} of {digest(origin)[:6]}"
    return {**recipe_settings(record.recipe), "text": _training_text(run), "start": start}


def distillation_settings(run: Run, parents: dict[str, Run]) -> FlatSettings:
    """Describes a round. `teacher` is set unless every round learnt from the end of the one before."""
    record = run.record
    parent = record.parent
    if not record.round or not parent:
        return {}
    teacher: str | None = str(parent)
    parent_run = parents.get(run.name)
    if parent_run and (parent_run.record.round or 0) == record.round - 1:
        inherited = distillation_settings(parent_run, parents).get("teacher")
        teacher = inherited if parent.step == parent_run.record.last_step else f"at step {parent.step}"
    settings = round_settings(record.recipe, record.method.distiller)
    return {**settings, "distill.text": _training_text(run), "teacher": teacher}


def differing_settings(own: FlatSettings, other: FlatSettings) -> dict[str, tuple[Any, Any]]:
    """Maps each key in which two models differ to its two values. The kinds of parts come first."""
    keys = sorted(own | other, key=lambda key: not key.endswith(".kind"))
    return {key: (own.get(key), other.get(key)) for key in keys if own.get(key) != other.get(key)}


def is_distillation_key(key: str) -> bool:
    """Tells whether a key comes from `distillation_settings`, and not from `training_settings`."""
    return key == "teacher" or key.startswith("distill.")


def _training_text(run: Run) -> str | None:
    data = run.record.train_data
    return data.fingerprint[:8] if data else None
