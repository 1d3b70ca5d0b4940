"""How every table writes numbers, errors, intervals, changes and missing values."""

import math
from collections.abc import Callable, Iterable, Sequence

from duo_scale.evaluation import bound
from duo_scale.evaluation.bound import is_cut_off, perplexity
from duo_scale.evaluation.contrast import Contrast
from duo_scale.report.table import Cell, Span

MISSING = "–"
MISSING_SPAN = Span(MISSING, "absent")
# Logarithms are capped here, so that the ratio to a diverged run cannot overflow.
_MAX_LOG_RATIO = 20


def format_number(value: float, like: float | None = None, sign: str = "") -> str:
    """Rounds to the decimals that suit `like`. A small error gets more, so that it does not read as 0."""
    if is_cut_off(value):
        return bound.format_perplexity(value)
    size = abs(value if like is None else like)
    if size >= 1e6:
        return _with_minus_signs(format(value, f"{sign}.2e"))
    if size < 100:
        decimals = 2
    elif size < 1000:
        decimals = 1
    else:
        decimals = 0
    if value and not sign:
        while decimals < 4 and round(value, decimals) == 0:
            decimals += 1
    return _with_minus_signs(format(value, f"{sign}z.{decimals}f"))


def format_fixed(value: float | None, stderr: float | None = None, decimals: int = 3) -> str:
    """Writes a value, and its standard error if it has one, with a fixed number of decimals."""
    if value is None:
        return MISSING
    text = f"{value:.{decimals}f}"
    return text if stderr is None else f"{text} ± {stderr:.{decimals}f}"


def format_significant(value: float | None, digits: int = 4) -> str:
    """Writes a value that may be of any size, such as a user's metric."""
    return MISSING if value is None else f"{value:.{digits}g}"


def format_count(count: float | None) -> str:
    """Writes a whole number with commas between its thousands."""
    return MISSING if count is None else f"{round(count):,}"


def format_steps(steps: int) -> str:
    """Writes a number of sampling steps, which is 0 for an autoregressive model."""
    return "1 step" if steps == 1 else f"{steps or 'no'} steps"


def format_progress(step: int, last_step: int, is_finished: bool) -> str:
    """Writes a run's step, and the step that it is to reach if it has not finished."""
    return format_count(step) if is_finished else f"{format_count(step)} of {format_count(last_step)}"


def format_perplexity(nll: float) -> str:
    """Writes the perplexity of a loss in nats."""
    return format_number(perplexity(nll))


def format_short_perplexity(nll: float | None) -> str:
    """Writes the perplexity of a loss in nats with one decimal, for a place that also shows the loss."""
    return MISSING if nll is None else bound.format_perplexity(perplexity(nll))


def format_interval(centre: float, margin: float, format_end: Callable[[float], str]) -> str:
    """Writes the two ends of a confidence interval in brackets."""
    return f"({format_end(centre - margin)} to {format_end(centre + margin)})"


def format_share(log_ratio: float, margin: float | None = None) -> str:
    """Writes a ratio as a percentage, with its interval if the logarithm has a margin."""

    def percentage(logarithm: float) -> str:
        return f"{math.exp(logarithm):.1%}"

    if margin is None:
        return percentage(log_ratio)
    return f"{percentage(log_ratio)} {format_interval(log_ratio, min(margin, _MAX_LOG_RATIO), percentage)}"


def measured_span(
    value: float | None, stderr: float | None, notes: Sequence[str] = (), is_any_size: bool = False
) -> Span:
    """Sets a measured value in bold, with its standard error and its notes in small print."""
    if is_any_size or value is None:
        text = format_significant(value)
        error = format_significant(stderr, digits=2)
    else:
        text = format_number(value)
        error = format_number(stderr or 0, like=value)
    details = [] if stderr is None else [f"± {error}"]
    details += [f"({note})" for note in notes if note]
    return Span(text, "strong", details)


def difference_span(contrast: Contrast | None) -> Span:
    """Writes a difference with its interval, in bold if the interval leaves out 0."""
    return _contrast_span(contrast, lambda gap: f"{gap:+.3f}")


def change_span(contrast: Contrast | None) -> Span:
    """Writes a difference of logarithms as a change in per cent, in bold if its interval leaves out 0."""
    return _contrast_span(contrast, lambda gap: f"{100 * math.expm1(min(gap, _MAX_LOG_RATIO)):+,.1f}", "%")


def runs_spans(refs: Iterable[str]) -> list[Span]:
    """Makes the line that names the runs behind a row, each once, if there are any."""
    names = dict.fromkeys(ref.partition("@")[0] for ref in refs)
    return [Span(", ".join(names), "runs")] if names else []


def model_cell(label: str, refs: Iterable[str]) -> Cell:
    """Makes a cell with a model's label, and its runs below."""
    return Cell([Span(label), *runs_spans(refs)], "model")


def tag_span(text: str) -> Span:
    """Makes a small label, such as "not comparable". The page picks its colour by its text."""
    return Span(text, f"tag {text.replace(' ', '-')}")


def _contrast_span(contrast: Contrast | None, format_gap: Callable[[float], str], unit: str = "") -> Span:
    if contrast is None:
        return Span(MISSING)
    text = format_gap(contrast.gap) + unit
    if contrast.margin is not None:
        text += " " + format_interval(contrast.gap, contrast.margin, format_gap)
    return Span(_with_minus_signs(text), "strong" if contrast.is_clear else "")


def _with_minus_signs(text: str) -> str:
    return text.replace("-", "−")
