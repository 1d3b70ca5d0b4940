"""A component gets its key, and nothing that is stored or shown holds it."""

import os
from pathlib import Path
from unittest import mock

import pytest

from duo_scale.config.choice import Choice
from duo_scale.config.recipe import Cadence, Recipe
from duo_scale.config.secrets import with_secrets
from tests.workbench import settings

KEY = "k3y-of-the-tracker"
TRACKER = """
import pathlib
from duo_scale import ext

@ext.register("tracker")
class Tracker(ext.Callback):
    api_key: str
    file: str

    def on_log(self, run, row):
        pathlib.Path(self.file).write_text(self.api_key)
        raise PermissionError(f"the server refused {self.api_key}")
"""


@pytest.fixture(autouse=True)
def own_environment():
    with mock.patch.dict(os.environ):
        yield


@pytest.mark.parametrize("given", [KEY, "env:TRACKER_LOGIN"])
def test_a_callback_gets_its_key_and_the_root_does_not(bench, given):
    (plugin := bench.folder / "tracker.py").write_text(TRACKER)
    seen = bench.folder / "seen"
    callbacks = f"[{{kind: tracker, api_key: {given}, file: {seen}}}]"
    chosen = settings(plugins=f"[{plugin}]", cadence__callbacks=callbacks, train__steps=2)
    command = "train", bench.recipe, "--on", "local", *chosen
    if given != KEY:
        assert "env:TRACKER_LOGIN, and that variable is not set" in bench.run(*command).err
        os.environ["TRACKER_LOGIN"] = KEY
    trained = bench.run(*command)
    assert trained.code == 0 and seen.read_text() == KEY and "the server refused [secret]" in trained.err
    others = [bench.run("report"), bench.run("logs"), bench.run("registry", "show", "tiny", "--json")]
    assert not any(outcome.code or KEY in outcome.out + outcome.err for outcome in (trained, *others))
    files = [path for path in Path(bench.root).rglob("*") if path.is_file()]
    assert [path for path in files if KEY.encode() in path.read_bytes()] == []


@pytest.mark.parametrize(
    "given",
    [
        {"apiKey": "x"},
        {"hf_token": "hf_abc"},
        {"password": "hunter2"},
        {"token": "xoxb-1234-abcdef"},
        {"keys": ["0123456789abcdef"]},
        {"credentials": {"user": "me", "pass": "hunter2"}},
        {"auth": ["me", "hunter2"]},
        {"server": "https://me:hunter2@tracker.example/"},
    ],
)
def test_a_secret_is_known_by_its_name_or_its_value(given):
    (choice,) = Cadence(callbacks=[{"kind": "any", **given}]).callbacks
    assert "env:DUO_SCALE_SECRET_" in choice.model_dump_json() and with_secrets(choice.settings) == given
    assert "hunter2" not in choice.model_dump_json()


def test_a_password_of_digits_is_a_secret():
    choice = Choice(kind="any", password=12345678)
    assert "12345678" not in choice.model_dump_json()
    assert with_secrets(choice.settings) == {"password": "12345678"}


def test_a_doubtful_setting_that_could_change_a_result_is_refused():
    with pytest.raises(ValueError, match="cache_key looks like a secret") as refusal:
        Choice(kind="any", cache_key="fedcba9876543210")
    assert "fedcba9876543210" not in str(refusal.value)


def test_the_settings_of_a_language_model_are_not_taken_for_secrets():
    given = {"mask_token": "[MASK]", "stop_token": "<|end_of_text|>", "token": "the", "key": "validation_nll"}
    given |= {"sort_key": "low-confidence", "layer_key": "blocks.0.attn", "pad_token": "reserved_token_0"}
    assert Choice(kind="any", **given).settings == given


def test_every_place_in_a_recipe_keeps_its_own_secret():
    recipe = Recipe.model_validate(
        {
            "name": "run",
            "data": {"train": "a.txt", "tokenizer": "bytes", "length": 8},
            "model": {"kind": "mine", "hf_token": "hush-0"},
            "cadence": {"callbacks": [{"kind": "tracker", "api_key": f"hush-{n}"} for n in (1, 2)]},
            "variations": {"other": {"model": {"hf_token": "hush-3"}}},
            "sweep": {"space": {"model.hf_token": {"values": ["hush-4"]}}},
        }
    )
    assert "hush" not in recipe.model_dump_json()
    assert [with_secrets(each.settings)["api_key"] for each in recipe.cadence.callbacks] == [
        "hush-1",
        "hush-2",
    ]
