import gzip
import json
import os
import re
import sys
import threading
import zipfile
from concurrent.futures import Future
from contextlib import nullcontext
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from unittest import mock

import numpy as np
import psutil
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import tokenizers

from duo_scale.config.source import Source
from duo_scale.data import encoding
from duo_scale.data.encoding import Encoder, ProcessPool
from duo_scale.data.prepare import Preparation, Text, prepare
from duo_scale.data.shards import DataRef, Dataset
from duo_scale.data.tokenizer import load_pretrained, train_bpe
from duo_scale.recipes.load import load_recipe
from duo_scale.runtime.progress import ignore_progress
from duo_scale.storage.store import open_store
from tests.workbench import has_ended, isolation, sentences, settings, wait_until

TEXTS = sentences(200)


@pytest.fixture(scope="module")
def tokenizer():
    return train_bpe("bpe:270", TEXTS)


@pytest.fixture
def tokenizer_file(tokenizer, tmp_path):
    (tmp_path / "tokenizer.json").write_text(tokenizer.definition)
    return tmp_path / "tokenizer.json"


def all_rows(url):
    data = Dataset.open(open_store(str(url)), DataRef(url=str(url)))
    return data.read(0, data.rows).tolist()


def packed(texts, tokenizer, length, eos=True):
    stream = [token for ids in tokenizer.encode(texts) for token in ids + [tokenizer.eos] * eos]
    starts = range(0, len(stream) - (length - 3), length - 2)
    return [[tokenizer.bos, *stream[start : start + length - 2], tokenizer.eos] for start in starts], len(
        stream
    )


@pytest.mark.parametrize("eos", [True, False])
def test_rows_are_the_joined_documents_between_bos_and_eos(anywhere, tokenizer, tokenizer_file, eos):
    options = (
        "--out",
        anywhere.root,
        "--tokenizer",
        tokenizer_file,
        "--length",
        19,
        "--eos" if eos else "--no-eos",
    )
    result = anywhere.json("prepare", anywhere.text, *options)
    rows, tokens = packed(TEXTS, tokenizer, 19, eos)
    assert all_rows(anywhere.root) == rows
    assert (result["documents"], result["rows"], result["tokens"]) == (200, len(rows), 19 * len(rows))
    assert result["dropped_tokens"] == tokens % 17
    assert anywhere.json("prepare", anywhere.text, *options) == result
    refused = anywhere.run("prepare", anywhere.text, *options, "--length", 20)
    assert refused.code == 2 and "never overwritten" in refused.err and all_rows(anywhere.root) == rows


def test_the_fingerprint_depends_on_the_tokens_alone(bench, bucket, tokenizer_file):
    (bench.folder / "a.JSONL.gz").write_bytes(
        gzip.compress("".join(json.dumps({"Text": t}) + "\r\n" for t in TEXTS).encode())
    )
    (bench.folder / "b.csv").write_bytes(
        ("id;text\r\n" + "".join(f"7;{t}\r\n" for t in TEXTS)).encode("utf-16")
    )
    for number in range(2):
        open_store(bucket).write(f"text/{number}.txt", "\n\n".join(TEXTS[100 * number :][:100]).encode())
    (bench.folder / "other.txt").write_text("\n".join(TEXTS[::-1]))
    sources = (
        bench.text,
        bench.folder / "a.JSONL.gz",
        bench.folder / "b.csv",
        f"{bucket}/text/*.txt",
        bench.folder / "other.txt",
    )
    *same, other = (
        bench.json(
            "prepare",
            source,
            "--out",
            bench.folder / f"out{number}",
            "--tokenizer",
            tokenizer_file,
            "--length",
            9,
        )["fingerprint"]
        for number, source in enumerate(sources)
    )
    assert len(set(same)) == 1 and other not in same


