import gzip

import pytest

from duo_scale.data.sources.records import LONGEST_WHOLE
from tests.data.sources.reading import INPUTS, corpus, refusal, texts, write

FASTA = (INPUTS / "proteins.fasta").read_text()
PROTEINS = ["MKTAYIAKQRQISFVKSHFSRQLEERLGLIEVQAPILSRVG", "MGSSHHHHHHSSGLVPRGSH"]


def test_a_document_is_a_whole_sequence_without_its_header(tmp_path):
    assert texts(INPUTS / "proteins.fasta") == PROTEINS
    untidy = "; a comment\n\n>empty\n" + FASTA.replace("\n", " \r\n\r\n")
    assert texts(write(tmp_path / "a.FAA.gz", gzip.compress(untidy.encode())), expected_records=3) == PROTEINS


def test_fasta_that_is_named_like_text_is_refused(tmp_path):
    path = write(tmp_path / "a.txt", FASTA)
    assert "--format fasta" in refusal(path)
    assert texts(path, format="fasta") == PROTEINS


def test_broken_fasta_names_its_line(tmp_path):
    assert "line 2: a FASTA file starts with a header" in refusal(write(tmp_path / "a.fa", "\nACGT\n"))
    assert "line 5: a `>` stands inside" in refusal(write(tmp_path / "a.fa", FASTA.rstrip() + FASTA))


@pytest.mark.parametrize("ending", ["", "\n"])
def test_a_chromosome_is_one_document_in_pieces(tmp_path, ending):
    lines = ["ACgtN" * 16] * 40_000
    *pieces, last = corpus(write(tmp_path / "a.fna", f">one\n{ending.join(lines)}\n>two\nGG"))
    assert "".join(piece.text for piece in pieces) == "".join(lines)
    assert max(len(piece.text) for piece in pieces) <= LONGEST_WHOLE
    assert (sum(piece.is_last for piece in pieces), last.text) == (1, "GG")
