"""What a report holds: a section for each comparison, the sweeps, the runs and the paper's own tables."""

from collections.abc import Iterator, Sequence
from fnmatch import fnmatchcase

from duo_scale.errors import UserError
from duo_scale.registry.catalog import Registry
from duo_scale.registry.sweeps import SweepFolder
from duo_scale.report.comparisons import Comparison, group_models
from duo_scale.report.compute import compute_curves, compute_tables
from duo_scale.report.distillation_findings import distillation_findings
from duo_scale.report.few_steps import FewSteps, few_steps_of
from duo_scale.report.frontiers import frontier_table, frontiers_of
from duo_scale.report.harness import harness_results, harness_tables
from duo_scale.report.likelihood_tables import likelihood_table
from duo_scale.report.published import PAPER
from duo_scale.report.quality_tables import judged_curves, metric_curves, metric_table, quality_table
from duo_scale.report.results import read_results, shown_results
from duo_scale.report.rivals import rivals_tables
from duo_scale.report.run_tables import ModelResults, run_list
from duo_scale.report.runs import read_models
from duo_scale.report.summary import sample_texts, summary_table
from duo_scale.report.sweeps import ReportedSweep
from duo_scale.report.table import Table
from duo_scale.report.training_findings import training_findings

_LEGEND = (
    "Lower perplexity is better. It is exact for autoregressive models and an upper bound for diffusion. "
    "± is one standard error: of the estimate for one run, with the spread added for several seeds."
)
_GAP = "The gap is ours minus the paper's, and says nothing about the paper where a figure is not comparable."
INTERVALS_NOTE = (
    "Brackets hold a 95% interval, and bold marks one that leaves out 0. It is Student's, on runs paired "
    "by seed, which gives them the same batches. With one seed each it covers only the error of scoring, "
    "and not what another seed would change. Nothing corrects for the number of intervals."
)


class Section:
    """The tables of one comparison that have a figure of ours, and the curves that its figures draw."""

    def __init__(self, comparison: Comparison, registry: Registry) -> None:
        self.comparison = comparison
        self.is_papers_task = comparison.comparability.is_papers_task
        self.legend = f"{_LEGEND} {_GAP}" if self.is_papers_task else _LEGEND

        # The paper has no table of zero-shot results for LM1B.
        numbers = (3, None) if comparison.is_lm1b else (1, 2)
        likelihood = [likelihood_table(number, comparison) for number in numbers]
        self.likelihood = [table for table in likelihood if _has_our_figures(table)]
        self.rivals = list(rivals_tables(comparison, registry))
        # A model with nothing to compare it with gets no section on the page: its tables go with its run.
        has_rival = len(comparison.undistilled) > 1 or any(len(table.rows) > 1 for table in self.likelihood)
        self.is_lone = not (has_rival or self.is_papers_task)

        self.judged = judged_curves(comparison)
        self.quality = {
            judge: quality_table(curves, judge, not comparison.is_lm1b, self.is_papers_task)
            for judge, curves in self.judged.items()
            if curves
        }
        self.metric_curves = metric_curves(comparison)
        self.metrics = [metric_table(self.metric_curves)] if self.metric_curves else []
        self.frontiers = list(frontiers_of(comparison))
        self.at_equal_entropy = [frontier_table(judged) for judged in self.frontiers]
        self.tables = [*self.likelihood, *self.at_equal_entropy, *self.quality.values(), *self.metrics]

        self.compute = compute_curves(comparison)
        self.costs = list(compute_tables(self.compute))
        findings = [*training_findings(comparison), *distillation_findings(comparison)]
        self.findings = [table for table in findings if table.rows]


def _has_our_figures(table: Table) -> bool:
    return any(cell.data and "ours" in cell.data for row in table.rows for cell in row.cells)


class Report:
    """All that a report shows. Given `patterns`, it holds only the runs and sweeps whose names match one."""

    def __init__(self, registry: Registry, patterns: Sequence[str] = ()) -> None:
        # The caller's registry would keep every journal that is read here in memory.
        registry = Registry(registry.root)
        folders = SweepFolder.all(registry.root)
        stored = registry.readable_runs()
        names = [folder.name for folder in folders] + [run.name for run in stored]
        chosen = _matching(names, patterns) if patterns else None

        self.models = read_models(registry, stored, chosen)
        self.runs = [run for model in self.models for run in model.family]
        self.warnings = [warning for run in self.runs for warning in run.warnings]
        self.every_result = read_results(registry, self.runs)
        self.results = shown_results(self.every_result)
        rows = list(self.results.itertuples())
        self.own_results = [ModelResults(model, rows) for model in self.models]

        comparisons = group_models(self.models, self.results, registry.root)
        self.sections = [Section(comparison, registry) for comparison in comparisons]
        self.sweeps = [
            ReportedSweep(folder, registry) for folder in folders if chosen is None or folder.name in chosen
        ]
        self.harness = harness_tables(self.runs)
        self.harness_results = harness_results(self.runs)
        self.summary = summary_table(comparisons)
        self.few_steps = _few_steps(self.sections)
        # The samples of a teacher and its students take the place of one model's.
        has_samples = any(shown.samples for shown in self.few_steps)
        self.samples = None if has_samples else sample_texts(comparisons, self.own_results)

        # The paper's tables that have no figure of ours stand at the end of the page.
        filled = {table.number for section in self.sections for table in section.tables}
        printed = [*map(likelihood_table, PAPER.likelihood), quality_table([])]
        self.not_run = [table for table in printed if table.number not in filled]
        for run in stored:
            run.forget_journal()

    @property
    def opening_tables(self) -> list[Table]:
        """Returns the tables that stand before the comparisons."""
        few_steps = [shown.table for shown in self.few_steps]
        return [self.summary, *few_steps, *(sweep.table for sweep in self.sweeps), *self.harness]

    def tables(self) -> Iterator[tuple[str, Table]]:
        """Yields every table of our figures, with the name of the comparison or model that it is about."""
        for table in self.opening_tables:
            yield "", table
        for section in self.sections:
            for table in (*section.costs, *section.rivals, *section.tables, *section.findings):
                yield section.comparison.name, table
        for results in self.own_results:
            for table in (results.likelihood_table, results.entropy_table, results.lineage_table):
                yield results.model.name, table
        yield "", run_list(self.runs)


def _few_steps(sections: list[Section]) -> list[FewSteps]:
    """Returns each teacher with its judged students. A teacher that is in several comparisons comes once."""
    by_name: dict[str, FewSteps] = {}
    for section in sections:
        for shown in few_steps_of(section.comparison, section.frontiers, section.metric_curves):
            by_name.setdefault(shown.teacher.name, shown)
    return list(by_name.values())


def _matching(names: list[str], patterns: Sequence[str]) -> set[str]:
    """Returns the names that match any of the patterns, and refuses a pattern that matches none."""
    chosen = set()
    for pattern in patterns:
        matches = {name for name in names if fnmatchcase(name, pattern)}
        if not matches:
            raise UserError(f"no run or sweep matches {pattern!r}; `duo-scale status` lists the runs")
        chosen |= matches
    return chosen