def test_a_vocabulary_beyond_16_bits_and_a_tokenizer_saved_with_truncation(bench):
    from transformers import PreTrainedTokenizerFast

    backend = tokenizers.Tokenizer(
        tokenizers.models.WordLevel({f"w{n}": n for n in range(70_000)}, unk_token="w0")
    )
    backend.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    backend.enable_truncation(2)
    saved = PreTrainedTokenizerFast(tokenizer_object=backend, cls_token="w1", sep_token="w2")
    saved.save_pretrained(bench.folder / "words")
    bench.text.write_text("w69999 w65536 w65535\n")
    bench.json(
        "prepare", bench.text, "--out", bench.root, "--tokenizer", bench.folder / "words", "--length", 6
    )
    assert all_rows(bench.root) == [[1, 69999, 65536, 65535, 2, 2]]
    assert load_pretrained(str(bench.folder / "words")).size == 70_001


def test_after_any_failed_write_it_goes_on_to_the_same_rows(bench, tokenizer, monkeypatch):
    class Inline:
        def start(self, encoder):
            def submit(documents):
                encoded.extend(documents)
                future = Future()
                future.set_result(encoder(documents))
                return future

            return nullcontext((submit, 0))

    def attempt(store):
        plan = Preparation(Text([Source(url=str(bench.text))]), 10, "tiny", lambda _: tokenizer)
        return prepare(plan, store, Inline(), ignore_progress, shard_tokens=900).manifest

    monkeypatch.setattr(encoding, "_BATCH_CHARACTERS", 1500)
    encoded, whole = [], open_store(str(bench.folder / "whole"))
    expected, write = attempt(whole), type(whole).write
    assert len(expected.shards) > 5 and all_rows(whole.url) == packed(TEXTS, tokenizer, 10)[0]
    for fatal in range(2 * len(expected.shards) - 1):
        store, writes = open_store(str(bench.folder / f"failed-{fatal}")), iter(range(fatal))
        monkeypatch.setattr(encoding, "_BATCH_CHARACTERS", 1500)
        # `next` fails once the allowed writes are used up.
        failing = mock.patch.object(
            type(whole), "write", lambda *call, left=writes: (next(left), write(*call))
        )
        with failing, pytest.raises(StopIteration):
            attempt(store)
        encoded.clear()
        monkeypatch.setattr(encoding, "_BATCH_CHARACTERS", 400)
        assert attempt(store) == expected
        assert len(encoded) < 200 or fatal < 2


def test_only_a_few_batches_are_held_at_once(tokenizer, monkeypatch):
    monkeypatch.setattr(encoding, "_BATCH_CHARACTERS", 1)
    read = []
    documents = (read.append(text) or encoding.Document(text, None) for text in TEXTS)
    for done, (count, tokens) in enumerate(
        encoding.encode_in_order(documents, Encoder(tokenizer, False, 10), ProcessPool(2))
    ):
        assert (count, tokens.tolist()) == (1, tokenizer.encode([TEXTS[done]])[0]) and len(read) <= done + 7


def test_a_corrected_file_can_go_to_the_same_place(bench, tokenizer_file):
    command = "prepare", bench.text, "--out", bench.root, "--tokenizer", tokenizer_file, "--length", 9
    bench.text.write_bytes(b"good\ncaf\xe9\n")
    outcome = bench.run(*command)
    assert outcome.code == 2 and all(part in outcome.err for part in ("corpus.txt", "line 2", "--encoding"))
    bench.text.write_text("tiny")
    assert "too few for one row" in bench.run(*command).err
    bench.text.write_text("\n".join(TEXTS))
    assert bench.json(*command)["documents"] == 200


ON_A_RUNNING_CLUSTER = """
import os, subprocess, sys
from duo_scale.backends.ray.embedded import embedded_ray, scratch_folder
with scratch_folder() as folder, embedded_ray(2, 0, folder):
    import ray
    address = ray.get_runtime_context().gcs_address
    code = subprocess.run(sys.argv[1:], env={**os.environ, "RAY_ADDRESS": address}).returncode
    sys.exit(code or len(ray._private.state.jobs()) != 2)
"""


