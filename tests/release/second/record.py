"""Made the JSON files and the archives in this folder.

It runs only against commit 6074092, the second release, and is kept to show where they came from. Copy this
folder, without those files, into `git archive 6074092`, and there run this module with `python -m`.
"""

import contextlib
import json
import os
import shutil
import tarfile
import tempfile
from pathlib import Path

import torch

from duo_scale.config.recipe import Recipe
from duo_scale.pipeline.requests import ReproduceRequest, SweepRequest
from duo_scale.registry.records import RunRecord
from duo_scale.storage.store import open_store
from duo_scale.version import source_version
from tests.release import probes
from tests.release.probes import ROOT
from tests.release.second import inputs
from tests.release.second.probes import HERE, PAUSED, SWEEPS, answer, go_on, lay_out_study, public_names

SOURCE = "0.1.0+source.397f46c0e2"
PACKAGED = [
    *(f"reproduce {name}" for name in ("quickstart", "owt-fast", "lm1b-fast", "owt-fast --scale tiny")),
    *(f"reproduce study-{name} --data text.txt" for name in ("claims", "compute", "compute-small")),
    "reproduce finetune --set init_from=teacher --data other.txt",
    "sweep sweep-quick",
    "sweep sweep-fast",
]
CPU = "--set resources.device=cpu --set resources.precision=float32"
READINGS = {
    "results": [
        "evaluate teacher",
        "evaluate teacher --protocol strict --draws 2",
        "evaluate folder@3",
        "sample teacher --steps 3 --count 2 --temperature 0.8",
        "sample teacher --steps 4 --count 2 --sampler '{kind: psi, eta: 0.2}'",
        "sample teacher --steps 2 --prompt the --new-tokens 20",
        "judge teacher --steps 2 --count 4 --judge ./judge --metric '{kind: repetition, n: 1}'",
        "score teacher --data items.jsonl --draws 4",
    ],
    "nucleus": [
        "sample teacher --steps 3 --count 2 --top-p 0.9",
        "sample teacher --steps 4 --count 2 --top-p 0.8 --sampler '{kind: psi, eta: 0.2}'",
    ],
    "pairs": [
        "evaluate pairs@3",
        "evaluate chats@3",
        "sample pairs@3 --steps 3 --prompts prompts.txt",
        "sample templated@3 --steps 3 --prompt 'the noise'",
        "score templated@3 --data chats.jsonl --draws 2",
    ],
    "mixture": ["evaluate mixture@3"],
    "lm-eval": ["lm-eval teacher choice.yaml --draws 4"],
}
SCENES = {scene: [f"{command} {CPU}" for command in commands] for scene, commands in READINGS.items()}
OTHER_SCENES = {
    "inspect": ["status", "logs", "registry list", "registry verify"],
    "import": ["import exported --name again", "import exported --name imported"],
}


def save(name, value):
    with open(HERE / name, "x") as file:
        file.write(json.dumps(value, indent=1, ensure_ascii=False) + "\n")


def pack(name, folder, paths):
    def without_owner(member):
        return member.replace(uid=0, gid=0, uname="", gname="", deep=False)

    with tarfile.open(HERE / name, "x:xz") as archive:
        for path in sorted(paths):
            archive.add(Path(folder, path), path, filter=without_owner)


@contextlib.contextmanager
def in_study(is_recorded=True):
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        if is_recorded:
            lay_out_study()
        yield


def make_study():
    shutil.copytree(HERE / "study", ".", dirs_exist_ok=True)
    inputs.write_all()
    answer("train fast.yaml --on local --name teacher")
    for run, command in PAUSED.items():
        # The second round is paused after two of its steps.
        answer(f"{command} --until {6 if run == 'teacher-dcd2' else 3}")
    answer("export teacher --out exported")
    answer("import exported --name imported")
    shutil.copytree("exported", "bare", ignore=shutil.ignore_patterns("tokenizer*"))
    answer("import bare --name no-tokenizer")
    for commands in SCENES.values():
        for command in commands:
            answer(command)
    begun = {}
    for name, command in SWEEPS.items():
        (begun[name],) = answer(f"{command} --set sweep.budget.trials=2")
    # Pulses and event files name the machine. The last launch stays, and a failed one joins it.
    *earlier, last = sorted((ROOT / "launches").iterdir())
    for folder in (*earlier, ROOT / "tensorboard", "bare", "cache"):
        shutil.rmtree(folder, ignore_errors=True)
    for file in (last / "pulse.json", ROOT / "launches.json", *ROOT.glob("report*")):
        file.unlink(missing_ok=True)
    with probes.closed_slurm():
        probes.run("train quickstart --on slurm")
        answer("status")
    left_out = {*os.listdir(HERE / "study"), "closed-slurm", "__pycache__"}
    pack("study.tar.xz", ".", set(os.listdir()) - left_out)
    save("begun.json", begun)


def record_packaged(roots):
    """Writes the record of every run that each command would train, but with the study's data."""
    resolved = {}
    for command in PACKAGED:
        with in_study():
            template = RunRecord.read(open_store(str(ROOT)), "runs/teacher/run.json")
            resolved[command] = probes.resolve(command)
        recipe = Recipe.model_validate(resolved[command]["recipe"])
        request = SweepRequest if recipe.sweep else ReproduceRequest
        for name, run in request(recipe=recipe).runs.items():
            record = template.model_copy(update={"name": name, "recipe": run.recipe, "round": run.round})
            open_store(f"{roots}/{command}").write(f"runs/{name}/run.json", record.encode())
    save("packaged.json", resolved)
    pack("packaged.tar.xz", roots, os.listdir(roots))


def record_answers():
    answers = {}
    for scene, commands in (SCENES | OTHER_SCENES).items():
        with in_study(), probes.closed_slurm():
            answers[scene] = {command: answer(command) for command in commands}
    with in_study():
        (files,) = answer("report")
        answers["results_csv"] = Path(files["results"]).read_text("utf-8").splitlines()
    save("answers.json", answers)


def record_endings():
    endings = {"runs": {}, "sweeps": {}}
    for run in PAUSED:
        with in_study():
            endings["runs"][run] = go_on(run)
    for name, command in SWEEPS.items():
        with in_study():
            (endings["sweeps"][name],) = answer(command)
    save("endings.json", endings)


def record_interface():
    interface = {"flags": probes.flags(), "names": public_names(), "make_targets": probes.make_targets()}
    save("interface.json", interface)


def main():
    assert source_version() == SOURCE, "this is not commit 6074092"
    torch.set_num_threads(1)
    record_interface()
    with in_study(is_recorded=False):
        make_study()
    record_answers()
    record_endings()
    with tempfile.TemporaryDirectory() as roots:
        record_packaged(roots)


if __name__ == "__main__":
    main()
