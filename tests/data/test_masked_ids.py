"""Token ids with the masks, labels, padding and separators that other tools write."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import tokenizers
from transformers import PreTrainedTokenizerFast

from tests.data.preparing import examples, prepared, refusal, write_records

INPUTS = Path(__file__).with_name("inputs")
BOS, EOS, PAD = 50255, 50256, 50254
COLUMN = "--column", "input_ids"


@pytest.fixture(scope="module")
def tokenizer(tmp_path_factory):
    """It has as many ids as GPT-2's, a BOS of its own, and a pad token with no usual name."""
    words = {f"w{id}": id for id in range(EOS + 1)}
    backend = tokenizers.Tokenizer(tokenizers.models.WordLevel(words))
    folder = tmp_path_factory.mktemp("tokenizer")
    special = {"bos_token": f"w{BOS}", "eos_token": f"w{EOS}", "pad_token": f"w{PAD}"}
    PreTrainedTokenizerFast(tokenizer_object=backend, **special).save_pretrained(folder)
    return folder


def stream(data):
    return data.read(0, data.rows)[:, 1:-1].ravel().tolist()


def containers(bench, name):
    path = INPUTS / f"{name}.jsonl"
    table = pd.DataFrame(map(json.loads, path.read_text().splitlines()))
    table.to_parquet(bench.folder / "a.parquet")
    table.to_csv(bench.folder / "a.csv")
    return path, bench.folder / "a.parquet", bench.folder / "a.csv"


def test_what_the_attention_mask_hides_is_not_learnt(bench, tokenizer):
    for path in containers(bench, "ids-masked"):
        data = prepared(bench, path, *COLUMN, tokenizer=tokenizer, length=3)
        assert stream(data) == [464, 3290, 4966, 13, EOS, 32, 3797, 44263, 994, 783, 13, EOS]


def test_the_tokenizers_own_pad_token_is_not_learnt(bench, tokenizer):
    path = write_records(bench.folder / "a.jsonl", [{"input_ids": [PAD, 1, 2, PAD], "labels": 3}])
    assert stream(prepared(bench, path, *COLUMN, tokenizer=tokenizer, length=3)) == [1, 2, EOS]


def test_tokens_with_the_ignored_label_are_the_prompt(bench, tokenizer):
    for path in containers(bench, "ids-labels"):
        data = prepared(bench, path, *COLUMN, tokenizer=tokenizer)
        assert examples(data) == [([BOS, 5376, 257, 5509, 13, EOS], [1052, 22870, 13])]


def test_each_stretch_to_learn_is_an_example(bench):
    ids = [1, 256, 2, 3, 256, 4, 5, 6, 256, 256]
    mask = [0, 0, 1, 1, 1, 0, 1, 0, 0, 0]
    records = [
        {"input_ids": ids, "labels": np.where(mask, ids, -100).tolist()},
        {"input_ids": ids, "assistant_masks": mask},
        {"input_ids": ids, "labels": [-100] * len(ids)},
    ]
    data = prepared(bench, write_records(bench.folder / "a.jsonl", records), *COLUMN)
    assert examples(data) == 2 * [([256, 1, 256], [2, 3]), ([256, 1, 256, 2, 3, 256, 4, 256], [5])]
    assert data.manifest.blank_documents == 1


def test_labels_that_hide_only_padding_leave_plain_text(bench):
    record = {"input_ids": [1, 2, 256, 256], "labels": [1, 2, -100, -100]}
    data = prepared(bench, write_records(bench.folder / "a.jsonl", [record]), *COLUMN, length=3)
    assert not data.has_pairs and stream(data) == [1, 2, 256]


def test_labels_that_are_not_the_ids_are_refused(bench):
    for labels, cause in (([2, 3, -100], "label 1 is neither"), ([7, 8], "for each of the 3 token ids")):
        path = write_records(bench.folder / "a.jsonl", [{"input_ids": [1, 2, 3], "labels": labels}])
        assert cause in refusal(bench, path, *COLUMN)


def test_bos_parts_the_documents_of_a_flat_file(bench, tokenizer):
    np.array([BOS, 1, 2, BOS, 3, EOS, BOS, 4], "<u2").tofile(bench.folder / "a.bin")
    # llm.c's layout for Llama 3: a header, then ids of 32 bits.
    np.array([20240801, 7, 7, *[0] * 253, BOS, 1, 2, BOS, 3, BOS, 4], "<u4").tofile(bench.folder / "b.bin")
    shard = prepared(bench, bench.folder / "b.bin", tokenizer=tokenizer, length=3)
    data = prepared(bench, bench.folder / "a.bin", tokenizer=tokenizer, length=3)
    assert shard.fingerprint == data.fingerprint
    assert stream(data) == [1, 2, EOS, 3, EOS, 4, EOS]
    assert (data.manifest.documents, data.manifest.blank_documents) == (3, 0)
