"""The report's tables as LaTeX, in a document that compiles as it is."""

import functools
import re
import unicodedata
from collections.abc import Iterator

from pylatexenc.latexencode import unicode_to_latex

from duo_scale.report.sections import Report
from duo_scale.report.table import Cell, Table

TITLE = "% duo-scale report. A table needs the packages booktabs, graphicx, amssymb and fontenc with T1."
_PREAMBLE = r"""\documentclass{article}
\usepackage[T1]{fontenc}
\usepackage[margin=2cm]{geometry}
\usepackage{amssymb,booktabs,graphicx}
\begin{document}"""
# Latin and Greek letters and common signs. pylatexenc spells many others with commands of rarer packages.
_TYPESETTABLE = re.compile("[ -ňŊ-žα-ωΓΔΘΛΞΠΣΦΨΩ–—‘’“”†‡•…‰€←→∞≈≠≤≥‖′∈√∝]")


def write_latex(report: Report) -> str:
    tables = ("\n".join(_table(about, table)) for about, table in report.tables() if table.rows)
    return "\n\n".join([TITLE, _PREAMBLE, "\n\\clearpage\n\n".join(tables), r"\end{document}"]) + "\n"


def _escape(text: str) -> str:
    """In braces, as a row that began with [ or * would be read as an option of the line break before it."""
    line = "".join(map(_character, unicodedata.normalize("NFC", text).replace("−", "–")))
    return f"{{{line}}}" if line.startswith(("[", "*")) else line


@functools.cache
def _character(character: str) -> str:
    """A character that pdflatex has no font for is written as its code point."""
    if not character.isprintable():
        return " "
    if character == "|":
        return "$|$"
    code_point = f"{{[U+{ord(character):04X}]}}"
    if not _TYPESETTABLE.fullmatch(character):
        return code_point
    return unicode_to_latex(character, unknown_char_policy=lambda _: code_point, unknown_char_warning=False)


def _table(about: str, table: Table) -> Iterator[str]:
    width, group = len(table.header), ""
    caveats = [f"Not comparable with the paper: {' — '.join(filter(None, each))}." for each in table.caveats]
    title = (f"{about}: " if about else "") + table.title + "." * (not table.title.endswith("?"))
    yield r"\begin{table}[htp]\centering\footnotesize"
    yield rf"\caption[]{{{_escape(' '.join([title, table.introduction, table.note, *caveats]))}}}"
    yield r"\resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}{%"
    yield rf"\begin{{tabular}}{{{'l' * width}}}"
    yield rf"\toprule {' & '.join(map(_escape, table.header))} \\ \midrule"
    for row in table.rows:
        if row.group != group:
            yield rf"\multicolumn{{{width}}}{{l}}{{\emph{{{_escape(group := row.group)}}}}} \\"
        yield rf"{' & '.join(map(_cell, row.cells))} \\"
    yield r"\bottomrule\end{tabular}}\end{table}"


def _cell(cell: Cell) -> str:
    texts = []
    for span in cell.spans if cell.height else ():
        form = (
            r"\textbf{%s}"
            if span.style == "strong"
            else r"\emph{(%s)}"
            if span.style.startswith("tag")
            else "%s"
        )
        texts += [form % _escape(span.text), *map(_escape, span.details)]
    return rf"\multicolumn{{{cell.width}}}{{l}}{{{' '.join(texts)}}}" if cell.width > 1 else " ".join(texts)
