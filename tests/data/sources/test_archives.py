import bz2
import gzip
import lzma
import random
import tarfile
import tracemalloc
import zipfile

import pytest
import zstandard

from duo_scale.data.sources.errors import MAX_CHARACTERS
from tests.data.sources.reading import corpus, refusal, texts, write

COMPRESSORS = {"gz": gzip.compress, "bz2": bz2.compress, "xz": lzma.compress, "zst": zstandard.compress}
LINES = [random.Random(seed).randbytes(20).hex() for seed in range(2000)]
TEXT = "".join(line + "\n" for line in LINES).encode()


def write_zip(path, members):
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in members.items():
            archive.writestr(name, content)
    return path


@pytest.mark.parametrize("suffix", COMPRESSORS)
def test_every_frame_is_read(tmp_path, suffix):
    frames = b"".join(map(COMPRESSORS[suffix], [TEXT[:1001], b"", TEXT[1001:]]))
    assert texts(write(tmp_path / f"a.TXT.{suffix.upper()}", frames)) == LINES
    assert texts(write(tmp_path / "misnamed.txt", frames)) == LINES
    assert texts(write(tmp_path / f"unpacked.txt.{suffix}", TEXT)) == LINES


@pytest.mark.parametrize("suffix", COMPRESSORS)
@pytest.mark.parametrize("zeros", [1, 4, 200_000])
def test_zeros_after_a_frame_never_hide_the_next(tmp_path, suffix, zeros):
    frames = b"".join(COMPRESSORS[suffix](part) + bytes(zeros) for part in (TEXT[:1001], TEXT[1001:]))
    path = write(tmp_path / f"a.txt.{suffix}", frames)
    if suffix == "gz":
        assert texts(path) == LINES
    else:
        assert "damaged or truncated" in refusal(path)
    assert "damaged or truncated" in refusal(write(path, frames + b"junk"))


@pytest.mark.parametrize("suffix", COMPRESSORS)
@pytest.mark.parametrize("size", [100, 2**16])
def test_a_damaged_last_frame_is_refused_however_short(tmp_path, suffix, size):
    packed = COMPRESSORS[suffix](TEXT[:size]) + b"?" + COMPRESSORS[suffix](b"last")[1:]
    assert "damaged or truncated" in refusal(write(tmp_path / f"a.txt.{suffix}", packed))


@pytest.mark.parametrize("suffix", COMPRESSORS)
def test_truncation_and_damage_are_refused(tmp_path, suffix):
    packed = COMPRESSORS[suffix](TEXT)
    for broken in (b"", packed[:20], packed[:-1], packed + packed[:2], packed + b"junk" + packed[4:]):
        assert "damaged or truncated" in refusal(write(tmp_path / f"a.txt.{suffix}", broken))


@pytest.mark.parametrize("suffix", COMPRESSORS)
def test_a_bomb_is_refused_before_its_first_document(tmp_path, suffix):
    mebibyte = COMPRESSORS[suffix](b"a\n" * 2**19)
    path = write(tmp_path / f"a.txt.{suffix}", mebibyte * 2048)
    assert "limit of 200 times its size" in refusal(path, limit=1)
    assert "limit of 200 times" in refusal(write_zip(tmp_path / "a.zip", {path.name: mebibyte * 99}), limit=1)
    assert texts(write(path, mebibyte * 2), limit=1) == ["a"]


def test_a_zip_is_measured_over_all_its_members(tmp_path):
    path = write_zip(tmp_path / "a.zip", {f"{number}.txt": b"a\n" * 2**19 for number in range(65)})
    assert "limit of 200 times its size" in refusal(path, limit=1)
    assert texts(path, member="1.txt", limit=1) == ["a"]


def test_much_ordinary_text_is_no_bomb(tmp_path):
    line = random.Random(0).randbytes(2**19).hex().encode() + b"\n"
    assert sum(1 for _ in corpus(write(tmp_path / "a.txt.zst", zstandard.compress(line) * 70))) == 70


def test_zstandard_with_a_long_window_and_a_skippable_frame(tmp_path):
    parameters = zstandard.ZstdCompressionParameters(window_log=28, hash_log=10, chain_log=10)
    packer = zstandard.ZstdCompressor(compression_params=parameters).compressobj()
    packed = b"\x50\x2a\x4d\x18\x01\0\0\0x" + packer.compress(TEXT) + packer.flush()
    assert texts(write(tmp_path / "a.txt.zst", packed)) == LINES


def test_zip_members(tmp_path):
    members = {
        "d/val.txt": '{"article_text": ["a", "b"]}\n',
        "d/b.csv": "text\nsecond\n",
        "d/a [1].txt.gz": gzip.compress(b"first"),
        "d/vocab": "the 1",
    }
    path = write_zip(tmp_path / "a.zip", members)
    assert texts(path, member="d/val.txt", format="jsonl", column="article_text") == ["a\nb"]
    assert texts(path, member="d/a [1].txt.gz") == ["first"]
    assert texts(path, member="*.csv") == ["second"]
    assert "matches none of 'd/val.txt'" in refusal(path, member="test.txt")
    assert "d/val.txt in " in refusal(path)
    assert "is not a zip" in refusal(write(tmp_path / "a.txt", "a"), member="*")


def test_zip_is_sorted_and_skips_junk_files(tmp_path):
    members = {"./b.txt": "b", "./a.txt": "a", "__MACOSX/._a.txt": b"\0", ".DS_Store": b"\0", "empty/": ""}
    assert texts(write_zip(tmp_path / "a.ZIP", members)) == ["a", "b"]
    assert "--member" in refusal(write_zip(tmp_path / "a.zip", {"a.txt": "a", "b.png": "b"}))


def test_broken_zip_and_tar(tmp_path):
    packed = write_zip(tmp_path / "a.zip", {"a.txt": TEXT}).read_bytes()
    for broken in (packed[:-30], packed[:500] + b"\xff" * 8 + packed[508:]):
        assert "damaged or truncated" in refusal(write(tmp_path / "a.zip", broken))
    with tarfile.open(tmp_path / "a.tar.gz", "w:gz") as archive:
        archive.add(write(tmp_path / "a.txt", "a"))
    assert "tar archive" in refusal(tmp_path / "a.tar.gz")


@pytest.mark.parametrize(
    ("name", "opening", "filler", "options"),
    [
        ("a.txt", "", "x", {"detokenizer": "ptb"}),
        ("a.txt", "", "x" * 1023 + "\n", {"documents": "paragraph"}),
        ("a.json", '["', "x", {}),
        ("a.csv", 'text\n"', "x" * 1023 + "\n", {}),
    ],
    ids=["line", "paragraph", "json", "csv"],
)
def test_an_endless_document_is_refused_before_its_end(tmp_path, name, opening, filler, options):
    # Reading as far as the NUL would give another error.
    path = write(tmp_path / name, opening + filler * (18 * 2**20 // len(filler)) + "\0")
    assert "longer than the limit of 16,777,216" in refusal(path, **options)


def test_a_document_may_be_as_long_as_the_limit(tmp_path):
    path = write(tmp_path / "a.txt", "x" * MAX_CHARACTERS)
    assert [len(text) for text in texts(path, detokenizer="ptb")] == [MAX_CHARACTERS]


def test_a_big_array_in_a_zip_is_streamed(tmp_path):
    path = write_zip(tmp_path / "a.zip", {"a.json": "[" + ",".join(['"' + "x" * 10_000 + '"'] * 2000) + "]"})
    tracemalloc.start()
    try:
        count = sum(1 for _ in corpus(path))
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert count == 2000
    assert peak < 4 * 2**20
