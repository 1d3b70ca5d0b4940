"""Token ids in the layouts of Megatron's `IndexedDatasetBuilder` and llm.c's `write_datafile`."""

import struct
import zipfile

import numpy as np
import pytest

from duo_scale.config.source import Source
from duo_scale.data.sources.files import FileReader
from duo_scale.errors import UserError
from duo_scale.old_formats.packing_v1 import SourceV1
from tests.data.sources.reading import write

CODES = {"<u2": 8, "<i4": 4, "<i8": 5}
# Each document is a list of sentences. Megatron adds no EOS unless it is asked to.
DOCUMENTS = [[[5, 6, 7]], [[8], [9, 10]], [], [[11, 0]]]
EXPECTED = [[5, 6, 7], [8, 9, 10], [], [11, 0]]


def write_megatron(prefix, dtype="<u2", documents=DOCUMENTS):
    sequences = [np.array(sentence, dtype) for document in documents for sentence in document]
    lengths = np.array([len(each) for each in sequences], "<i4")
    pointers = np.cumsum([0, *(each.nbytes for each in sequences[:-1])], dtype="<i8")
    boundaries = np.cumsum([0, *map(len, documents)], dtype="<i8")
    header = b"MMIDIDX\0\0" + struct.pack("<QBQQ", 1, CODES[dtype], len(lengths), len(boundaries))
    write(prefix.with_suffix(".idx"), header + lengths.tobytes() + pointers.tobytes() + boundaries.tobytes())
    return write(prefix.with_suffix(".bin"), b"".join(each.tobytes() for each in sequences))


def ids(url, kind=Source):
    return [record.values.tolist() for record in FileReader(kind(url=str(url))).records()]


@pytest.mark.parametrize("dtype", CODES)
def test_an_index_gives_the_type_and_the_documents(tmp_path, dtype):
    path = write_megatron(tmp_path / "a_text_document", dtype)
    for url in (path, tmp_path, tmp_path / "*.bin", tmp_path / "a_*"):
        assert ids(url) == EXPECTED


def test_an_index_is_found_on_another_file_system(tmp_path):
    write_megatron(tmp_path / "a")
    with zipfile.ZipFile(tmp_path / "a.zip", "w") as archive:
        for name, saved_as in (("a.bin", "a.bin"), ("a.idx", "a.idx"), ("a.bin", "flat.bin")):
            archive.write(tmp_path / name, saved_as)
    assert ids(f"zip://a.bin::{tmp_path}/a.zip") == EXPECTED
    assert ids(f"zip://flat.bin::{tmp_path}/a.zip") == [[5, 6, 7, 8, 9, 10, 11, 0]]


def test_an_index_is_part_of_the_key_except_in_packing_version_1(tmp_path):
    url = str(write_megatron(tmp_path / "a"))
    old, new = (FileReader(kind(url=url)).identity() for kind in (SourceV1, Source))
    assert ids(url, SourceV1) == [[5, 6, 7, 8, 9, 10, 11, 0]]
    (tmp_path / "a.idx").unlink()
    assert new != old == FileReader(Source(url=url)).identity()


@pytest.mark.parametrize(
    ("name", "change", "cause"),
    [
        ("a.bin", lambda content: content[:-2], "ends too soon"),
        ("a.bin", lambda content: content * 2, "more ids than its .idx"),
        ("a.idx", lambda content: content[:-8], "ends too soon"),
        ("a.idx", lambda content: b"TNTIDX" + content[6:], "not an index of token ids"),
    ],
)
def test_a_pair_that_does_not_match_is_refused(tmp_path, name, change, cause):
    path = write_megatron(tmp_path / "a")
    write(tmp_path / name, change((tmp_path / name).read_bytes()))
    with pytest.raises(UserError, match=cause):
        ids(path)


def test_an_index_alone_or_in_a_zip_is_refused(tmp_path):
    write_megatron(tmp_path / "a")
    with pytest.raises(UserError, match=r"Name the \.bin"):
        ids(tmp_path / "a.idx")
    with zipfile.ZipFile(tmp_path / "a.zip", "w") as archive:
        for name in ("a.bin", "a.idx"):
            archive.write(tmp_path / name, name)
    with pytest.raises(UserError, match="Unpack the zip"):
        ids(tmp_path / "a.zip")


@pytest.mark.parametrize(
    ("magic", "version", "values"),
    [
        (20240520, 1, np.array([50256, 5, 6], "<u2")),
        (20240801, 7, np.array([128000, 5, 70000], "<u4")),
        (20240520, 1, np.array([128000, 5, 70000], "<u4")),
    ],
)
def test_llm_c_shards_are_read_whole(tmp_path, magic, version, values):
    shard = np.array([magic, version, len(values), *[0] * 253], "<i4").tobytes() + values.tobytes()
    assert ids(write(tmp_path / "a.bin", shard)) == [values.tolist()]
    for broken in (shard[:-1], shard * 2):
        with pytest.raises(UserError, match="damaged or truncated"):
            ids(write(tmp_path / "a.bin", broken))


def test_a_second_array_in_one_npy_file_is_not_dropped(tmp_path):
    with open(tmp_path / "a.npy", "wb") as file:
        np.save(file, [1, 2])
        np.save(file, [3, 4])
    with pytest.raises(UserError, match="more ids than its header"):
        ids(tmp_path / "a.npy")
