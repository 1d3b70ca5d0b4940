"""What is fetched, and what a failing server or a full disk leads to, through the real clients."""

import itertools
import os
import shutil
import socket
import time
from unittest import mock

import datasets
import huggingface_hub
import pytest
import transformers

from duo_scale.data.tokenizer import load_pretrained, train_bpe
from duo_scale.errors import DownloadError, SourceMissingError, StoreError, UserError
from duo_scale.evaluation.hf_model import copy_model
from duo_scale.storage.store import open_store
from duo_scale.tools.convert.fetch import fetched
from tests.data.sources.hub_server import Hub
from tests.data.sources.reading import corpus, refusal, texts, write
from tests.data.sources.test_arrow import write_parquet
from tests.tools.convert.files import DUO

SET = "hub:org/set"
ROWS = {"train": ["a", "b", "c", "d"], "test": ["e", "f"], "validation": ["g"]}
CARD = """---
dataset_info:
  features: [{name: text, dtype: string}]
  splits:
  - {name: train, num_examples: 4}
  - {name: test, num_examples: 2}
  - {name: validation, num_examples: 1}
configs:
- config_name: default
  data_files:
  - {split: train, path: data/train-*}
  - {split: test, path: data/test-*}
  - {split: validation, path: data/validation-*}
---
"""


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """The libraries read their settings on import, so these replace them. Nobody waits."""
    write(tmp_path / "org/set/README.md", CARD)
    for split, rows in ROWS.items():
        write_parquet(tmp_path / f"org/set/data/{split}-0.parquet", text=rows)
    with Hub(tmp_path) as server:
        files = "{repo_id}/resolve/{revision}/{filename}"
        for module, settings in {
            huggingface_hub.constants: {
                "ENDPOINT": server.url,
                "HUGGINGFACE_CO_URL_TEMPLATE": f"{server.url}/{files}",
                "HF_HUB_CACHE": str(tmp_path / "cache/hub"),
                "HF_HUB_OFFLINE": False,
                "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
            },
            huggingface_hub.hf_api.api: {"endpoint": server.url},
            datasets.config: {
                "HF_ENDPOINT": server.url,
                "HF_DATASETS_CACHE": tmp_path / "cache/datasets",
                "DOWNLOADED_DATASETS_PATH": tmp_path / "cache/datasets/downloads",
                "HF_HUB_OFFLINE": False,
                # These two would go to other hosts.
                "HF_UPDATE_DOWNLOAD_COUNTS": False,
                "USE_PARQUET_EXPORT": False,
            },
        }.items():
            for name, value in settings.items():
                monkeypatch.setattr(module, name, value)
        # Old clients keep a copy.
        copy = "huggingface_hub.file_download.HUGGINGFACE_CO_URL_TEMPLATE"
        monkeypatch.setattr(copy, f"{server.url}/{files}", raising=False)
        # transformers keeps a client, with the address that it was first used with.
        monkeypatch.setattr("transformers.utils.hub._hf_api", None, raising=False)
        # A request for another host ends here too, and is refused.
        monkeypatch.setenv("https_proxy", server.url)
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.setattr(time, "sleep", lambda _: None)
        # Newer clients read the proxy once for each session.
        new_session = getattr(huggingface_hub, "close_session", lambda: None)
        new_session()
        yield server
        new_session()
        server.shutdown()


def splits_fetched(hub):
    return {name.partition("-")[0] for name in hub.fetched if name.endswith(".parquet")}


@pytest.mark.parametrize(
    ("options", "rows", "splits"),
    [
        ({"split": "test"}, "ef", {"test"}),
        ({"split": "test", "limit": 1}, "e", {"test"}),
        ({"split": "train[:50%]"}, "ab", {"train"}),
        ({"split": "validation+train[-1:]+train[:1]"}, "gda", {"train", "validation"}),
        ({"split": "all"}, "abcdefg", set(ROWS)),
    ],
)
@pytest.mark.parametrize("has_card", [True, False])
def test_only_the_named_splits_are_fetched(hub, options, rows, splits, has_card):
    if not has_card:
        (hub.folder / "org/set/README.md").unlink()
    read = texts(SET, **options)
    assert splits_fetched(hub) == splits
    assert sorted(read) == sorted(rows)
    # The usual cache is left fit for other programs, which get the same rows.
    assert datasets.load_dataset("org/set").keys() == ROWS.keys()
    assert list(datasets.load_dataset("org/set", split=options["split"])["text"])[: len(read)] == read
    assert corpus(SET, **options).signature() == [{"url": SET, **options}]


