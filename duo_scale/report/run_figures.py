"""The figures on one model and its rounds."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import matplotlib
from matplotlib.axes import Axes

from duo_scale.registry.run import VALIDATION_METRIC
from duo_scale.report import drawing
from duo_scale.report.drawing import COLOURS, DASHES, Picture, plot_history
from duo_scale.report.run_tables import ModelResults, with_sampler
from duo_scale.report.runs import SAMPLE_ENTROPY, SAMPLE_NLL, ReportedRun
from duo_scale.report.settings import round_title

# These are for students that have one round. Rounds are shades of red, and their teacher is blue.
_STUDENT_COLOURS = ("#1b9e77", "#7570b3", "#c51b7d", "#8c510a")
# A panel draws itself and returns its caption.
_Panel = Callable[[Axes, ModelResults], str]


def training_figures_by_model(models: list[ModelResults]) -> Iterator[list[Picture]]:
    """Yields, for each model, a list that holds the figure of its training if it has logged any."""
    # All are drawn on the same axes, since making axes and their ticks is half of a figure's time.
    cached_panels = functools.cache(_new_panels)
    for results in models:
        shown: list[_Panel] = []
        if results.model.validation_nll is not None:
            shown.append(_validation)
        if not results.model.history.empty:
            shown.append(_loss)
        if shown:
            yield [_draw(results, shown, drawing.clear_panels(cached_panels(len(shown))))]
        else:
            yield []


def sampling_figures(results: ModelResults) -> list[Picture]:
    """Draws a model's rounds of distillation, and the entropy of its samples."""
    pictures = list(_distillation_figures(results))
    # Once samples are judged, the comparison draws their entropy beside their perplexity.
    if results.samples and not results.is_judged and not results.model.method.is_causal:
        pictures.append(_draw(results, [_entropy], _new_panels(1)))
    return pictures


def _new_panels(count: int) -> list[Axes]:
    panels = drawing.new_panels(*[("step", "")] * count)
    for axes in panels:
        # Left to itself, matplotlib measures every tick's label again to find these places.
        axes.xaxis.set_label_coords(0.5, -0.11)
        axes.yaxis.set_label_coords(-0.13, 0.5)
    return panels


def _draw(results: ModelResults, shown: list[_Panel], panels: list[Axes]) -> Picture:
    """Draws one or two panels side by side, under one caption."""
    return _captioned(panels, [draw(axes, results) for draw, axes in zip(shown, panels, strict=True)])


def _captioned(panels: list[Axes], captions: list[str]) -> Picture:
    caption = captions[0] if len(captions) == 1 else f"Left: {captions[0]} Right: {captions[1]}"
    return drawing.picture(panels, caption)


def _run_style(run: ReportedRun, sampler: str = "") -> dict[str, Any]:
    """Returns the label and the colour of a run's curve, which gets redder with each round."""
    if not run.round:
        return {"color": COLOURS[0], "label": drawing.safe_label(with_sampler("undistilled", sampler))}
    students = [other for other in run.base.family if other.round and (run.is_trial or not other.is_trial)]
    colour: Any
    if run.is_numbered:
        colour = matplotlib.colormaps["YlOrRd"](min(1.0, 0.2 + 0.16 * run.round))
    else:
        place = [other for other in students if not other.is_numbered].index(run)
        colour = _STUDENT_COLOURS[place % len(_STUDENT_COLOURS)]
    titles = [round_title(other.record) for other in students]
    title = round_title(run.record)
    label = title if titles.count(title) == 1 else run.name
    return {"color": colour, "label": drawing.safe_label(with_sampler(label, sampler))}


def _shade_curriculum(axes: Axes, model: ReportedRun) -> None:
    if end := min(model.curriculum_steps, model.step):
        axes.axvspan(0, end, color=drawing.CURRICULUM_COLOUR, zorder=0, label="curriculum")


def _validation(axes: Axes, results: ModelResults) -> str:
    model = results.model
    is_exact = model.method.is_causal
    nll = model.history[VALIDATION_METRIC].dropna()
    stderr = model.history.validation_stderr.dropna()
    _shade_curriculum(axes, model)
    plot_history(axes, nll, model.method.title, color=COLOURS[0], marker="o")
    axes.fill_between(nll.index, nll - stderr, nll + stderr, color=COLOURS[0], alpha=0.15, linewidth=0)
    if results.headline and results.headline.record.unigram_nll:
        drawing.reference_line(axes, results.headline.record.unigram_nll, "unigram")
    what = "loss" if is_exact else "bound"
    tau = " at τ = 0" if model.curriculum_steps else ""
    axes.set_ylabel(f"validation {what} (nats a token)")
    same = "the same held-out rows" if is_exact else "the same held-out rows and noise"
    return f"The {what} of the EMA weights{tau}, with one standard error, on {same} at every step."


