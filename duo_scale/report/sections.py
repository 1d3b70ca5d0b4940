"""Which of the paper's tables each comparison fills, and which are left over."""

from dataclasses import dataclass
from typing import Any

from duo_scale.report.cells import Table
from duo_scale.report.comparisons import Comparison, compare
from duo_scale.report.content import Family
from duo_scale.report.contrast import Finding
from duo_scale.report.distillation_findings import distillation_findings
from duo_scale.report.likelihood_tables import likelihood_table
from duo_scale.report.quality_table import Curve, curves_by_judge, quality_table
from duo_scale.report.training_findings import training_findings

LEGEND = (
    "Lower perplexity is better. It is exact for autoregressive models and an upper bound for diffusion. "
    "± is one standard error: of the estimate for one run, with the spread added for several seeds. "
    "The gap is ours minus the paper's, and says nothing about the paper where a figure is not comparable."
)


@dataclass(frozen=True)
class Section:
    comparison: Comparison
    tables: list[Table]
    curves: dict[str, list[Curve]]
    findings: list[Finding]


def build_sections(families: list[Family], outside: list[dict[str, Any]]) -> list[Section]:
    sections = []
    for comparison in compare(families):
        is_owt, curves = comparison.paper == "owt", curves_by_judge(comparison)
        tables = [
            likelihood_table(number, comparison, outside) for number in ((1, 2) if is_owt else (3, None))
        ]
        tables += [quality_table(each, judge, is_owt) for judge, each in curves.items()]
        findings = [*training_findings(comparison), *distillation_findings(comparison)]
        sections.append(Section(comparison, [table for table in tables if table.is_filled], curves, findings))
    return sections


def tables_not_run(sections: list[Section]) -> list[Table]:
    filled = {table.number for section in sections for table in section.tables}
    every = [*map(likelihood_table, (1, 2, 3)), quality_table([])]
    return [table for table in every if table.number not in filled]