@pytest.mark.parametrize("split", [None, "dev", "test+dev[:1]"])
def test_a_wrong_split_costs_no_download(hub, split):
    assert "has the splits 'train', 'test', 'validation'" in refusal(SET, split=split)
    assert not splits_fetched(hub)


def test_a_split_is_still_checked_against_the_card(hub):
    write_parquet(hub.folder / "org/set/data/test-0.parquet", text=["e"])
    assert "num_examples=2" in refusal(SET, split="test")


@pytest.mark.parametrize("whole", [True, False])
def test_what_is_cached_is_read_offline(hub, monkeypatch, whole):
    datasets.load_dataset("org/set") if whole else texts(SET, split="test")
    for module in (huggingface_hub.constants, datasets.config):
        monkeypatch.setattr(module, "HF_HUB_OFFLINE", True)
    assert texts(SET, split="test[1:]") == ["f"]
    assert texts(SET, split="test", limit=1) == ["e"]


def test_a_changed_folder_is_read_afresh(hub):
    folder = hub.folder / "org/set"
    assert texts(f"hub:{folder}", split="test") == ["e", "f"]
    write_parquet(folder / "data/test-0.parquet", text=["x", "y"])
    assert texts(f"hub:{folder}", split="test") == ["x", "y"]


@pytest.mark.parametrize("limit", [None, 2])
@pytest.mark.parametrize(
    ("asked", "fault", "words"),
    [
        ("/api/", 429, "limiting the rate"),
        ("README", 503, "HTTP 503"),
        ("GET .*parquet", 429, "limiting the rate"),
        ("GET .*parquet", 502, "HTTP 502"),
        ("GET .*parquet", "cut", "the connection broke"),
    ],
)
def test_an_outage_is_waited_out_or_named(hub, monkeypatch, asked, fault, words, limit):
    monkeypatch.setattr("duo_scale.data.downloads.PAUSES", [1, 1])
    monkeypatch.setattr(datasets.config, "STREAMING_READ_MAX_RETRIES", 1)
    hub.faults[asked] = itertools.repeat(fault)
    with pytest.raises(DownloadError, match=words) as caught:
        texts(SET, split="test", limit=limit)
    assert "--split" not in str(caught.value)
    # It ends only once the libraries' own retries are used up.
    with mock.patch("duo_scale.data.downloads.log.warning", lambda *_: hub.faults.clear()):
        assert texts(SET, split="test", limit=limit) == ["e", "f"]


def test_a_missing_data_set_is_not_waited_for(hub, caplog):
    with pytest.raises(SourceMissingError, match="Check the id"):
        texts("hub:org/other", split="test")
    assert "Trying again" not in caplog.text


def test_a_server_that_is_not_there_is_soon_given_up(hub):
    with socket.socket() as closed, pytest.raises(DownloadError, match=r"cannot be reached.*tried 3 times"):
        closed.bind(("127.0.0.1", 0))
        with mock.patch("datasets.config.HF_ENDPOINT", f"http://127.0.0.1:{closed.getsockname()[1]}"):
            texts(SET)


def test_a_full_disk_is_named(hub):
    texts(SET, split="test")
    cache = hub.folder / "cache"
    (prepared,) = cache.glob("datasets/**/set-test.arrow")
    shutil.rmtree(prepared.parent)
    # Every write to this device fails as on a full disk.
    unfinished = prepared.parent.with_name(f"{prepared.parent.name}.incomplete")
    unfinished.mkdir()
    os.symlink("/dev/full", unfinished / "set-test-00000-00000-of-NNNNN.arrow")
    message = refusal(SET, split="test")
    assert f"the disk that holds {cache}" in message and "HF_HOME" in message and "--split" not in message
    assert texts(SET, split="test") == ["e", "f"]


def fetch_a_judge(hub):
    copy_model("org/judge", open_store(str(hub.folder / "store")))
    return (hub.folder / "store/weights-0.safetensors").exists()


def fetch_an_import(hub):
    with fetched("org/duo") as folder:
        return (folder / "model.safetensors").exists()


def fetch_a_tokenizer(hub):
    return load_pretrained("org/judge", add_padding=False).size == 257


