"""The tables on one model and its rounds, and the list of all runs."""

import functools
import itertools

from duo_scale.evaluation.bound import perplexity, spell_perplexity
from duo_scale.registry.records import HELD_OUT, spell_left_out
from duo_scale.report.results import BOUND, JUDGED, SAMPLES, Measurement
from duo_scale.report.runs import ReportedRun
from duo_scale.report.table import Row, Span, Table, fixed

# As many as the page's animation is timed for.
_FRAMES = 24


class ModelResults:
    """The rows of the results that belong to one model and its rounds."""

    def __init__(self, model: ReportedRun, results: list[Measurement]) -> None:
        self.model, family = model, {run.name: run for run in model.family}
        own = [row for row in results if row.run in family]
        self.is_judged = any(row.kind == JUDGED for row in own)
        self.bounds = [row for row in own if row.kind == BOUND]
        held_out = (row for row in self.bounds if row.run == model.name and row.text_name == HELD_OUT)
        self.headline = next(held_out, None)
        # The method's own sampler comes last, so that the headings give its network calls.
        draws = (row for row in own if row.kind == SAMPLES)
        self.draws = sorted(draws, key=lambda row: (-row.steps, row.top_p, row.sampler), reverse=True)
        self.samples = {
            (run, sampler): [row for row in self.draws if (row.run, row.sampler) == (name, sampler)]
            for name, run in family.items()
            for sampler in sorted({row.sampler for row in self.draws if row.run == name})
        }

    def film(self) -> list[tuple[int, list[tuple[str, str]]]]:
        """The frames of the model's own draw that is nearest to 32 steps: each token's HTML tag and text."""
        draws = [each for each in self.samples.get((self.model, ""), []) if each.record.frames]
        if not draws:
            return []
        frames, film = min(draws, key=lambda each: abs(each.steps - 32)).record.frames, []
        for (_, before), (call, now) in itertools.pairwise([frames[0], *frames]):
            states = zip(before, now, frames[-1][1], strict=True)
            film.append((call, [("mark" if a != b else "s" if b != c else "i", b) for a, b, c in states]))
        return [film[number * len(film) // _FRAMES] for number in range(_FRAMES - 1)] + film[-1:]

    @functools.cached_property
    def likelihood_table(self) -> Table:
        def order(row: Measurement) -> tuple:
            place = [run.name for run in self.model.family].index(row.run)
            return place, row.text_name != HELD_OUT, row.text_name, row.step, not row.is_paper_protocol

        rows = [_likelihood_row(row) for row in sorted(self.bounds, key=order)]
        value = "Perplexity" if self.model.method.is_causal else "Perplexity bound"
        header = ["Model", "Text", "Protocol", "Precision", "Nats a token", value]
        return Table([*header, "Unigram perplexity", "Tokens × draws"], rows, "Likelihood")

    @functools.cached_property
    def entropy_table(self) -> Table:
        calls = {manner(draw): draw.record.network_calls for draw in self.draws}
        rows = []
        for (run, sampler), draws in self.samples.items():
            cells = dict.fromkeys(calls, "not run")
            for draw in draws:
                result, column = draw.record, manner(draw)
                cells[column] = fixed(result.entropy, result.entropy_stderr, 2) + precision_note(draw)
                if result.network_calls != calls[column]:
                    cells[column] += f" ({result.network_calls} calls)"
            rows.append(Row(with_sampler(run.name, sampler), *cells.values()))
        return Table(
            ["Entropy (nats)", *(f"{column} ({n} calls)" for column, n in calls.items())],
            rows,
            "Entropy of samples",
        )

    @functools.cached_property
    def lineage_table(self) -> Table:
        rows = []
        for run in self.model.family:
            finished, launches = run.finished, run.launches[-1:]
            step = f"{run.step:,}" + ("" if finished else f" of {run.record.last_step:,}")
            weights = Span(finished.weights_sha256[:12] if finished else "–", "code")
            launch = "".join(f"{each.workers} × {each.device}, {each.precision}" for each in launches)
            rows.append(Row(run.name, step, *_parent_and_bound(run), weights, launch))
        validation = "Validation loss" if self.model.method.is_causal else "Validation bound"
        return Table(["Run", "Step", "Parent", validation, "Weights", "Last launch"], rows, "Lineage")


def run_list(runs: list[ReportedRun]) -> Table:
    rows = []
    for run in runs:
        progress = ("imported", "–") if run.record.imported else (run.state, f"{run.step:,}")
        method = "; ".join([run.method.title, *run.plugins])
        rows.append(Row(run.name, method, *progress, *_parent_and_bound(run)))
    return Table(["Run", "Method", "State", "Step", "Parent", "Validation (nats a token)"], rows, "Runs")


def manner(draw: Measurement) -> str:
    return f"{draw.steps} steps" if draw.steps else f"top-p {draw.top_p:g}" if draw.top_p < 1 else "plain"


def precision_note(row: Measurement) -> str:
    return f" ({row.precision_note})" if row.precision_note else ""


def with_sampler(name: str, sampler: str) -> str:
    return f"{name}, sampler {sampler}" if sampler else name


def _parent_and_bound(run: ReportedRun) -> tuple[str, str]:
    return str(run.record.parent or "–"), fixed(run.validation_nll)


def _likelihood_row(row: Measurement) -> Row:
    bound = row.record
    text = row.text_name + (", no EOS between documents" if bound.eos_between_documents is False else "")
    tokens = f"{bound.tokens:,} × {bound.settings.draws}"
    if bound.tokens_left_out is None:
        tokens += " (with any masks, which were not scored)"
    elif bound.tokens_left_out:
        tokens += f" ({bound.tokens_left_out:,} masks left out)"
    if bound.data.examples_left_out:
        tokens += f" (without {spell_left_out(bound.data.examples_left_out)})"
    perplexities = [
        "–" if nll is None else spell_perplexity(perplexity(nll)) for nll in (bound.nll, bound.unigram_nll)
    ]
    if bound.bits_per_character:
        perplexities[0] += f" ({bound.bits_per_character:.3f} bits per character)"
    scoring = bound.settings.protocol, bound.precision or "not recorded"
    return Row(row.ref, text, *scoring, fixed(bound.nll, bound.stderr), *perplexities, tokens)
