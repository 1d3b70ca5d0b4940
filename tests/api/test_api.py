"""train, distill, evaluate and history, as a notebook or a script calls them."""

import gc
import logging
import os
import signal
import sys

import pytest
import torch

import duo_scale
from duo_scale.registry.weights import weights_sha256
from tests.workbench import sentences


def process_state():
    logger = logging.getLogger("duo_scale")
    return {
        "signals": [signal.getsignal(each) for each in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)],
        "logging": (logger.level, logger.propagate, list(logger.handlers), list(logging.root.handlers)),
        "generator": torch.get_rng_state().tolist(),
        "torch": (torch.distributed.is_initialized(), torch.get_num_threads(), torch.is_grad_enabled()),
        "compiler": torch._dynamo.config.recompile_limit,
        "python": (sys.excepthook, sys.stdout, sys.modules["__main__"], bool(gc.get_freeze_count())),
        "environment": {name: value for name, value in os.environ.items() if "SOCKET" in name},
    }


def test_it_gives_what_the_commands_give_and_leaves_the_process_as_it_was(reproduced, bench):
    here, before = {"root": bench.folder / "root", "on": "local"}, process_state()
    assert duo_scale.train(bench.recipe, until=5, **here) == "tiny@5"
    assert duo_scale.train(bench.recipe, **here) == "tiny@12"
    student = duo_scale.distill(bench.recipe, "tiny", overrides={"distill.rounds": 1}, **here)
    score = duo_scale.evaluate("tiny", root=bench.root, overrides=["resources.micro_batch=4"])
    assert process_state() == before

    assert student == "tiny-dcd1@4"
    assert weights_sha256(bench.weights(student)) == weights_sha256(reproduced.weights(student))
    assert (score.nll, score.ppl) == (reproduced.outcome["nll"], reproduced.outcome["ppl"])
    assert "train tiny: done" in bench.run("logs", "tiny").out


def test_a_history_has_a_row_for_each_logged_step(reproduced):
    table = duo_scale.history("tiny", root=reproduced.root)
    assert list(table.index) == [2, 4, 6, 8, 10, 12]
    assert list(table["loss"]) == [row["loss"] for row in reproduced.registry.get("tiny").history]
    assert list(table["validation_nll"].dropna().index) == [8, 12]
    assert list(duo_scale.history("tiny@8", reproduced.root).index) == [2, 4, 6, 8]


@pytest.mark.parametrize(
    "options, message",
    [
        ({"on": "cloud"}, "no backend 'cloud'"),
        ({"scale": "huge"}, "no scale 'huge'"),
        ({"workers": 0}, "resources.workers"),
        ({"until": 0}, "until"),
        ({"overrides": {"train.lrr": 1e-3}}, "did you mean lr"),
        ({"overrides": "site.slurm.partiton=gpu"}, "did you mean partition"),
    ],
)
def test_a_mistake_is_named_before_anything_is_written(bench, options, message):
    with pytest.raises(duo_scale.DuoScaleError, match=message):
        duo_scale.train(bench.recipe, root=bench.root, **options)
    assert not os.path.exists(bench.root)


@pytest.mark.slow
def test_the_callers_torch_settings_do_not_reach_the_run(reproduced, bench):
    with torch.no_grad(), torch.autocast("cpu"):
        ref = duo_scale.train(bench.recipe, root=bench.root, on="local")
    assert weights_sha256(bench.weights(ref)) == weights_sha256(reproduced.weights(ref))


@pytest.mark.slow
def test_a_script_without_a_main_guard_runs_once_with_several_workers(bench):
    # Enough text to be tokenized by several processes.
    bench.text.write_text("\n".join(sentences(200) * 150), "utf-8")
    script = bench.folder / "script.py"
    script.write_text(
        'print("started")\nimport duo_scale\n'
        'print(duo_scale.train("tiny.yaml", on="local", workers=2, until=2))\n'
    )
    outcome = bench.finish(bench.start(script, prefix=(sys.executable,)))
    assert (outcome.code, outcome.out.split()) == (0, ["started", "tiny@2"]), outcome.err
    assert "started" not in outcome.err and bench.registry.get("tiny").launches[0].workers == 2
