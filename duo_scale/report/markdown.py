"""The report's tables as Markdown."""

from collections.abc import Iterator

from duo_scale.markdown import escape, grid
from duo_scale.report.run_tables import run_list
from duo_scale.report.sections import INTERVALS_NOTE, Report, Section
from duo_scale.report.table import Cell, Table

TITLE = "# duo-scale report"


def write_markdown(report: Report) -> str:
    blocks = [TITLE, "The figures and the samples are in the HTML page."]
    blocks += [f"**Warning:** {escape(warning)}." for warning in report.warnings]
    blocks += _tables([table for table in report.opening_tables if table.rows], "##")
    for section in report.sections:
        if section.tables:
            blocks += _section(section)
    if report.runs:
        blocks += _tables([run_list(report.runs)], "##")
    return "\n\n".join(block for block in blocks if block) + "\n"


def _section(section: Section) -> Iterator[str]:
    name = escape(section.comparison.name)
    yield f"## {name}" if section.is_lone else f"## Comparison: {name}"
    yield escape(section.comparison.description)
    yield section.legend
    yield from _tables([*section.costs, *section.rivals, *section.tables], "###")
    if section.findings:
        yield "### The paper's claims"
        yield INTERVALS_NOTE
        yield from _tables(section.findings, "####")


def _tables(tables: list[Table], level: str) -> Iterator[str]:
    """Yields each table's blocks, under a heading of this level. Some may be empty."""
    for table in tables:
        yield f"{level} {escape(table.title)}"
        yield escape(table.introduction)
        if table.caveats:
            yield "**Not comparable with the paper:**"
            yield "\n".join(f"- {escape(caveat)}" for caveat in table.caveat_texts)
        lines = []
        group = ""
        for row in table.rows:
            if row.group != group:
                group = row.group
                lines.append([f"*{escape(group)}*"])
            lines.append([_cell(cell) for cell in row.cells])
        yield grid([escape(heading) for heading in table.header], lines)
        yield escape(table.note)


def _cell(cell: Cell) -> str:
    texts = []
    tags = ""
    for span in cell.spans:
        text = f"**{escape(span.text)}**" if span.style == "strong" else escape(span.text)
        if span.style.startswith("tag"):
            tags += f" *({text})*"
        else:
            texts.append(" ".join([text, *map(escape, span.details)]))
    return " / ".join(texts) + tags
