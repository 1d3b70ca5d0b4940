"""Optimisers' state, schedules, callbacks, and the mistakes that a plug-in's author can make."""

import codecs
import json
import sys
import textwrap

import pytest

from duo_scale.errors import UserError
from duo_scale.recipes.load import load_recipe
from duo_scale.recipes.plugins import load_plugin
from duo_scale.recipes.scale import scaling
from tests.plugin.copied import HERE
from tests.workbench import assert_same_weights, settings

EXAMPLE = f"plugins={json.dumps([str(HERE / 'idea.py')])}"


def plugin(folder, source, name="mine.py"):
    file = folder / name
    file.parent.mkdir(exist_ok=True)
    file.write_text("import torch\nfrom duo_scale import ext\n" + textwrap.dedent(source))
    return f"plugins={json.dumps([str(file)])}"


FACTORED = """
    @ext.register("factored")
    class Factored(ext.Optimizer):
        elementwise = ("vectors",)

        def build(self, groups, train):
            whole = groups["matrices"] + groups["embeddings"] + groups["output"]
            return [torch.optim.Adafactor(whole, train.lr), torch.optim.NAdam(groups["vectors"], train.lr)]
"""


@pytest.mark.slow
def test_an_optimizer_of_whole_matrices_resumes_and_reshards(bench):
    """Adafactor keeps a mean of each row and column, and NAdam a scalar."""
    asked = "--set", plugin(bench.folder, FACTORED), *settings(train__optimizer="factored", model__dropout=0)
    whole = bench.train(*asked, "--name", "whole")
    bench.train(*asked, "--name", "paused", "--until", 5)
    assert bench.train(*asked, "--name", "paused")["weights_sha256"] == whole["weights_sha256"]
    bench.train(*asked, "--until", 3)
    bench.train(*asked, "--until", 7, "--workers", 2)
    bench.train(*asked)
    assert_same_weights(bench.weights("tiny", "model"), bench.weights("whole", "model"))
    refused = bench.run(
        "train",
        bench.recipe,
        "--on",
        "local",
        "--name",
        "on",
        *settings(start_from="tiny@12", train__steps=14),
    )
    assert "was trained with factored" in refused.err


def test_fine_tuning_takes_the_edited_file_that_its_recipe_names(bench):
    source = "@ext.register('own')\nclass Own(ext.UniformDiffusion):\n    pass\n"
    named = "--set", plugin(bench.folder, source), "--set", "objective={kind: own}"
    bench.train(*named, *settings(train__steps=2))
    plugin(bench.folder, source + "# An edit.\n")
    bench.train(*named, *settings(train__steps=2, init_from="tiny"), "--name", "tuned")
    old, new = (bench.registry.get(name).record.recipe for name in ("tiny", "tuned"))
    assert old.objective.plugin != new.objective.plugin == new.plugins[0]


def test_a_schedule_sets_the_rate_and_a_callback_changes_nothing(bench, caplog):
    named = plugin(bench.folder, """
        @ext.register("falling")
        class Falling(ext.Schedule):
            def factor(self, progress):
                return max(0, 1 - 2 * progress)

        @ext.register("watching")
        class Watching(ext.Callback):
            file: str

            def on_validation(self, training):
                return {"twice": 2 * training.step, "loss": -1, "undefined": float("nan")}

            def on_log(self, run, row):
                with open(self.file, "a") as file:
                    print(run, row["step"], file=file)
                raise ConnectionError
    """)  # fmt: skip
    log, asked = bench.folder / "log", ("--set", named, *settings(train__schedule="falling"))
    watched = bench.train(
        *asked, *settings(cadence__callbacks=json.dumps({"kind": "watching", "file": str(log)}))
    )
    assert watched["weights_sha256"] == bench.train(*asked, "--name", "alone")["weights_sha256"]
    history = bench.registry.get("tiny").history
    assert [row["lr"] for row in history] == pytest.approx([0.01 * 2 / 3 * 5 / 6, 0.005, 0.01 / 6, 0, 0, 0])
    assert_same_weights(bench.weights("tiny@8", "model"), bench.weights("tiny@12", "model"))
    assert history[-1]["twice"] == 24 and history[-1]["loss"] > 0 and "undefined" not in history[-1]
    assert log.read_text().splitlines() == [f"tiny {step}" for step in range(2, 13, 2)]


def test_a_callback_hears_of_each_start_and_how_it_ended(bench):
    named = plugin(bench.folder, """
        from duo_scale.errors import StoppedError

        @ext.register("tracker")
        class Tracker(ext.Callback):
            file: str
            ending: str = ""

            def note(self, *words):
                with open(self.file, "a") as file:
                    print(*words, file=file)

            def on_start(self, run, step, recipe):
                self.note(run, step, recipe["train"]["batch"])
                raise ConnectionError

            def on_validation(self, training):
                if self.ending:
                    raise {"stop": StoppedError, "fail": torch.OutOfMemoryError}[self.ending]
                return {}

            def on_end(self, run, step, outcome):
                self.note(run, step, outcome)
    """)  # fmt: skip
    log = bench.folder / "log"
    for ending, until in (("", 3), ("stop", 12), ("fail", 12), ("", 12)):
        tracker = json.dumps({"kind": "tracker", "file": str(log), "ending": ending})
        asked = "--set", named, "--until", until, *settings(cadence__callbacks=tracker)
        bench.run("train", bench.recipe, "--on", "local", *asked)
    assert log.read_text().splitlines() == [
        *("tiny 0 7", "tiny 3 paused"),
        *("tiny 3 7", "tiny 8 stopped"),
        *("tiny 4 7", "tiny 8 failed"),
        *("tiny 4 7", "tiny 12 finished"),
    ]


