"""Students through the real commands: moment matching beside DCD, and validation by samples."""

import shutil
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import yaml

import duo_scale
from duo_scale.cli.options import figure
from duo_scale.config.recipe import Scoring
from duo_scale.data.shards import Dataset
from duo_scale.evaluation.bound import RowsInMemory, estimate_bound
from duo_scale.evaluation.counts import entropies
from duo_scale.registry.student_samples import SAMPLE_KEYS, SampleFigures
from duo_scale.runtime.world import World
from duo_scale.tasks.networks import load_network, method_in
from duo_scale.tasks.student_validation import StudentValidation
from duo_scale.tasks.train import Training
from duo_scale.tasks.validation import Validation
from tests.commands.test_pairs import reversals
from tests.sweeps.scenes import scalars
from tests.workbench import Workbench, assert_same_weights, settings

# Dropout depends on the number of workers.
BOTH = settings(model__dropout=0, distill__also="{moment-matching: {lr: 0.003}}")
ONLY = *BOTH, *settings(distill__kind="moment-matching")


@pytest.fixture(scope="module")
def distilled(tmp_path_factory):
    """Duo and its students of both distillers, with a variation. Tests must not change these runs."""
    with Workbench(tmp_path_factory.mktemp("distilled")) as bench:
        varied = settings(variations="{plain: {train: {steps: 1}, distill: null}}")
        bench.outcome = bench.json("reproduce", bench.recipe, "--on", "local", *BOTH, *varied)
        yield bench


@pytest.fixture
def copied(distilled, bench):
    shutil.copytree(distilled.root, bench.root)
    bench.recipe = distilled.recipe
    return bench


def sample_figures(bench, run):
    return SampleFigures.find(bench.registry.get(run).history[-1])


def test_a_further_distiller_changes_no_answer_of_the_main_one(copied, distilled):
    assert distilled.outcome["refs"] == [
        "tiny@12",
        "tiny-dcd1@4",
        "tiny-dcd2@8",
        "tiny-plain@1",
        "tiny-mm1@4",
    ]
    assert copied.distill("--teacher", "tiny", *BOTH)["ref"] == "tiny-dcd2@8"
    assert duo_scale.distill(copied.recipe, "tiny", overrides=BOTH[1::2], root=copied.root) == "tiny-dcd2@8"
    # As the only distiller it is the same run, which is finished.
    assert copied.distill("--teacher", "tiny", *ONLY)["ref"] == "tiny-mm1@4"
    assert len(copied.registry.get("tiny-mm1").launches) == 1


def test_a_teacher_that_no_distiller_suits_is_refused(copied):
    copied.train("--name", "ar", *settings(objective__kind="ar", train__steps=1))
    outcome = copied.run("distill", copied.recipe, "--teacher", "ar", "--on", "local", *BOTH)
    assert outcome.code == 2 and "Transformer cannot be distilled" in outcome.err
    outcome = copied.run("distill", copied.recipe, "--teacher", "ar", "--on", "local", *ONLY)
    assert outcome.code == 2 and "moment-matching cannot distil the method ar" in outcome.err


def test_the_student_has_its_lineage_and_its_export_samples_as_it_does(copied, tmp_path):
    lineage = copied.json("registry", "show", "tiny-mm1")["lineage"]
    assert [entry["ref"] for entry in lineage] == ["tiny-mm1@4", "tiny@12"]
    assert lineage[0]["recipe"]["distill"]["kind"] == "moment-matching"
    assert lineage[0]["parent_weights"]["weights_sha256"] == lineage[1]["weights_sha256"]
    copied.json("export", "tiny-mm1", "--out", tmp_path / "out")
    copied.json("import", tmp_path / "out", "--name", "back")
    tokens = {
        run: [sample.tokens for sample in duo_scale.load(run, copied.root).sample(count=8, steps=2)]
        for run in ("tiny", "tiny-mm1", "back")
    }
    assert tokens["back"] == tokens["tiny-mm1"] != tokens["tiny"]


