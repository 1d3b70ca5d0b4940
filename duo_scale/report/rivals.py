"""Each model of a comparison against its main one: what `duo-scale compare` gives, from the stored bounds."""

from collections.abc import Iterator

from duo_scale.evaluation.contrast import Contrast, contrast
from duo_scale.registry.catalog import Entry, Registry
from duo_scale.report.comparisons import Comparison
from duo_scale.report.formatting import MISSING, change_span, difference_span, format_count, model_cell
from duo_scale.report.head_to_head import Budget
from duo_scale.report.results import BOUND
from duo_scale.report.table import Span, Table, TableRow

_HEADER = ("Model", "Nats a token", "Perplexity", "Verdict", "Seeds", "Tokens trained", "Parameters")
_NOTE = (
    "Final bounds on all held-out rows, minus the baseline's. Brackets hold the 95% interval of "
    "duo-scale compare. With one seed it covers only rows and noise, not training. Where the last two "
    "columns differ, so do the budgets."
)


def rivals_tables(comparison: Comparison, registry: Registry) -> Iterator[Table]:
    """Yields the table, the lowest bound first, if the main model and a rival have final bounds."""
    bounds = {}
    for variant in comparison.undistilled_main_first:
        own = comparison.final(
            variant, kind=BOUND, text=comparison.text, is_whole=True, is_paper_protocol=True
        )
        if not own.empty:
            bounds[variant] = own
    if len(bounds) < 2:
        return
    baseline = next(iter(bounds))
    changes = {variant: contrast(bounds[variant], bounds[baseline]) for variant in bounds}
    rows = []
    for variant in sorted(bounds, key=lambda variant: bounds[variant].value.mean()):
        run = next(iter(variant.finished.values())).stored
        budget = Budget.of(registry, Entry(run, run.checkpoints[-1]))
        change = changes[variant]
        assert change is not None
        if variant is baseline:
            cells: list[Span | str] = [MISSING, MISSING, "baseline", str(len(bounds[variant]))]
        else:
            cells = [difference_span(change), change_span(change), change.verdict, _seeds(change)]
        name = model_cell(variant.label, bounds[variant].run)
        rows.append(TableRow(name, *cells, format_count(budget.tokens), format_count(budget.parameters)))
    yield Table(_HEADER, rows, f"Which is better than {baseline.label}?", note=_NOTE, style="rivals")


def _seeds(change: Contrast) -> str:
    return f"{change.seeds}, unpaired" if change.training == "unpaired" else str(change.seeds)