# A few thousand documents then make more batches than three workers hold at once.
IN_SMALL_BATCHES = (
    sys.executable,
    "-c",
    "from duo_scale.cli.main import main; from duo_scale.data import encoding\n"
    "encoding._BATCH_CHARACTERS = 50_000; main()",
)


@pytest.mark.slow
def test_processes_a_kill_and_ray_tasks_all_give_the_same_rows(bench, tokenizer, tokenizer_file, monkeypatch):
    texts = TEXTS * 40
    bench.text.write_text("\n".join(texts))

    def command(out, *more):
        return (
            "prepare",
            bench.text,
            "--out",
            out,
            "--tokenizer",
            tokenizer_file,
            "--length",
            64,
            "--json",
            *more,
        )

    doomed = bench.start(*command("killed", "--workers", 3), prefix=IN_SMALL_BATCHES)
    children = wait_until(lambda: len(found := psutil.Process(doomed.pid).children()) > 3 and found)
    doomed.kill()
    wait_until(lambda: all(map(has_ended, children)))
    monkeypatch.setattr(encoding, "_BATCH_CHARACTERS", 50_000)
    monkeypatch.chdir(bench.folder)
    outcomes = [
        bench.run(*command("killed", "--workers", 3)),
        bench.run(*command("one", "--workers", 1)),
        bench.finish(
            bench.start(
                *command("ray", "--on", "ray"),
                prefix=(*isolation(), sys.executable, "-c", ON_A_RUNNING_CLUSTER, *IN_SMALL_BATCHES),
            )
        ),
    ]
    assert [outcome.code for outcome in outcomes] == [0, 0, 0], outcomes
    assert len({json.loads(outcome.out)["fingerprint"] for outcome in outcomes}) == 1
    assert np.array_equal(all_rows(bench.folder / "killed"), packed(texts, tokenizer, 64)[0])


def hub_layout(folder, config, splits):
    (folder / config).mkdir(parents=True)
    files = ""
    for split, parts in splits.items():
        files += f"  - {{split: {split}, path: '{config}/{split}-*'}}\n"
        for number, texts in enumerate(parts):
            name = f"{config}/{split}-{number:05d}-of-{len(parts):05d}.parquet"
            pq.write_table(pa.table({"text": texts}), folder / name)
    (folder / "README.md").write_text(f"---\nconfigs:\n- config_name: {config}\n  data_files:\n{files}---\n")
    return f"hub:{folder}"


@pytest.fixture
def web(tmp_path):
    class Quiet(SimpleHTTPRequestHandler):
        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), partial(Quiet, directory=tmp_path)) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


