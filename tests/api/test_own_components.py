"""Components that are defined in a notebook. test_notebook.py has a real kernel."""

import hashlib
import itertools
import linecache
import os
import runpy

import pytest
import torch

import duo_scale
from duo_scale.config.components import REGISTERED
from duo_scale.recipes import notebook
from duo_scale.recipes.load import load_recipe
from duo_scale.recipes.options import resolve_recipe
from duo_scale.registry.weights import weights_sha256

HELPERS = """
import functools, threading
import torch
from duo_scale import ext

SETTINGS = {"power": 1.0}
TABLE = torch.ones(3)
API_KEY = "hunter2"
LOCK = threading.Lock()
calls = []

class Scaler:
    @staticmethod
    def of(alpha):
        return alpha ** SETTINGS["power"] * TABLE[0]

@torch.no_grad()
def weight(alpha, floor=0.1):
    with LOCK:
        calls.append(len(API_KEY))
    return Scaler.of(alpha) + floor
"""
LOSS = """
@ext.register("mine")
class Mine(ext.UniformDiffusion):
    def loss(self, model, batch):
        alpha = ext.linear_alpha(batch.time)
        noisy = ext.corrupt_uniform(batch.tokens, alpha, self.vocabulary.size, batch.noise)
        scale = weight(alpha).float()[:, None].expand_as(noisy)
        logits = model(noisy, alpha)
        return logits.row_losses(ext.cross_entropy, batch.tokens, scale, row_weights=batch.weights)
"""
_CELL_NUMBERS = itertools.count()


class Notebook:
    """Runs cells as IPython does: in `__main__`, with their source only in `linecache`."""

    def __init__(self):
        self._registered = len(REGISTERED)
        self.restart()

    def restart(self):
        del REGISTERED[self._registered :]
        notebook._DEFINED.clear()
        self.names = {"__name__": "__main__"}

    def run(self, cell, keeps_source=True):
        name = f"/cells/{next(_CELL_NUMBERS)}.py"
        if keeps_source:
            linecache.cache[name] = len(cell), None, cell.splitlines(keepends=True), name
        exec(compile(cell, name, "exec"), self.names)


@pytest.fixture
def cells():
    opened = Notebook()
    yield opened
    opened.restart()


def ref():
    return load_recipe({"extends": "demo", "objective": "mine"}).objective.plugin


def test_a_run_goes_on_only_with_its_own_definition(cells, bench):
    def train(**options):
        overrides = {"objective": "mine", "train.steps": 4, "resources.workers": None}
        return duo_scale.train(bench.recipe, overrides=overrides, root=bench.root, **options)

    cells.run(HELPERS + LOSS)
    assert train(until=2) == "tiny@2"
    # What the loss has itself done to a variable is no change to it.
    assert cells.names["calls"]
    assert train(until=3) == "tiny@3"

    cells.run(LOSS.replace("weight(alpha)", "(2 * weight(alpha))"))
    with pytest.raises(duo_scale.DuoScaleError, match=r"was notebook:mine@\w+ and is now notebook:mine@"):
        train()
    assert duo_scale.load("tiny", bench.root).ref == "tiny@3"
    # Fine-tuning keeps the parent's definition, unless it names the kind itself.
    tuning = {"extends": "finetune", "init_from": "tiny", "data": {"train": "text.txt"}}
    assert resolve_recipe(tuning, (), root=bench.root).objective.plugin != ref()
    assert resolve_recipe(tuning, ["objective=mine"], root=bench.root).objective.plugin == ref()
    cells.run("SETTINGS['power'] = 2.0")
    with pytest.raises(duo_scale.DuoScaleError, match="is now defined differently"):
        duo_scale.evaluate("tiny", root=bench.root)

    cells.restart()
    with pytest.raises(duo_scale.DuoScaleError, match="in a notebook or a script, and is not defined here"):
        duo_scale.load("tiny", bench.root)
    assert bench.json("registry", "verify")["damage"] == []
    (folder,) = bench.registry.root.list("plugins")
    stored = bench.registry.root.read(f"plugins/{folder}/definition.txt").decode()
    assert "return Scaler.of(alpha) + floor" in stored and "hunter2" not in stored

    cells.run(HELPERS + LOSS)
    assert train() == "tiny@4"

    # In a file, the same definition trains the same weights, and opens the notebook's run.
    cells.restart()
    file = bench.folder / "moved.py"
    file.write_text(f"{HELPERS}{LOSS}\n# {bench.folder}\n")
    moved = duo_scale.load("tiny", bench.root, plugins=[file])
    bench.train(
        "--name", "file", "--set", f"plugins={file}", "--set", "objective=mine", "--set", "train.steps=4"
    )
    assert moved.weights_sha256 == weights_sha256(bench.weights("file"))


