"""Writes the report: one page that needs no network, with its tables and its data beside it."""

import functools
from collections.abc import Sequence

from duo_scale.errors import UserError
from duo_scale.registry.catalog import Registry
from duo_scale.runtime.memory import collector_paused
from duo_scale.storage.outputs import require_replaceable
from duo_scale.storage.records import digest
from duo_scale.storage.store import Store
from duo_scale.version import code_version

PAGE = "report.html"
MARKDOWN = "report.md"
CSV = "report.csv"
_PAGE_TITLE = b"<title>duo-scale report</title>"
# The page's stamp lies within this many of its first bytes.
_STAMP_WITHIN = 400
# For each file beside the page, this gives the end of its name and the beginning of its content.
_OTHER_FILES = {
    "markdown": (".md", "# duo-scale report"),
    "csv": (".csv", "comparison,table,model"),
    "latex": (".tex", "% duo-scale report"),
    "results": ("-results.csv", "run,step,seed,kind"),
    "trials": ("-trials.csv", "sweep,setting,run"),
    "curves": ("-curves.csv", "run,step"),
}


def files_of(page: str) -> dict[str, str]:
    """Returns the name of each of a report's files by its kind, given the name of the page."""
    stem = page.rpartition(".")[0] or page
    return {"report": page} | {key: stem + ending for key, (ending, _) in _OTHER_FILES.items()}


def require_free(folder: Store, page: str) -> None:
    """Refuses to replace any file that is not a report's: --out README.html must not cost a README.md."""
    names = files_of(page)
    require_replaceable(folder, page, "a report", lambda start: _PAGE_TITLE in start[:1000])
    # Anyone's curves may begin as ours do, so they count as ours only beside the rest of a report.
    has_report = folder.exists(page) or folder.exists(names["markdown"])

    def is_own(key: str, start: bytes) -> bool:
        _, beginning = _OTHER_FILES[key]
        return start.startswith(beginning.encode()) and (has_report or key != "curves")

    for key in _OTHER_FILES:
        require_replaceable(folder, names[key], "a report", functools.partial(is_own, key))


def write_report(
    registry: Registry, patterns: Sequence[str] = (), folder: Store | None = None, page: str = PAGE
) -> str:
    """Writes the report's files and returns the page's URL. A report that is up to date is left alone."""
    folder = folder or registry.root
    names = files_of(page)
    with collector_paused():
        # These load pandas and scipy, which other commands should not wait for.
        from duo_scale.report import spreadsheet
        from duo_scale.report.latex import write_latex
        from duo_scale.report.markdown import write_markdown
        from duo_scale.report.sections import Report

        report = Report(registry, patterns)
        if not report.runs and not report.sweeps:
            raise UserError(f"there are no runs in {registry.root.url} to report on; check --root")
        files = {
            "csv": spreadsheet.write_csv(report),
            "markdown": write_markdown(report),
            "latex": write_latex(report),
            "results": spreadsheet.write_results(report),
            "trials": spreadsheet.write_trials(report),
        }
        stamp = digest([files, [(run.record.created, run.updated) for run in report.runs], code_version()])
        is_complete = all(map(folder.exists, names.values()))
        if is_complete and stamp.encode() in folder.read(page, (0, _STAMP_WITHIN)):
            return folder.url_of(page)
        curves = spreadsheet.write_curves(report)
        # This loads matplotlib, which a report that is up to date does not need.
        from duo_scale.report.html import write_html

    # Nothing is written until all of it is made. The page holds the stamp, so it is written last.
    html = write_html(report, stamp)
    for key, content in files.items():
        folder.write(names[key], content.encode(errors="replace"))
    folder.write(names["curves"], curves)
    folder.write(page, html.encode(errors="replace"))
    return folder.url_of(page)
