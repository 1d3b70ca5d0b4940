"""Too large a request is refused at once, with the limit."""

import pytest

import duo_scale
from duo_scale.config.recipe import Evaluation
from duo_scale.errors import UserError
from duo_scale.storage.records import Record
from tests.tools.convert.files import DUO

HUGE = 10**10


@pytest.fixture
def imported(bench):
    bench.json("import", DUO, "--name", "duo")
    return bench


def test_commands(imported):
    (long := imported.folder / "long.txt").write_text("1 " * 10**7)
    keys = "evaluate.samples", "evaluate.draws", "cadence.sample_texts"
    changes = [*(f"{key}={HUGE}" for key in keys), f"evaluate.sample_steps=[{HUGE}]"]
    for command in (
        *(("sample", "duo", option, HUGE) for option in ("--count", "--steps", "--new-tokens")),
        ("sample", "duo", "--count", 10**6, "--new-tokens", 10**6),
        ("sample", "duo", "--infill", f"1 {{{HUGE}}}"),
        ("sample", "duo", "--infill", "{999999}" * 10**4),
        ("sample", "duo", "--prompt", long.read_text()),
        ("sample", "duo", "--prompts", long),
        ("score", "duo", "--data", long),
        *(("judge", "duo", option, HUGE) for option in ("--count", "--steps")),
        *((name, "duo", "--data", imported.text, "--draws", HUGE) for name in ("evaluate", "score")),
        *(("lm-eval", "duo", "task", option, HUGE) for option in ("--draws", "--steps", "--shots")),
        ("plan", imported.recipe, "--draws", HUGE),
        *(("reproduce", imported.recipe, "--set", change) for change in changes),
        ("reproduce", imported.recipe, "--set", "evaluate.samples=900000", "--set", "data.length=1024"),
    ):
        outcome = imported.run(*command)
        assert outcome.code == 2 and "the limit of" in outcome.err, str(command)[:200]
        assert len(outcome.err) < 500


def test_python(imported):
    model = duo_scale.load("duo", imported.root)
    for call in (
        lambda: model.sample(count=HUGE),
        lambda: model.sample(new_tokens=HUGE),
        lambda: model.sample(prompts=["1 " * 400_000] * 100),
        lambda: model.denoise(steps=HUGE),
        lambda: model.score("1", draws=HUGE),
        lambda: model.score_each(["1"], draws=HUGE),
        lambda: model.score_each(["1"], prompts="1 " * 10**7),
        lambda: duo_scale.evaluate("duo", draws=HUGE, root=imported.root),
    ):
        with pytest.raises(UserError, match="over the limit of"):
            call()


def test_a_record_from_before_the_limits_still_opens():
    class Stored(Record):
        FORMAT = "test"
        plan: Evaluation

    content = Stored(plan=Evaluation().model_copy(update={"samples": HUGE})).encode()
    assert Stored.decode(content, "stored").plan.samples == HUGE