def test_student_and_critic_resume_bit_identically(copied):
    command = "--teacher", "tiny", "--name", "paused", *ONLY
    copied.distill(*command, "--until", 1)
    resumed = copied.distill(*command)
    whole, paused = (copied.registry.get(run) for run in ("tiny-mm1", "paused-mm1"))
    assert resumed["weights_sha256"] == whole.finished.weights_sha256
    assert paused.history[-1]["critic_loss"] == whole.history[-1]["critic_loss"]
    assert sample_figures(copied, "paused-mm1") == sample_figures(copied, "tiny-mm1")


@pytest.mark.slow
def test_three_workers_agree_with_one_for_masked_diffusion_on_prompts(bench):
    pairs = reversals(bench.folder / "pairs.jsonl", 60)
    recipe = yaml.safe_load(Path(bench.recipe).read_text())
    recipe["data"] |= {"train": str(pairs), "tokenizer": "chars"}
    Path(bench.recipe).write_text(yaml.safe_dump(recipe | {"objective": {"kind": "mdlm"}}))
    bench.train(*ONLY)
    bench.distill("--teacher", "tiny", *ONLY)
    three = "--teacher", "tiny", "--name", "three", *ONLY
    bench.distill(*three, "--until", 1)
    bench.distill(*three, "--workers", 3)
    for which in ("model", "ema"):
        assert_same_weights(bench.weights("three-mm1", which), bench.weights("tiny-mm1", which))
    together, alone = (bench.registry.get(run).history[-1] for run in ("three-mm1", "tiny-mm1"))
    for key in ("critic_loss", *SAMPLE_KEYS):
        assert together[key] == pytest.approx(alone[key], rel=1e-3), key


def test_every_students_samples_are_scored_by_the_first_teacher(distilled):
    teacher = duo_scale.load("tiny", distilled.root)

    def scored(run):
        samples = duo_scale.load(run, distilled.root).sample(count=9, steps=4)
        rows = np.array([sample.tokens for sample in samples])
        data = mock.Mock(rows=9, length=12, read=lambda start, stop: rows[start:stop])
        bound = method_in(distilled.registry.get("tiny").record).bound("paper")
        score = estimate_bound(teacher._network, bound, data, Scoring(draws=4), 36, World("cpu"))
        return pytest.approx((score.nll, entropies([rows])[0]), rel=1e-5)

    for run in ("tiny-dcd2", "tiny-mm1"):
        figures = sample_figures(distilled, run)
        assert (figures.sample_nll, figures.sample_entropy) == scored(run)
        assert (figures.teacher_sample_nll, figures.teacher_sample_entropy) == scored("tiny")
    assert sample_figures(distilled, "tiny") is None


def test_samples_of_pairs_answer_the_held_out_prompts(bench):
    pairs = settings(data={"train": str(reversals(bench.folder / "pairs.jsonl", 60)), "tokenizer": "chars"})
    bench.train(*pairs)
    with mock.patch.object(
        StudentValidation, "_score", autospec=True, side_effect=StudentValidation._score
    ) as score:
        bench.distill("--teacher", "tiny", "--until", 1, *pairs)
    record = bench.registry.get("tiny").record
    data = Dataset.open(bench.registry.root, record.validation_data.ref)
    held_out = data.read(0, data.rows)
    eos = record.tokenizer.eos
    assert score.call_count == 2
    for call in score.call_args_list:
        _, samples = call.args
        assert np.array_equal(samples.clip(max=0), held_out.clip(max=0))
        assert not np.array_equal(samples, held_out) and (samples[:, -1] == eos).all()
        assert np.array_equal(samples == eos, (samples == eos).cumsum(1) > 0)

    # The score is for each token of an answer. Its padding does not thin it out.
    teacher = duo_scale.load("tiny", bench.root)._network
    bound = method_in(record).bound("paper")
    expected = estimate_bound(teacher, bound, RowsInMemory(samples), Scoring(draws=4), 36, World("cpu"))
    assert expected.tokens < (samples >= 0).sum()
    assert sample_figures(bench, "tiny-dcd1").sample_nll == pytest.approx(expected.nll, rel=1e-5)