@pytest.mark.parametrize(
    ("fetch", "asked"),
    [
        (fetch_a_tokenizer, "."),
        (fetch_a_tokenizer, "tokenizer.json"),
        (fetch_a_tokenizer, "tokenizer_config.json"),
        (fetch_a_judge, "."),
        (fetch_a_judge, "HEAD .*safetensors"),
        (fetch_a_judge, "GET .*safetensors"),
        (fetch_an_import, "safetensors"),
    ],
)
def test_models_wait_out_a_rate_limit(hub, monkeypatch, fetch, asked):
    shutil.copytree(DUO, hub.folder / "org/duo")
    judge = hub.folder / "org/judge"
    config = transformers.GPT2Config(vocab_size=257, n_embd=8, n_layer=1, n_head=1, n_positions=8)
    transformers.GPT2LMHeadModel(config).save_pretrained(judge)
    file = write(judge / "tokenizer.json", train_bpe("bpe:257", ["a"]).definition)
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_file=str(file), eos_token="<|endoftext|>")
    tokenizer.save_pretrained(judge)

    monkeypatch.setattr("duo_scale.data.downloads.PAUSES", [1])
    hub.faults[asked] = itertools.repeat(429)
    with pytest.raises(UserError, match="limiting the rate"):
        fetch(hub)
    with mock.patch("duo_scale.data.downloads.log.warning", lambda *_: hub.faults.clear()):
        assert fetch(hub)


def fetch_a_data_set(hub):
    return texts(SET, split="test") == ["e", "f"]


@pytest.mark.parametrize("fetch", [fetch_a_data_set, fetch_an_import])
@pytest.mark.parametrize(
    ("fault", "words"),
    [(503, "Xet.* is failing.*503.* tried 4 times"), (403, "Xet.* refuses.*403.* tried 3 times")],
)
def test_a_failure_in_xet_is_tried_again(hub, monkeypatch, fetch, fault, words):
    hf_xet = pytest.importorskip("hf_xet")
    shutil.copytree(DUO, hub.folder / "org/duo")
    # Xet's client takes minutes over its own retries, and reads its settings once for each session.
    monkeypatch.setenv("HF_XET_CLIENT_RETRY_MAX_ATTEMPTS", "1")
    monkeypatch.setenv("HF_XET_CLIENT_RETRY_BASE_DELAY", "1ms")
    monkeypatch.setattr("huggingface_hub.utils._xet.get_xet_session", hf_xet.XetSession)
    monkeypatch.setenv("HF_XET_CACHE", str(hub.folder / "cache/xet"))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_DISABLE_XET", False, raising=False)
    monkeypatch.setattr("duo_scale.data.downloads.PAUSES", [1, 1, 1])
    hub.in_xet = (".parquet", ".safetensors")
    hub.faults["/reconstructions/"] = itertools.repeat(fault)
    with pytest.raises(UserError, match=f"{words}.* HF_HUB_DISABLE_XET"):
        fetch(hub)
    # This server has no chunks for Xet, so the next attempt is given the plain file.
    with mock.patch("duo_scale.data.downloads.log.warning", lambda *_: setattr(hub, "in_xet", None)):
        assert fetch(hub)
    assert hub.in_xet is None


@pytest.mark.parametrize("name", ["a.txt", "a.parquet"])
def test_a_web_file_goes_on_where_it_broke(hub, name):
    rows = [f"row {number}" for number in range(20_000)]
    write(hub.folder / "org/set/a.txt", "\n".join(rows))
    write_parquet(hub.folder / "org/set/a.parquet", text=rows)
    url = f"{hub.url}/org/set/resolve/main/{name}"
    hub.faults = {"HEAD": iter([429, 429]), "GET": iter([429, 503, "cut", None, "cut", 502, "cut"])}
    assert texts(url) == rows

    hub.faults = {"GET": itertools.repeat(429)}
    with pytest.raises(StoreError, match="limiting the rate"):
        texts(url)


def test_two_versions_of_a_web_file_are_not_joined(hub):
    file = write(hub.folder / "org/set/a.txt", "old\n" * 500_000)
    hub.faults["GET"] = iter(["cut"])
    with (
        mock.patch("duo_scale.data.downloads.log.warning", lambda *_: write(file, "new\n" * 500_000)),
        pytest.raises(StoreError, match="changed while it was read"),
    ):
        texts(f"{hub.url}/org/set/resolve/main/a.txt")
