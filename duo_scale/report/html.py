"""The report as one HTML page."""

import jinja2
import matplotlib
import yaml

from duo_scale.config.source import portable
from duo_scale.evaluation.bound import perplexity, spell_perplexity
from duo_scale.report.drawing import STYLE
from duo_scale.report.quality_figures import quality_figures
from duo_scale.report.run_figures import sampling_figure, training_figure_of_each
from duo_scale.report.run_tables import manner, precision_note, with_sampler
from duo_scale.report.sections import INTERVALS, Report
from duo_scale.report.sweep_figures import sweep_figures
from duo_scale.report.table import fixed, number
from duo_scale.report.training_figures import training_figures
from duo_scale.version import code_version


def write_html(report: Report, stamp: str) -> str:
    loader, strict = jinja2.PackageLoader("duo_scale.report", ""), jinja2.StrictUndefined
    environment = jinja2.Environment(loader=loader, autoescape=True, undefined=strict, trim_blocks=True)
    for function in (
        portable,
        perplexity,
        spell_perplexity,
        fixed,
        number,
        manner,
        precision_note,
        with_sampler,
    ):
        environment.filters[function.__name__] = function
    environment.filters["grouped"] = "{:,}".format
    environment.filters["yaml"] = lambda tree: yaml.safe_dump(tree, sort_keys=False, allow_unicode=True)
    with matplotlib.rc_context(STYLE):
        sections = [
            (each, training_figures(each), quality_figures(each))
            for each in report.sections
            if not each.is_lone
        ]
        lone = {
            each.comparison.main: (each, quality_figures(each)) for each in report.sections if each.is_lone
        }
        curves = training_figure_of_each(report.own_results)
        return environment.get_template("template.html").render(
            report=report,
            sections=[(each, training, rest) for each, training, rest in sections if each.tables or training],
            models=[
                (each, training, sampling_figure(each), lone.get(each.model))
                for each, training in zip(report.own_results, curves, strict=True)
            ],
            sweeps=[(each, sweep_figures(each)) for each in report.sweeps],
            intervals=INTERVALS,
            stamp=stamp,
            code_version=code_version(),
        )
