"""A metric is given only on as many samples as it needs to mean something."""

import numpy as np

from duo_scale.evaluation.metrics import Mauve, Samples
from duo_scale.recipes.options import resolve_recipe
from tests.sweeps.scenes import write_sweep
from tests.workbench import settings

LOCAL = "--on", "local"


def test_at_its_least_count_mauve_sees_that_half_of_the_topics_are_missing():
    chance = np.random.default_rng(0)
    topics = chance.normal(size=(20, 32))

    def mauve(count, covered):
        real, drawn = (topics[chance.integers(0, most, count)] for most in (20, covered))
        real, drawn = (each + chance.normal(size=each.shape) for each in (real, drawn))
        return Mauve().measure(Samples([], [], drawn, Samples([], [], real)))

    assert mauve(Mauve.least_samples, covered=20) > 0.85
    assert mauve(Mauve.least_samples, covered=10) < 0.5
    assert mauve(Mauve.least_samples // 10, covered=10) > 0.85


def test_too_few_samples_or_real_rows_are_refused_before_any_work(bench):
    judged = settings(evaluate__judge="builtin:ar")
    reproduce = "reproduce", bench.recipe, *settings(evaluate__metrics="[mauve]")
    sweep = "sweep", write_sweep(bench, {"train.lr": [0.01]}, rank={"metric": "mauve", "best": "highest"})
    for command in (reproduce, sweep):
        for count, cause in ((199, "at least 200 samples"), (200, "at least 200 rows of real text")):
            outcome = bench.run(*command, *LOCAL, *judged, *settings(evaluate__samples=count))
            assert outcome.code == 2 and cause in outcome.err, outcome.err
    assert not bench.registry.names()

    bench.train(*settings(objective__kind="ar", train__steps=1))
    judge = "judge", "tiny", "--judge", "tiny", "--metric", "mauve", *LOCAL
    for count, cause in ((1, "--count is 1"), (200, "rows of real text")):
        outcome = bench.run(*judge, "--count", count)
        assert outcome.code == 2 and cause in outcome.err, outcome.err
    assert not bench.registry.get("tiny").store.list("samples")
    assert 0 <= bench.json(*judge, "--count", 200, "--data", bench.text)["metrics"]["mauve"] <= 1


def test_a_rehearsal_does_without_a_metric_that_it_has_too_few_samples_for(bench):
    path = write_sweep(bench, {"train.lr": [0.01]}, rank={"metric": "mauve", "best": "highest"})
    path.write_text(path.read_text() + "evaluate: {judge: 'builtin:ar', metrics: [mauve, repetition]}\n")
    recipe = resolve_recipe(str(path), [], None, None, None, "tiny")
    assert [each.kind for each in recipe.evaluate.metrics] == ["repetition"]
    assert recipe.sweep.ranking.by == "bound"