@pytest.mark.slow
def test_the_papers_recipes_on_stand_ins_with_the_real_layouts(bench, web, tokenizer, tokenizer_file):
    folder, spaced = bench.folder, ["it is well @-@ known , he said . \n", "", "and ( so ) on . \n"] * 4
    news = hub_layout(folder / "news", "default", {"train": [TEXTS[:5]], "test": [TEXTS[5:9]]})
    (folder / "ptb.valid.txt").write_text(" the <unk> did n't pay $ N billion \n" * 3)
    (folder / "lambada_test.jsonl").write_text((json.dumps({"text": " “Hi,” it’s me. "}) + "\n") * 3)
    for name in ("pubmed", "arxiv"):
        with zipfile.ZipFile(folder / f"{name}.zip", "w") as archive:
            archive.writestr(f"{name}-dataset/train.txt", "not this")
            archive.writestr(
                f"{name}-dataset/val.txt", json.dumps({"article_text": ["we ( i ) show it .", "$ 5 / day"]})
            )
    stand_ins = {
        "ptb": (f"{web}/ptb.valid.txt", 3, ["the ? didn't pay $1 billion"] * 3),
        "wikitext": (
            hub_layout(folder / "wiki", "wikitext-103-raw-v1", {"train": [TEXTS], "validation": [spaced]}),
            12,
            ["it is well-known, he said.\n", "and (so) on.\n"] * 4,
        ),
        "lm1b": (
            hub_layout(
                folder / "lm1b", "default", {"train": [TEXTS], "test": [["He didn 't pay $ 5 ."] * 3]}
            ),
            3,
            ["He didn't pay $5."] * 3,
        ),
        "lambada": (f"{web}/lambada_test.jsonl", 3, ['\n"Hi," it’s me.'] * 3),
        "ag-news": (news, 4, TEXTS[5:9]),
        "pubmed": (f"{web}/pubmed.zip", 1, ["we (i) show it .\n$5/day"]),
        "arxiv": (f"{web}/arxiv.zip", 1, ["we (i) show it .\n$5/day"]),
    }
    assert list(stand_ins) == list(load_recipe("owt").evaluate.zero_shot)
    small = settings(data__tokenizer=tokenizer_file, data__length=8)
    owt = settings(
        data__train__url=hub_layout(folder / "owt", "plain_text", {"train": [TEXTS[:90], TEXTS[90:]]}),
        data__hold_out=30,
    )
    for name, (url, rows, _) in stand_ins.items():
        owt += ["--set", f"evaluate.zero_shot.{name}={{url: '{url}', expected_records: {rows}}}"]
    lm1b = settings(
        data__train=f"{{url: '{stand_ins['lm1b'][0]}', expected_records: 200}}",
        data__validation=f"{{url: '{stand_ins['lm1b'][0]}', expected_records: 3}}",
    )
    expected = {
        "owt": {"train": TEXTS[:170], "validation": TEXTS[170:]}
        | {f"zero_shot.{name}": texts for name, (_, _, texts) in stand_ins.items()},
        "lm1b": {"train": TEXTS, "validation": stand_ins["lm1b"][2]},
    }
    for recipe, changes in (("owt", owt), ("lm1b", lm1b)):
        process = bench.start(
            "prepare",
            "--recipe",
            recipe,
            "--json",
            *small,
            *changes,
            HF_HUB_OFFLINE="1",
            HF_HOME=str(folder / "hf"),
        )
        outcome = bench.finish(process)
        assert outcome.code == 0, outcome.err
        prepared = json.loads(outcome.out)
        assert list(prepared) == list(expected[recipe]), outcome.err
        for name, texts in expected[recipe].items():
            assert (
                all_rows(prepared[name]["url"]) == packed(texts, tokenizer, 8, not name.startswith("zero"))[0]
            ), name


def test_reproduce_scores_the_zero_shot_sets_it_can_get(bench):
    other = bench.folder / "other.txt"
    other.write_text("\n".join(sentences(20, seed=5)))
    sets = settings(distill="null", evaluate__zero_shot=f"{{here: {other}, gone: {other}.gz}}")
    refused = bench.run("reproduce", bench.recipe, "--on", "local", *sets)
    assert refused.code == 2 and "evaluate.zero_shot.gone" in refused.err and not bench.registry.names()
    bench.train("--until", 1)
    outcome = bench.run("reproduce", bench.recipe, "--on", "local", *sets)
    assert outcome.code == 0 and "Leaving out the zero-shot set gone" in outcome.err
    score = bench.json("evaluate", "tiny", "--data", other, "--no-eos")
    page = bench.registry.root.read("report.html").decode()
    row = f" {other.name}, no EOS between documents paper float32 {score['nll']:.3f}"
    assert row in " ".join(re.sub("<[^>]*>", " ", page).split())


def test_the_papers_recipes_download_nothing_without_a_gpu(bench):
    with (
        mock.patch("torch.cuda.is_available", return_value=False),
        mock.patch.object(Text, "read", side_effect=AssertionError),
        mock.patch("duo_scale.data.tokenizer.load_pretrained", side_effect=AssertionError),
        mock.patch("socket.getaddrinfo", side_effect=AssertionError) as look_up,
    ):
        outcome = bench.run("reproduce", "owt")
    assert outcome.code == 2 and "no GPU" in outcome.err and not os.path.exists(bench.root)
    assert not look_up.called