@pytest.mark.parametrize("keeps_source", [True, False])
def test_every_edit_that_the_loss_could_feel_changes_its_hash(cells, keeps_source):
    edits = [
        ("", ""),
        ('"power": 1.0', '"power": 2.0'),
        ("torch.ones(3)", "torch.zeros(3)"),
        ("hunter2", "hunter3"),
        ("TABLE[0]", "TABLE[1]"),
        ("floor=0.1", "floor=0.2"),
        ("ext.UniformDiffusion", "ext.MaskedDiffusion"),
        ("calls = []", "calls = []; len = lambda text: 0"),
        ("calls = []", "calls = []; len = lambda text: 1"),
        ("calls = []", "calls = []; len = functools.partial(str.count, 'a')"),
    ]
    refs = []
    for old, new in [*edits, ("    def loss", "\n    # A comment.\n    def  loss")]:
        cells.restart()
        cells.run((HELPERS + LOSS).replace(old, new), keeps_source)
        refs.append(ref())
    assert len(set(refs)) == len(edits) and refs[-1] == refs[0]


def test_the_stored_form_of_a_definition_stays(cells):
    """Any change to it would make every stored run of a notebook refuse its own definition."""
    cells.run(
        "from duo_scale import ext\nHALF = (0.5, 'a')\n@ext.register('mine')\n"
        "class Mine(ext.UniformDiffusion):\n  size: int = 2\n  def loss(self, model, batch): return (HALF)"
    )
    assert notebook.defined_as(ref()).code.files["definition.txt"].decode().splitlines() == [
        "# Mine",
        "class Mine(duo_scale.UniformDiffusion):",
        "    size = 2",
        "    loss = Mine.loss",
        "    kind = 'mine'",
        "    title = 'mine'",
        "",
        "",
        "# Mine.loss",
        "def loss(self, model, batch):",
        "    return HALF",
        f"# HALF: [0.5, <text {hashlib.sha256(repr('a').encode()).hexdigest()[:16]}>]",
    ]


def test_a_script_counts_as_it_runs_and_not_as_it_has_since_been_edited(cells, tmp_path):
    script = tmp_path / "script.py"
    edited = (HELPERS + LOSS).replace("+ floor", "- floor")
    script.write_text(HELPERS + LOSS)
    runpy.run_path(str(script), run_name="__main__")
    script.write_text(edited)
    running = ref()
    runpy.run_path(str(script), run_name="__main__")
    assert ref() != running


@pytest.mark.parametrize(
    "options, message",
    [
        ({"workers": 2}, "not on several workers"),
        ({"on": "ray"}, "not on ray"),
        ({"on": None, "overrides": ["objective=mine", "site.slurm.partition=gpu"]}, "not on slurm"),
    ],
)
def test_other_processes_need_a_file(cells, bench, options, message):
    cells.run(HELPERS + LOSS)
    with pytest.raises(
        duo_scale.DuoScaleError, match=rf"mine was defined .*{message}\. Move it to a \.py file"
    ):
        duo_scale.train(bench.recipe, root=bench.root, **{"overrides": "objective=mine", **options})
    assert not os.path.exists(bench.root)


def test_a_process_that_cannot_be_a_worker_says_so(cells, bench):
    cells.run(HELPERS + LOSS)
    with torch.no_grad(), pytest.raises(duo_scale.DuoScaleError, match="turn gradients on"):
        duo_scale.train(bench.recipe, root=bench.root, overrides="objective=mine")


def test_a_taken_kind_is_mended_by_running_the_cell_again(cells):
    cells.run(HELPERS + LOSS.replace('"mine"', '"mdlm"'))
    with pytest.raises(duo_scale.DuoScaleError, match="mdlm is registered twice"):
        load_recipe("demo", ["objective=mdlm"])
    cells.run(LOSS)
    assert not load_recipe("demo", ["objective=mdlm"]).plugins
    with pytest.raises(duo_scale.DuoScaleError, match=r"must be one of .*mine"):
        load_recipe("demo", ["objective=mien"])


def test_a_sampler_is_chosen_as_it_is_now_defined(cells, reproduced):
    model = duo_scale.load("tiny", reproduced.root)
    for token in (5, 6):
        cells.run(
            f"import torch\nfrom duo_scale import ext\nTOKEN = {token}\n"
            "@ext.register('same')\nclass Same(ext.Sampler):\n    def sample(self, model, batch):\n"
            "        yield batch.noise.integers('start', 2, batch.length).fill_(TOKEN)"
        )
        assert set(model.sample(sampler="same", steps=1)[0].tokens[1:]) == {token}


def test_a_sweep_may_vary_it(cells, bench):
    cells.run(HELPERS + LOSS)
    sweep = {"space": {"objective.kind": ["udlm", "mine"]}, "seeds": [0]}
    recipe = {"extends": bench.recipe, "objective": "udlm", "train": {"steps": 2}, "sweep": sweep}
    found = duo_scale.command("sweep", recipe, root=bench.root)
    assert [place["state"] for place in found["places"]] == ["finished"] * 2
    assert cells.names["calls"]