def _loss(axes: Axes, results: ModelResults) -> str:
    _shade_curriculum(axes, results.model)
    plot_history(axes, results.model.history.loss, color=COLOURS[0], linewidth=1)
    axes.set_ylabel("training loss")
    if not results.model.curriculum_steps:
        return "The training loss."
    return (
        "The training loss. During the curriculum it has soft inputs and covers only a window of noise "
        "levels, so it is not a bound and it steps when the curriculum ends."
    )


def _distillation_figures(results: ModelResults) -> Iterator[Picture]:
    """Draws the losses of each distiller, and then how all the students' samples were validated."""
    students = [run for run in results.model.family if run.round and not run.is_trial and len(run.history)]
    for distiller in dict.fromkeys(run.distiller for run in students):
        yield _distiller_figure([run for run in students if run.distiller == distiller], results.model)
    if validated := [run for run in students if run.history[SAMPLE_NLL].count()]:
        yield _validated_samples_figure(validated)


def _distiller_figure(rounds: list[ReportedRun], teacher: ReportedRun) -> Picture:
    """Draws the student's loss, beside that of any critic or else, for want of samples, the bound."""
    first = rounds[0]
    auxiliary = [column for column in first.history if column.endswith("_loss")]
    shows_bound = first.is_denoiser and not any(run.history[SAMPLE_NLL].count() for run in rounds)
    panels = _new_panels(2 if auxiliary or shows_bound else 1)
    _plot_students(panels[0], rounds, "loss", "KL (nats a token)" if first.is_denoiser else "student's loss")
    if first.is_denoiser:
        panels[0].set_ylim(0, None)
        captions = ["Student against teacher. The gap in time between them doubles with each round."]
    else:
        captions = [f"The student's loss in {first.distiller}, which need not fall or stay above 0."]
    if auxiliary:
        network = auxiliary[0].removesuffix("_loss")
        _plot_students(panels[1], rounds, auxiliary[0], f"{network}'s loss")
        captions.append(f"The loss of the {network} that is trained beside it.")
    elif shows_bound:
        _plot_students(panels[1], rounds, VALIDATION_METRIC, drawing.AXIS_LABELS[VALIDATION_METRIC], "o")
        if teacher.validation_nll is not None:
            drawing.reference_line(panels[1], teacher.validation_nll, "undistilled")
        captions.append("The students' bound, which distillation need not lower.")
    return _captioned(panels, captions)


def _validated_samples_figure(students: list[ReportedRun]) -> Picture:
    panels = _new_panels(2)
    last_validation = students[0].history.dropna(subset=SAMPLE_NLL).iloc[-1]
    for axes, metric in zip(panels, (SAMPLE_NLL, SAMPLE_ENTROPY), strict=True):
        _plot_students(axes, students, metric, drawing.AXIS_LABELS[metric], "o")
        axes.axhline(last_validation[f"teacher_{metric}"], color=COLOURS[0], linestyle="--", label="teacher")
    drawing.reference_line(panels[1], last_validation["held_out_entropy"], "held-out text")
    captions = [
        "The few-step samples of each validation, scored by the teacher, whose own have as many steps.",
        "Their entropy. Dull samples score well, so read the two together.",
    ]
    return _captioned(panels, captions)


def _plot_students(
    axes: Axes, students: list[ReportedRun], metric: str, label: str, marker: str = "."
) -> None:
    for run in students:
        if metric in run.history:
            plot_history(axes, run.history[metric], marker=marker, markersize=4, **_run_style(run))
    axes.set(xlabel="distillation step", ylabel=drawing.safe_label(label))


def _entropy(axes: Axes, results: ModelResults) -> str:
    samplers = sorted({sampler for _, sampler in results.samples})
    for (run, sampler), draws in results.samples.items():
        steps = [draw.steps for draw in draws]
        values = [draw.value for draw in draws]
        errors: list[Any] = [draw.stderr for draw in draws]
        dash = DASHES[samplers.index(sampler) % len(DASHES)]
        axes.errorbar(steps, values, errors, marker="o", ls=dash, elinewidth=0.7, **_run_style(run, sampler))
    if headline := results.headline:
        drawing.reference_line(axes, headline.record.data_entropy, "held-out text")
    drawing.steps_axis(axes, [draw.steps for draw in results.draws])
    axes.set(xlabel="sampling steps", ylabel="entropy of a sample (nats)")
    return "Entropy of a sample's token counts, with one standard error. It shows repetition, not quality."