def test_the_first_teacher_is_read_once_for_a_round(copied):
    often = settings(cadence__validate_every=2)
    with mock.patch("duo_scale.tasks.origin.load_network", side_effect=load_network) as load:
        copied.distill("--teacher", "tiny", "--name", "once", *BOTH[:2], *often)
    # In the first round it is the frozen teacher too.
    assert [call.args[0].ref for call in load.call_args_list] == ["tiny@12", "once-dcd1@4", "tiny@12"]


def test_the_figures_are_shown(distilled):
    figures = sample_figures(distilled, "tiny-mm1")
    (summary,) = distilled.json("status", "tiny-mm1")["runs"]
    assert SampleFigures.find(summary) == figures and summary["warnings"] == []
    for command in (["status"], ["registry", "show", "tiny-mm1"]):
        shown = distilled.run(*command).out
        assert figure(figures.sample_nll) in shown and figure(figures.teacher_sample_entropy) in shown
    assert scalars(distilled, "tiny-mm1", "student/sample_nll") == [(4, pytest.approx(figures.sample_nll))]


def validating_as(*samples):
    """Gives a student these scores and entropies in turn, beside a teacher's 6 and 6."""
    figures = [SampleFigures(nll, 0.01, entropy, 6, 6, 6) for nll, entropy in samples]
    return mock.patch.object(StudentValidation, "__call__", side_effect=figures)


@pytest.mark.parametrize(
    ("samples", "best"),
    [
        ([(6, 6), (5, 5.9), (3, 5), (5.5, 6.1)], 2),
        # Noise is not dull, and does not win for that.
        ([(9, 7), (5, 5.2), (5.5, 5.6), (4, 5)], 3),
    ],
)
def test_the_best_checkpoint_has_the_best_samples_that_are_not_dull(copied, samples, best):
    often = settings(cadence="{validate_every: 1, keep: 1}")
    with validating_as(*samples):
        copied.distill("--teacher", "tiny", "--name", "often", *ONLY, *often)
    assert copied.registry.resolve("often-mm1@best").checkpoint.step == best
    assert [checkpoint.step for checkpoint in copied.registry.get("often-mm1").checkpoints] == [best, 4]


def test_a_student_with_any_bound_finishes_and_teaches(copied):
    with mock.patch.object(Validation, "_bound", return_value={"validation_nll": 50.0}):
        outcome = copied.run(
            "distill", copied.recipe, "--teacher", "tiny", "--name", "far", "--on", "local", *ONLY
        )
    assert outcome.code == 0 and "guessing" not in outcome.err
    assert copied.json("status", "far-mm1")["runs"][0]["warnings"] == []
    copied.distill("--teacher", "far-mm1", "--until", 1, *BOTH)
    of_teacher = sample_figures(copied, "tiny-mm1").teacher_sample_nll
    assert sample_figures(copied, "far-mm1-dcd1").teacher_sample_nll == of_teacher

    # Without the first teacher, the oldest that is left takes its place.
    shutil.rmtree(Path(copied.root, "runs", "tiny"))
    assert copied.distill("--teacher", "far-mm1", *BOTH)["finished"]
    of_student = sample_figures(copied, "far-mm1").sample_entropy
    assert sample_figures(copied, "far-mm1-dcd2").teacher_sample_entropy == pytest.approx(of_student)


def test_a_student_that_was_validated_without_samples_has_a_best_and_goes_on(copied):
    command = "--teacher", "tiny", "--name", "old", *ONLY, *settings(cadence__validate_every=1)
    with mock.patch.object(Training, "_student_validation", return_value=None):
        copied.distill(*command, "--until", 2)
    lowest = min(copied.registry.get("old-mm1").history, key=lambda row: row["validation_nll"])
    assert copied.registry.resolve("old-mm1@best").checkpoint.step == lowest["step"]
    assert copied.distill(*command)["finished"]
    assert copied.registry.resolve("old-mm1@best").checkpoint.step > 2
