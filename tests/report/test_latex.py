import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from duo_scale.report.latex import _PREAMBLE, _escape
from tests.workbench import sentences


def test_a_letter_that_pdflatex_has_no_font_for_is_written_as_its_code_point():
    assert _escape("książka.txt") == r"ksi\k{a}\.zka.txt" and r"\usepackage[T1]{fontenc}" in _PREAMBLE
    assert _escape("да.txt") == "{[U+0434]}{[U+0430]}.txt"


# TeX is too large a download for CI.
@pytest.mark.exhaustive
@pytest.mark.skipif(not shutil.which("pdflatex"), reason="pdflatex is not installed")
def test_pdflatex_compiles_a_report_and_every_character(bench):
    for number, name in enumerate(("książka.txt", "данные.txt")):
        (data := bench.folder / name).write_text("\n".join(sentences(200, number)), "utf-8")
        bench.train("--data", data, "--name", f"run{number}", "--set", "train.steps=1")
        bench.json("evaluate", f"run{number}")
    report = Path(bench.json("report")["latex"]).read_text()
    assert _escape("książka") in report and _escape("данные") in report
    every = "\n".join(rf"\setbox0\hbox{{{_escape(chr(code))}}}" for code in [*range(0x2C00), sys.maxunicode])
    (bench.folder / "all.tex").write_text(report.replace(r"\end{document}", every + r"\end{document}"))
    command = "pdflatex", "-halt-on-error", "-draftmode", "all.tex"
    done = subprocess.run(command, cwd=bench.folder, stdin=subprocess.DEVNULL, capture_output=True)
    assert done.returncode == 0, done.stdout[-1000:]