@pytest.mark.parametrize(
    ("step", "message"),
    [
        ("self.state[weight]['count'] = 1", "keeps count as a int"),
        ("self.param_groups[0]['d'] = 1", "keeps something in its param_groups"),
        ("self.state[weight]['rows'] = torch.zeros(3, 1, 1)", "is not element-wise"),
    ],
)
def test_state_that_a_checkpoint_would_lose_is_refused_at_the_first_step(bench, step, message):
    named = plugin(bench.folder, f"""
        class Forgetful(torch.optim.SGD):
            def step(self):
                weight = self.param_groups[0]["params"][0]
                {step}

        @ext.register("forgetful")
        class Mine(ext.Optimizer):
            elementwise = ext.GROUPS

            def build(self, groups, train):
                return [Forgetful(sum(groups.values(), []))]
    """)  # fmt: skip
    outcome = bench.run(
        "train", bench.recipe, "--on", "local", "--set", named, *settings(train__optimizer="forgetful")
    )
    assert outcome.code == 2 and message in outcome.err


NETWORK = """
    class Net(ext.Network):
        units, flops = list, int

        def __init__(self):
            super().__init__()
            self.output_layer, self.other = ext.OutputLayer(4, 4), {}

    @ext.register("net")
    class Mine(ext.Architecture):
        def build(self, vocabulary, causal):
            return Net()
"""


@pytest.mark.parametrize(
    ("source", "changes", "message"),
    [
        ("x = (", [], r"mine.py failed: SyntaxError.*line 3"),
        ("import helpers_that_are_missing", [], "mine.py failed at mine.py, line 3: ModuleNotFoundError"),
        ("", [], "registers nothing"),
        ("@ext.register('x')\nclass X(ext.Metric): pass", [], "X lacks measure"),
        ("@ext.register('duo')\nclass X(ext.UniformDiffusion): pass", [], "duo is registered twice"),
        ("@ext.register('x')\nclass X(ext.Method): bound = 1", ["objective=x"], "lacks process and sampler"),
        (
            "@ext.register('x')\nclass X(ext.UniformDiffusion):\n  a: torch.Tensor",
            ["objective=x"],
            "must be numbers",
        ),
        (
            NETWORK.format("torch.nn.BatchNorm1d(4)"),
            ["model=net"],
            "other.num_batches_tracked, a persistent buffer",
        ),
        (
            NETWORK.format("torch.nn.Linear(4, 4)\n            self.units = lambda: [self.other]").replace(
                "return Net()", "net = Net(); net.mine = net.other.weight; return net"
            ),
            ["model=net"],
            "shares mine between a unit and another part",
        ),
        (NETWORK.format("None"), ["model=net", "objective=ar"], "has no causal form"),
        (NETWORK.format("None"), ["model=net", "objective=plaid"], "Plaid needs the network dit"),
    ],
)
def test_a_faulty_plugin_is_refused_when_the_recipe_is_read(tmp_path, source, changes, message):
    with pytest.raises(UserError, match=message):
        load_recipe("demo", [plugin(tmp_path, source), *changes])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ("model={kind: conv, kernal: 3}", r"unknown key model.kernal \(did you mean kernel"),
        ("model={kind: conv, heads: 3}", "unknown key model.heads"),
        ("train.optimizer={kind: signum, beta: 1}", "train.optimizer.beta: Input should be less than 1"),
        ("objective.kind=conv", "the kind must be one of .*duo.*cross-entropy"),
        ("plugins=[absent.py]", "cannot read the plug-in .*absent.py"),
        ("plugins=[absent]", "there is no Python module absent"),
        ("plugins={a: 1}", "plugins must be a list"),
    ],
)
def test_its_settings_are_checked_as_the_built_in_ones_are(change, message):
    with pytest.raises(UserError, match=message):
        load_recipe("demo", [EXAMPLE, change])


def test_another_network_inherits_the_settings_that_it_has_and_shrinks_by_them():
    recipe = load_recipe("demo", [EXAMPLE, "model=conv"])
    assert recipe.model.settings == {"width": 96, "blocks": 1, "kernel": 5}
    assert (
        load_recipe("demo", [EXAMPLE, "model=conv", *scaling(recipe, "tiny")]).model.settings["width"] == 32
    )


def test_a_file_as_windows_saves_it_is_the_same_plugin(tmp_path):
    (tmp_path / "idea.py").write_bytes(
        codecs.BOM_UTF8 + (HERE / "idea.py").read_bytes().replace(b"\n", b"\r\n")
    )
    assert load_plugin(tmp_path / "idea.py") == load_plugin(HERE / "idea.py")


@pytest.mark.slow
def test_a_module_is_hashed_with_its_package_and_reaches_workers_that_lack_it(bench, monkeypatch):
    source = """
        from our_lab.constants import SHARE

        @ext.register("share")
        class Share(ext.Schedule):
            def factor(self, progress):
                return SHARE
    """
    plugin(bench.folder, source, "our_lab/ideas.py")
    plugin(bench.folder, "", "our_lab/__init__.py")
    refs = set()
    for share in (0.25, 0.5):
        plugin(bench.folder, f"SHARE = {share}", "our_lab/constants.py")
        with monkeypatch.context() as patch:
            patch.setattr(sys, "path", [*sys.path, str(bench.folder)])
            refs.add(ref := load_plugin("our_lab.ideas"))
    (bench.folder / "our_lab").rename(bench.folder / "gone")
    bench.train("--workers", 2, *settings(plugins=ref, train__schedule="share"))
    assert len(refs) == 2 and bench.registry.get("tiny").history[-1]["lr"] == 0.005
