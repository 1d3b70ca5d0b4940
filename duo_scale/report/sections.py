"""What a report holds: the tables that each comparison fills, those left over, the sweeps and the runs."""

from collections.abc import Iterator, Sequence
from fnmatch import fnmatchcase

from duo_scale.errors import UserError
from duo_scale.registry.catalog import Registry
from duo_scale.registry.sweeps import SweepFolder
from duo_scale.report.comparisons import Comparison, compare
from duo_scale.report.compute import compute_findings, compute_lines
from duo_scale.report.distillation_findings import distillation_findings
from duo_scale.report.frontiers import frontier_table, frontiers_of
from duo_scale.report.harness import harness_results, harness_tables
from duo_scale.report.likelihood_tables import likelihood_table
from duo_scale.report.published import PAPER
from duo_scale.report.quality_tables import judged_curves, metric_curves, metric_table, quality_table
from duo_scale.report.results import read_results, shown
from duo_scale.report.run_tables import ModelResults, run_list
from duo_scale.report.runs import read_models
from duo_scale.report.summary import sample_texts, summary_table
from duo_scale.report.sweeps import ReportedSweep
from duo_scale.report.table import Table
from duo_scale.report.training_findings import training_findings

LEGEND = (
    "Lower perplexity is better. It is exact for autoregressive models and an upper bound for diffusion. "
    "± is one standard error: of the estimate for one run, with the spread added for several seeds."
)
GAP = "The gap is ours minus the paper's, and says nothing about the paper where a figure is not comparable."
INTERVALS = (
    "Brackets hold a 95% interval, and bold marks one that leaves out 0. It is Student's, on runs paired "
    "by seed, which gives them the same batches. With fewer than two seeds in common it covers the scoring "
    "error, and not what another seed would change. Nothing corrects for the number of intervals."
)


class Section:
    """The tables of one comparison that have a figure of ours, and the curves behind those on samples."""

    def __init__(self, comparison: Comparison) -> None:
        self.comparison, is_lm1b = comparison, comparison.is_lm1b
        self.is_papers_task = comparison.comparability.is_papers_task
        self.legend = f"{LEGEND} {GAP}" if self.is_papers_task else LEGEND
        self.judged, self.metric_curves = judged_curves(comparison), metric_curves(comparison)
        likelihood = (likelihood_table(number, comparison) for number in ((3, None) if is_lm1b else (1, 2)))
        self.likelihood = [table for table in likelihood if _is_filled(table)]
        # With nothing to compare it with, what there is to show goes with the model itself.
        rivals = max([len(comparison.undistilled), *(len(table.rows) for table in self.likelihood)]) - 1
        self.is_lone = not (rivals or self.is_papers_task)
        self.quality = {
            judge: quality_table(curves, judge, not is_lm1b, self.is_papers_task)
            for judge, curves in self.judged.items()
            if curves
        }
        self.metrics = [metric_table(self.metric_curves)] if self.metric_curves else []
        self.frontiers = list(frontiers_of(comparison))
        self.at_equal_entropy = [*map(frontier_table, self.frontiers)]
        self.tables = [*self.likelihood, *self.at_equal_entropy, *self.quality.values(), *self.metrics]
        self.compute = compute_lines(comparison)
        findings = [*training_findings(comparison), *distillation_findings(comparison)]
        self.costs = list(compute_findings(self.compute))
        self.findings = [table for table in findings if table.rows]


def _is_filled(table: Table) -> bool:
    return any(cell.data and "ours" in cell.data for row in table.rows for cell in row.cells)


class Report:
    def __init__(self, registry: Registry, patterns: Sequence[str] = ()) -> None:
        """With `patterns`, it holds only the runs and sweeps whose names match one."""
        # The caller's would keep every journal that is read here.
        registry = Registry(registry.root)
        folders, stored = SweepFolder.all(registry.root), registry.readable_runs()
        names = [*(each.name for each in folders), *(each.name for each in stored)]
        if unmatched := [each for each in patterns if not any(fnmatchcase(name, each) for name in names)]:
            raise UserError(f"no run or sweep matches {unmatched[0]!r}; `duo-scale status` lists the runs")
        chosen = (
            {name for name in names if any(fnmatchcase(name, each) for each in patterns)}
            if patterns
            else None
        )
        self.models = read_models(registry, stored, chosen)
        self.runs = [run for model in self.models for run in model.family]
        self.warnings = [warning for run in self.runs for warning in run.warnings]
        self.every_result = read_results(registry, self.runs)
        self.results = shown(self.every_result)
        rows = list(self.results.itertuples())
        self.own_results = [ModelResults(model, rows) for model in self.models]
        self.sections = [Section(each) for each in compare(self.models, self.results, registry.root)]
        self.sweeps = [
            ReportedSweep(each, registry) for each in folders if chosen is None or each.name in chosen
        ]
        self.harness, self.harness_results = harness_tables(self.runs), harness_results(self.runs)
        comparisons = [section.comparison for section in self.sections]
        self.summary, self.samples = summary_table(comparisons), sample_texts(comparisons, self.own_results)
        filled = {table.number for section in self.sections for table in section.tables}
        printed = [*map(likelihood_table, PAPER.likelihood), quality_table([])]
        self.not_run = [table for table in printed if table.number not in filled]
        for run in stored:
            run.forget_journal()

    def tables(self) -> Iterator[tuple[str, Table]]:
        """Every table of our figures, with the name of the comparison or the model that it is about."""
        for table in (self.summary, *(sweep.table for sweep in self.sweeps), *self.harness):
            yield "", table
        for section in self.sections:
            yield from (
                (section.comparison.name, each)
                for each in (*section.costs, *section.tables, *section.findings)
            )
        for own in self.own_results:
            yield from (
                (own.model.name, each)
                for each in (own.likelihood_table, own.entropy_table, own.lineage_table)
            )
        yield "", run_list(self.runs)
