"""The report as one HTML page."""

import jinja2
import matplotlib
import yaml

from duo_scale.config.source import portable
from duo_scale.evaluation.bound import perplexity
from duo_scale.report.drawing import STYLE
from duo_scale.report.few_steps_figure import few_steps_figure
from duo_scale.report.formatting import format_count, format_fixed, format_perplexity, format_short_perplexity
from duo_scale.report.quality_figures import quality_figures
from duo_scale.report.run_figures import sampling_figures, training_figures_by_model
from duo_scale.report.run_tables import precision_note, sampling_label, with_sampler
from duo_scale.report.sections import INTERVALS_NOTE, Report
from duo_scale.report.settings import without_nulls
from duo_scale.report.sweep_figures import sweep_figures
from duo_scale.report.training_figures import training_figures
from duo_scale.version import code_version

# A table with this many columns or more is too wide for the page in any window.
_MOST_COLUMNS = 11
# The templates call these by their names.
_FILTERS = (
    format_count,
    format_fixed,
    format_perplexity,
    format_short_perplexity,
    perplexity,
    portable,
    precision_note,
    sampling_label,
    with_sampler,
    without_nulls,
)


def write_html(report: Report, stamp: str) -> str:
    """Draws the figures and returns the page. The stamp later tells whether the page is up to date."""
    sections = []
    # A lone model's tables and figures go with its run.
    lone_sections = {}
    models = []
    with matplotlib.rc_context(STYLE):
        for section in report.sections:
            if section.is_lone:
                lone_sections[section.comparison.main] = (section, quality_figures(section))
                continue
            training = training_figures(section)
            if section.tables or training:
                sections.append((section, training, quality_figures(section)))
        curves = training_figures_by_model(report.own_results)
        for results, training in zip(report.own_results, curves, strict=True):
            models.append((results, training, sampling_figures(results), lone_sections.get(results.model)))
        few_steps = [(shown, few_steps_figure(shown)) for shown in report.few_steps]
        sweeps = [(sweep, sweep_figures(sweep)) for sweep in report.sweeps]
    return _template().render(
        report=report,
        few_steps=few_steps,
        sections=sections,
        models=models,
        sweeps=sweeps,
        intervals=INTERVALS_NOTE,
        stamp=stamp,
        code_version=code_version(),
    )


def _template() -> jinja2.Template:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("duo_scale.report", ""),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
    )
    environment.globals["most_columns"] = _MOST_COLUMNS
    for function in _FILTERS:
        environment.filters[function.__name__] = function
    environment.filters["yaml"] = lambda tree: yaml.safe_dump(tree, sort_keys=False, allow_unicode=True)
    return environment.get_template("template.html")
