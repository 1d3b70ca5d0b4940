import math
import random

import pytest
import tokenizers

from duo_scale.config.source import Source
from duo_scale.data.encoding import ProcessPool
from duo_scale.data.prepare import Preparation, Text, named_tokenizer, prepare
from duo_scale.data.shards import Dataset
from duo_scale.data.sources import decoding, documents
from duo_scale.data.tokenizer import Tokenizer, load_pretrained, train_bpe
from duo_scale.runtime.progress import ignore_progress
from duo_scale.storage.store import open_store
from tests.data.preparing import kill_at_shard, prepared, refusal
from tests.data.sources.reading import corpus, write
from tests.workbench import sentences, settings


@pytest.fixture
def small_pieces(monkeypatch):
    for module in (decoding, documents):
        monkeypatch.setattr(module, "LONGEST_WHOLE", 400)
    monkeypatch.setattr(documents, "_PIECE", 100)


def test_a_byte_is_its_own_id_and_a_stray_character_is_refused(bench):
    text, of_bytes = "a b\tü€😀\n\x7f\xad", load_pretrained("bytes")
    assert of_bytes.encode([text]) == [list(text.encode())] and of_bytes.decode(list(text.encode())) == text
    dna = load_pretrained("chars:TGCA")
    assert (dna.encode(["GATC"]), dna.decode([2, 0, 3]), dna.size) == ([[2, 0, 3, 1]], "GAT", 5)
    assert "cannot encode 'N'" in refusal(
        bench, write(bench.folder / "a.txt", "ACGT" * 20 + "N"), tokenizer="chars:ACGT"
    )
    assert prepared(bench, bench.folder / "a.txt", tokenizer="chars").manifest.tokenizer.size == 6


def sentencepiece_like():
    backend = tokenizers.Tokenizer(tokenizers.models.BPE())
    backend.normalizer = tokenizers.normalizers.Sequence(
        [tokenizers.normalizers.Prepend("▁"), tokenizers.normalizers.Replace(" ", "▁")]
    )
    backend.pre_tokenizer = tokenizers.pre_tokenizers.Split("▁", "merged_with_next")
    backend.train_from_iterator(
        sentences(50), tokenizers.trainers.BpeTrainer(vocab_size=60, special_tokens=["</s>"])
    )
    return Tokenizer("pieces", backend.to_str(), 0, 0)


@pytest.mark.parametrize("make", [sentencepiece_like, lambda: train_bpe("bpe:290", sentences(50))])
@pytest.mark.parametrize("size", [399, 400, 401, 800, 5000])
def test_long_lines_give_the_tokens_that_they_would_whole(tmp_path, small_pieces, make, size):
    tokenizer, line = make(), " ".join(sentences(200))[:size]
    path = write(tmp_path / "a.txt", f"{line}\r\n\r\n{line}")
    plan = Preparation(Text([Source(url=str(path))]), 3, "any", lambda _: tokenizer)
    data = prepare(plan, open_store(str(tmp_path / "out")), ProcessPool(1), ignore_progress)
    assert data.read(0, data.rows)[:, 1].tolist() == [*tokenizer.encode([line])[0], tokenizer.eos] * 2
    assert (data.manifest.documents, data.manifest.blank_documents) == (2, 1)


def test_a_line_of_any_length_is_read_in_pieces(tmp_path):
    sizes = [len(piece.text) for piece in corpus(write(tmp_path / "text8", "word " * 4_000_000))]
    assert sum(sizes) == 20_000_000 and max(sizes) <= 2**20


def test_packing_one_long_line_resumes_after_a_kill(tmp_path, small_pieces, monkeypatch):
    monkeypatch.setattr("duo_scale.data.encoding._BATCH_CHARACTERS", 300)
    monkeypatch.setattr("duo_scale.data.encoding._FEW_BATCHES", 1000)
    path = write(tmp_path / "a.txt", " ".join(sentences(100)))

    def run(out):
        plan = Preparation(Text([Source(url=str(path))]), 12, *named_tokenizer("chars"), side=("train", 0.1))
        return prepare(plan, open_store(str(tmp_path / out)), ProcessPool(1), ignore_progress, 600)

    whole = run("whole")
    kill_at_shard(monkeypatch, run, tmp_path / "killed", 5)
    assert run("killed").manifest == whole.manifest


@pytest.mark.parametrize("kind, vocabulary", [("ar", "chars"), ("ar", "bytes"), ("duo", "chars")])
def test_one_line_is_held_out_by_its_end_and_scored_in_bits_per_character(
    bench, small_pieces, kind, vocabulary
):
    line = "".join(random.Random(0).choices("àçğť", k=3000))
    chosen = settings(
        data__train=write(bench.folder / "dna", line), data__tokenizer=vocabulary, objective__kind=kind
    )
    bench.train(*chosen, *settings(train__lr=1e-12))
    run = bench.registry.get("tiny")
    parts = [
        Dataset.open(bench.registry.root, pin.ref)
        for pin in (run.record.train_data, run.record.validation_data)
    ]
    decoded = [run.tokenizer().decode(each.read(0, each.rows)[:, 1:-1].ravel().tolist()) for each in parts]
    assert decoded == [line[:2700], line[2700:]]
    # An untrained network guesses uniformly, at each token that it predicts in a row of 12.
    size, characters = (5, 10) if vocabulary == "chars" else (257, 5)
    bits = math.log2(size) * (11 if kind == "ar" else 12) / characters
    scored = bench.json("evaluate", "tiny", "--on", "local")
    assert scored["bits_per_character"] == pytest.approx(
        bits * (1 if kind == "ar" else scored["nll"] / math.log(5))
    )
