"""One small sweep that has everything happen to it, and what every backend must make of it."""

from pathlib import Path

import yaml
from tensorboard.backend.event_processing.plugin_event_accumulator import EventAccumulator

from duo_scale.registry.sweeps import SweepFolder
from duo_scale.registry.tensorboard_logs import board_name


def write_sweep(bench, space, **sweep):
    path = bench.folder / "search.yaml"
    tree = {"extends": bench.recipe, "sweep": {"space": space, "seeds": [0], **sweep}}
    path.write_text(yaml.safe_dump(tree, sort_keys=False))
    return path


def eventful_sweep(bench, **sweep):
    """One trial at a time, so that the good setting is the first at the rung."""
    rates = {"good": 0.01, "diverges": 6.0e37, "idle": 1.0e-7}
    return write_sweep(bench, {"train.lr": {"named": rates}}, asha={"rungs": [9]}, concurrency=1, **sweep)


def assert_eventful_outcome(bench, outcome):
    places = [(each["labels"]["lr"], each["state"]) for each in outcome["places"]]
    assert places == [("good", "finished"), ("idle", "stopped early"), ("diverges", "diverged")]
    assert bench.registry.get("search.lr_idle.seed0").step == 9
    assert "is not finite" in outcome["places"][2]["trials"][0]["message"]
    assert yaml.safe_load(Path(outcome["winner_recipe"]).read_text())["train"]["lr"] == 0.01
    assert "Sweep search" in Path(outcome["report"]).read_text()
    assert not SweepFolder(bench.registry.root, "search").verdict("search.lr_idle", 9).goes_on
    assert [step for step, _ in scalars(bench, "search.lr_good.seed0", "bound/validation_nll")] == [8, 9, 12]


def events(bench, run):
    return EventAccumulator(f"{bench.root}/tensorboard/{board_name(run)}", {"tensors": 0}).Reload()


def scalars(bench, run, tag):
    return [(event.step, event.tensor_proto.float_val[0]) for event in events(bench, run).Tensors(tag)]
