"""Made interface.json, answers.json, packaged.json, packaged.tar.xz and study.tar.xz.

It runs only against commit 3258d66, which wrote format version 1, and is kept to show where they came from.
Copy this folder, without those files, into `git archive 3258d66`, and run `python -m tests.release.record`
there.
"""

import contextlib
import json
import shutil
import tempfile
from pathlib import Path

import torch

import duo_scale
from duo_scale.config.recipe import Recipe
from duo_scale.pipeline.requests import Reproduce, Sweep
from duo_scale.registry.records import RunRecord
from duo_scale.storage.store import open_store
from duo_scale.version import source_version
from tests.release import probes
from tests.release.probes import HERE, ROOT, answer

SOURCE = "0.1.0+source.9b8c58f3ab"
PACKAGED = [
    *(f"reproduce {name}" for name in ("demo", "small --data text.txt", "lm1b", "owt", "owt-mdlm")),
    *(f"reproduce owt {more}" for more in ("--baselines all", "--scale tiny", "--scale small")),
    *(f"sweep sweep-{name}" for name in ("demo", "tau", "schedule", "window", "tau-window")),
    "sweep sweep-schedule --scale tiny",
]
REPRODUCE = "reproduce base.yaml --on local --baselines mdlm"
READINGS = [
    "evaluate base",
    "evaluate base-mdlm --protocol strict",
    "evaluate imported --data text.txt --no-eos --draws 2",
    "sample base-dcd2@6 --steps 3 --count 2 --top-p 0.9 --greedy-tail",
    "sample base-mdlm --steps 3 --infill 'the {2} a'",
    "sample base-ar --prompt the",
    "judge base --steps 2 --count 2 --judge base-ar",
]
# Each list starts from a fresh copy of the study.
SCENES = {
    "inspect": [
        *("status", "logs rates", "cancel", "registry list", "registry verify", "registry prune", "report"),
        *(f"registry show {ref}" for ref in ("base-dcd2", "base-mdlm@best", "imported")),
    ],
    "stored": [f"{REPRODUCE} --set distill=null", *(each for each in READINGS if "--data" not in each)],
    "fresh": [f"{each} --seed 1 --set resources.device=cpu" for each in READINGS],
    "import": [READINGS[2], "export imported --out out", "import out --name again"],
    "rounds": [
        "distill base.yaml --on local --teacher base",
        REPRODUCE,
        *(f"registry show {ref}" for ref in ("base-dcd2", "base-mdlm-sdtt1", "base-mdlm-sdtt2")),
        "registry verify",
    ],
    "sweep": ["sweep rates.yaml --on local", "registry show rates.lr_0.03.seed0", "registry verify"],
    "new": [
        "prepare text.txt --out rows --tokenizer tokenizer.json --length 12 --workers 1",
        "prepare --recipe base.yaml --set data.train=text.txt --workers 1",
        "train base.yaml --data text.txt --on local --until 4 --set 'cadence={checkpoint_every: 2, keep: 2}'",
        "registry prune base-text",
        "plan owt --price 2 --set distill.rounds=1 --set evaluate.sample_steps=[8]",
        "train demo --on slurm --dry-run",
        "doctor --on local",
    ],
}


def save(name, value):
    with open(HERE / name, "x") as file:
        file.write(json.dumps(value, indent=1, ensure_ascii=False) + "\n")


@contextlib.contextmanager
def in_study(has_store=True):
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        shutil.copytree(HERE / "study", ".", dirs_exist_ok=True)
        if has_store:
            probes.unpack("study.tar.xz")
        yield


def make_store():
    shutil.copy("text.txt", "corpus.txt")
    answer(f"{REPRODUCE} --set distill=null")
    answer("distill base.yaml --on local --teacher base --until 6")
    answer("distill base.yaml --on local --teacher base-mdlm --until 2")
    answer("export base --out exported")
    answer("import exported --name imported")
    for command in READINGS:
        answer(command)
    # One trial ends, the second spends the budget and pauses, and four never start.
    (first,) = answer("sweep rates.yaml --on local --set sweep.budget.trials=1")
    hours = 1.0001 * first["places"][0]["trials"][0]["worker_hours"]
    answer(f"sweep rates.yaml --on local --set sweep.budget.worker_hours={hours:.15f}")
    # Pulses and event files name the machine. The last launch stays, and a failed one joins it.
    *earlier, last = sorted((ROOT / "launches").iterdir())
    for folder in (*earlier, ROOT / "tensorboard"):
        shutil.rmtree(folder)
    for file in (last / "pulse.json", *ROOT.glob("report.*")):
        file.unlink()
    with probes.closed_slurm():
        probes.run("train demo --on slurm")
    shutil.make_archive(str(HERE / "study"), "xztar", ".", str(ROOT))


def record_packaged():
    """Writes the record of every run that each command would train, but with the study's data."""
    template, resolved = RunRecord.read(open_store(str(ROOT)), "runs/base/run.json"), {}
    for command in PACKAGED:
        shutil.rmtree(ROOT)
        resolved[command] = probes.resolve(command)
        recipe = Recipe.model_validate(resolved[command]["recipe"])
        for name, run in (Sweep if recipe.sweep else Reproduce)(recipe=recipe).runs.items():
            record = template.model_copy(update={"name": name, "recipe": run.recipe, "round": run.round})
            open_store(f"roots/{command}").write(f"runs/{name}/run.json", record.encode())
    save("packaged.json", resolved)
    shutil.make_archive(str(HERE / "packaged"), "xztar", "roots")


def main():
    assert source_version() == SOURCE, "this is not commit 3258d66"
    torch.set_num_threads(1)
    with in_study(has_store=False):
        make_store()
        record_packaged()
    answers = {}
    for scene, commands in SCENES.items():
        with in_study(), probes.closed_slurm():
            answers[scene] = {command: answer(command) for command in commands}
    save("answers.json", answers)
    with in_study():
        answer("report")
        interface = {
            "flags": probes.flags(),
            "names": duo_scale.__all__,
            "signatures": probes.signatures(),
            "library_figures": probes.library_figures(),
            "make_targets": probes.make_targets(),
            "report_csv": Path(ROOT, "report.csv").read_text().splitlines(),
        }
    save("interface.json", interface)


if __name__ == "__main__":
    main()
