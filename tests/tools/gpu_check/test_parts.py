"""A part of `make gpu-check` that fails, dies or hangs is named, and the others go on."""

import psutil
import pytest

from duo_scale.errors import UserError
from duo_scale.tools.gpu_check import parts as running
from duo_scale.tools.gpu_check.command import gpu_check
from duo_scale.tools.gpu_check.parts import Check, CheckFailedError, run_together
from duo_scale.tools.gpu_check.runs import require_agreement
from tests.forking import Forker
from tests.tools.gpu_check import parts
from tests.workbench import has_ended, wait_until


@pytest.mark.slow
def test_each_way_to_end_is_told_apart_and_leaves_no_process(tmp_path, monkeypatch):
    monkeypatch.setattr(running, "Spawner", Forker)
    names = "passing", "raising", "dying", "without_a_compiler"
    checks = [Check(name, getattr(parts, name), 600) for name in names]
    figures = []
    *ended, hung = run_together([*checks, Check("hanging", parts.hanging, 15)], tmp_path, figures.append)
    passing, raising, dying, uncompiled = ended

    assert (passing.outcome, passing.detail, passing.log) == ("passed", "All is well.", [])
    assert (raising.outcome, raising.detail) == ("failed", "ValueError: a wrong shape")
    assert "the last words" in raising.log and figures == [parts.MACHINE]
    assert dying.outcome == "failed" and "status -9" in dying.detail
    assert (uncompiled.outcome, uncompiled.detail) == ("failed", "It gave 1.")
    (fallback,) = uncompiled.fallbacks
    assert fallback.startswith("Running uncompiled, which is slower: no C++ compiler")
    assert hung.outcome == "timed out"
    child = int((tmp_path / "hanging" / "child").read_text())
    wait_until(lambda: not psutil.pid_exists(child) or has_ended(psutil.Process(child)))


def test_ranks_whose_gradient_is_scaled_wrongly_do_not_agree(reproduced):
    history = reproduced.registry.get("tiny").history
    assert require_agreement(history, history) == 0
    halved = [row | {"grad_norm": row["grad_norm"] / 2} for row in history]
    with pytest.raises(CheckFailedError, match="At step 2, grad_norm"):
        require_agreement(history, halved)


def test_a_file_that_is_not_a_check_is_not_replaced(tmp_path):
    notes = tmp_path / "notes.json"
    notes.write_text("{}")
    with pytest.raises(UserError, match="another --out"):
        gpu_check(out=notes)
    assert notes.read_text() == "{}"
