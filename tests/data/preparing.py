"""Preparing data in this process, shared by these tests."""

import itertools
import json

import pytest

from duo_scale.data.shards import DataRef, Dataset
from duo_scale.storage.store import open_store

_NUMBERS = itertools.count()


def arguments(bench, source, *options, tokenizer="bytes", length=16):
    out = bench.folder / f"prepared-{next(_NUMBERS)}"
    return "prepare", source, *options, "--out", out, "--tokenizer", tokenizer, "--length", length


def prepared(bench, *given, **named):
    return opened(bench.json(*arguments(bench, *given, **named))["url"])


def opened(url):
    return Dataset.open(open_store(url), DataRef(url=url))


def examples(data):
    """Each row's given tokens, from BOS on, and its response without EOS."""
    eos = data.manifest.tokenizer.eos
    rows = data.read(0, data.rows)
    return [((~row[row < 0]).tolist(), row[(row >= 0) & (row != eos)].tolist()) for row in rows]


def refusal(bench, *given, **named):
    outcome = bench.run(*arguments(bench, *given, **named))
    assert outcome.code == 2
    return outcome.err


def kill_at_shard(monkeypatch, prepare_into, out, number):
    """Ends `prepare_into(out)` as it is about to write that shard."""
    store = type(open_store(str(out)))
    original = store.write

    def dying(self, name, content):
        if name.endswith(f"{number:05d}.bin"):
            raise KeyboardInterrupt
        original(self, name, content)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(store, "write", dying)
        prepare_into(out)
    assert list(out.glob("*/bookmark.json"))


def write_records(path, records):
    path.write_text("".join(json.dumps(each) + "\n" for each in records))
    return path
