"""The tables on one model and its rounds, and the list of all runs."""

import functools
import itertools

from duo_scale.registry.records import format_left_out
from duo_scale.registry.results import HELD_OUT, BoundResult
from duo_scale.report.formatting import (
    MISSING,
    format_count,
    format_fixed,
    format_progress,
    format_short_perplexity,
    format_steps,
)
from duo_scale.report.results import BOUND, JUDGED, SAMPLES, Measurement
from duo_scale.report.runs import ReportedRun
from duo_scale.report.table import Span, Table, TableRow

# The page's animation is timed for this many frames.
_FRAMES = 24
# Of a model's draws, the one that is nearest to this many steps is animated.
_ANIMATED_STEPS = 32


class ModelResults:
    """The rows of the results that belong to one model and its rounds."""

    def __init__(self, model: ReportedRun, results: list[Measurement]) -> None:
        self.model = model
        family = {run.name: run for run in model.family}
        own = [row for row in results if row.run in family]
        self.is_judged = any(row.kind == JUDGED for row in own)
        self.bounds = [row for row in own if row.kind == BOUND]
        held_out = (row for row in self.bounds if row.run == model.name and row.text_name == HELD_OUT)
        # The undistilled model's most thorough bound on its held-out text.
        self.headline = next(held_out, None)
        # The method's own sampler comes last, so that the headings give its network calls.
        draws = (row for row in own if row.kind == SAMPLES)
        self.draws = sorted(draws, key=lambda row: (-row.steps, row.top_p, row.sampler), reverse=True)
        # The same draws, by their run and their sampler.
        self.samples: dict[tuple[ReportedRun, str], list[Measurement]] = {}
        for run in model.family:
            own_draws = [draw for draw in self.draws if draw.run == run.name]
            for draw in sorted(own_draws, key=lambda draw: draw.sampler):
                self.samples.setdefault((run, draw.sampler), []).append(draw)

    @property
    def distilled_with(self) -> list[str]:
        """Names each of the model's distillers, such as `5 rounds of DCD` and `moment matching`."""
        students = [run for run in self.model.family if run.round]
        students.sort(key=lambda run: (not run.is_denoiser, run.round))
        last_rounds = {run.distiller: run for run in students}
        names = []
        for distiller, run in last_rounds.items():
            rounds = "1 round" if run.round == 1 else f"{run.round} rounds"
            names.append(f"{rounds} of {distiller}" if run.is_numbered else distiller)
        return names

    def animation(self) -> list[tuple[int, list[tuple[str, str]]]]:
        """Returns the frames of a sample being denoised: a network call, and each token's tag and text."""
        draws = [draw for draw in self.samples.get((self.model, ""), []) if draw.record.frames]
        if not draws:
            return []
        recorded = min(draws, key=lambda draw: abs(draw.steps - _ANIMATED_STEPS)).record.frames
        _, final_tokens = recorded[-1]
        frames = []
        for (_, earlier_tokens), (call, tokens) in itertools.pairwise([recorded[0], *recorded]):
            states = zip(earlier_tokens, tokens, final_tokens, strict=True)
            frames.append((call, [(_html_tag(before, now, final), now) for before, now, final in states]))
        evenly_spread = [frames[number * len(frames) // _FRAMES] for number in range(_FRAMES - 1)]
        return [*evenly_spread, frames[-1]]

    @functools.cached_property
    def likelihood_table(self) -> Table:
        names = [run.name for run in self.model.family]

        def sort_key(row: Measurement) -> tuple:
            is_other_text = row.text_name != HELD_OUT
            return names.index(row.run), is_other_text, row.text_name, row.step, not row.is_paper_protocol

        rows = [_likelihood_row(row) for row in sorted(self.bounds, key=sort_key)]
        value = "Perplexity" if self.model.method.is_causal else "Perplexity bound"
        header = ["Model", "Text", "Protocol", "Precision", "Nats a token", value]
        return Table([*header, "Unigram perplexity", "Tokens × draws"], rows, "Likelihood")

    @functools.cached_property
    def entropy_table(self) -> Table:
        calls = {sampling_label(draw): draw.record.network_calls for draw in self.draws}
        rows = []
        for (run, sampler), draws in self.samples.items():
            cells = dict.fromkeys(calls, "not run")
            for draw in draws:
                result = draw.record
                column = sampling_label(draw)
                cells[column] = format_fixed(result.entropy, result.entropy_stderr, 2) + precision_note(draw)
                if result.network_calls != calls[column]:
                    cells[column] += f" ({result.network_calls} calls)"
            rows.append(TableRow(with_sampler(run.name, sampler), *cells.values()))
        header = ["Entropy (nats)", *(f"{column} ({count} calls)" for column, count in calls.items())]
        return Table(header, rows, "Entropy of samples")

    @functools.cached_property
    def lineage_table(self) -> Table:
        rows = [_lineage_row(run) for run in self.model.family]
        validation = "Validation loss" if self.model.method.is_causal else "Validation bound"
        return Table(["Run", "Step", "Parent", validation, "Weights", "Last launch"], rows, "Lineage")


def run_list(runs: list[ReportedRun]) -> Table:
    """Builds the table with a row for each run."""
    rows = []
    for run in runs:
        title = f"{run.method.title} with {run.distiller}" if run.round else run.method.title
        method = "; ".join([title, *run.plugins])
        state = "imported" if run.record.imported else run.state
        step = MISSING if run.record.imported else format_count(run.step)
        rows.append(TableRow(run.name, method, state, step, _parent(run), format_fixed(run.validation_nll)))
    return Table(["Run", "Method", "State", "Step", "Parent", "Validation (nats a token)"], rows, "Runs")


def sampling_label(draw: Measurement) -> str:
    """Names a draw by its steps or, for an autoregressive model, by its nucleus."""
    if draw.steps:
        return format_steps(draw.steps)
    return f"top-p {draw.top_p:g}" if draw.top_p < 1 else "plain"


def precision_note(row: Measurement) -> str:
    """Returns a result's precision in brackets, if the report has results in several."""
    return f" ({row.precision_note})" if row.precision_note else ""


def with_sampler(name: str, sampler: str) -> str:
    return f"{name}, sampler {sampler}" if sampler else name


def _html_tag(before: str, now: str, final: str) -> str:
    """Returns the tag by which the page shows that a token has just changed, will change, or is final."""
    if now != before:
        return "mark"
    return "s" if now != final else "i"


def _parent(run: ReportedRun) -> str:
    return str(run.record.parent or MISSING)


def _lineage_row(run: ReportedRun) -> TableRow:
    launch = ""
    if run.launches:
        last = run.launches[-1]
        launch = f"{last.workers} × {last.device}, {last.precision}"
    return TableRow(
        run.name,
        format_progress(run.step, run.record.last_step, run.finished is not None),
        _parent(run),
        format_fixed(run.validation_nll),
        Span(run.finished.weights_sha256[:12] if run.finished else MISSING, "code"),
        launch,
    )


def _likelihood_row(row: Measurement) -> TableRow:
    bound = row.record
    text = row.text_name
    if bound.eos_between_documents is False:
        text += ", no EOS between documents"
    perplexity = format_short_perplexity(bound.nll)
    if bound.bits_per_character:
        perplexity += f" ({format_fixed(bound.bits_per_character)} bits per character)"
    return TableRow(
        row.ref,
        text,
        bound.settings.protocol,
        bound.precision or "not recorded",
        format_fixed(bound.nll, bound.stderr),
        perplexity,
        format_short_perplexity(bound.unigram_nll),
        _describe_tokens(bound),
    )


def _describe_tokens(bound: BoundResult) -> str:
    text = f"{format_count(bound.tokens)} × {bound.settings.draws}"
    if bound.tokens_left_out is None:
        text += " (with any masks, which were not scored)"
    elif bound.tokens_left_out:
        text += f" ({format_count(bound.tokens_left_out)} masks left out)"
    if bound.data.examples_left_out:
        text += f" (without {format_left_out(bound.data.examples_left_out)})"
    return text
