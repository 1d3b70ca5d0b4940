"""The report's tables as LaTeX, in a document that compiles as it is."""

import functools
import re
import unicodedata
from collections.abc import Iterator

from pylatexenc.latexencode import unicode_to_latex

from duo_scale.report.sections import Report
from duo_scale.report.table import Cell, Span, Table

TITLE = "% duo-scale report. A table needs the packages booktabs, graphicx, amssymb and fontenc with T1."
_PREAMBLE = r"""\documentclass{article}
\usepackage[T1]{fontenc}
\usepackage[margin=2cm]{geometry}
\usepackage{amssymb,booktabs,graphicx}
\begin{document}"""
# These are Latin and Greek letters and common signs. For many others, pylatexenc needs rarer packages.
_TYPESETTABLE = re.compile("[ -ňŊ-žα-ωΓΔΘΛΞΠΣΦΨΩ–—‘’“”†‡•…‰€←→∞≈≠≤≥‖′∈√∝]")


def write_latex(report: Report) -> str:
    tables = ("\n".join(_table(about, table)) for about, table in report.tables() if table.rows)
    return "\n\n".join([TITLE, _PREAMBLE, "\n\\clearpage\n\n".join(tables), r"\end{document}"]) + "\n"


def _escape(text: str) -> str:
    line = "".join(map(_escape_character, unicodedata.normalize("NFC", text).replace("−", "–")))
    # Without braces, a row that began with [ or * would be read as an option of the line break before it.
    return f"{{{line}}}" if line.startswith(("[", "*")) else line


@functools.cache
def _escape_character(character: str) -> str:
    """Returns a character as LaTeX, or its code point if pdflatex has no font for it."""
    if not character.isprintable():
        return " "
    if character == "|":
        return "$|$"
    code_point = f"{{[U+{ord(character):04X}]}}"
    if not _TYPESETTABLE.fullmatch(character):
        return code_point
    return unicode_to_latex(character, unknown_char_policy=lambda _: code_point, unknown_char_warning=False)


def _caption(about: str, table: Table) -> str:
    title = f"{about}: {table.title}" if about else table.title
    if not title.endswith("?"):
        title += "."
    caveats = [f"Not comparable with the paper: {caveat}." for caveat in table.caveat_texts]
    return " ".join([title, table.introduction, table.note, *caveats])


def _table(about: str, table: Table) -> Iterator[str]:
    """Yields the lines of a table. It is shrunk to the width of the page if it is wider."""
    width = len(table.header)
    yield r"\begin{table}[htp]\centering\footnotesize"
    yield rf"\caption[]{{{_escape(_caption(about, table))}}}"
    yield r"\resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}{%"
    yield rf"\begin{{tabular}}{{{'l' * width}}}"
    yield rf"\toprule {' & '.join(map(_escape, table.header))} \\ \midrule"
    group = ""
    for row in table.rows:
        if row.group != group:
            group = row.group
            yield rf"\multicolumn{{{width}}}{{l}}{{\emph{{{_escape(group)}}}}} \\"
        yield rf"{' & '.join(map(_cell, row.cells))} \\"
    yield r"\bottomrule\end{tabular}}\end{table}"


def _cell(cell: Cell) -> str:
    is_covered = cell.height == 0
    text = "" if is_covered else " ".join(map(_span, cell.spans))
    return rf"\multicolumn{{{cell.width}}}{{l}}{{{text}}}" if cell.width > 1 else text


def _span(span: Span) -> str:
    text = _escape(span.text)
    if span.style == "strong":
        text = rf"\textbf{{{text}}}"
    elif span.style.startswith("tag"):
        text = rf"\emph{{({text})}}"
    return " ".join([text, *map(_escape, span.details)])
