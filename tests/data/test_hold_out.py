"""Which documents and rows a new run holds out."""

import random
import shutil
from collections import Counter

import pytest

from duo_scale.data.encoding import ProcessPool
from duo_scale.data.hold_out import FileSize, cuts_in_every_file
from duo_scale.data.shards import Dataset
from duo_scale.errors import UserError
from duo_scale.pipeline.artifacts import Artifacts
from duo_scale.recipes.options import resolve_recipe
from tests.data.preparing import prepared, write_records
from tests.workbench import settings


def write_files(bench, **sizes):
    """Each line is a letter and a number. With its EOS it fills a row of length 7."""
    folder = bench.folder / "texts"
    folder.mkdir()
    for letter, size in sizes.items():
        (folder / f"{letter}.txt").write_text("".join(f"{letter}{number:03d}\n" for number in range(size)))
    return folder


def sides(bench, train, hold_out=0.1):
    changes = [f"data={{train: {train}, hold_out: {hold_out}, tokenizer: bytes, length: 7}}"]
    recipe = resolve_recipe(bench.recipe, changes)
    splits = Artifacts(bench.registry, ProcessPool(1)).splits(recipe, recipe.name)
    return [Dataset.open(bench.registry.root, ref) for ref in (splits.train, splits.validation)]


def documents(data):
    tokens = data.read(0, data.rows)[:, 1:-1].ravel().tolist()
    return "".join("\n" if token == 256 else chr(token) for token in tokens).split()


@pytest.mark.parametrize("hold_out", [0.1, 10])
@pytest.mark.parametrize("named", ["{0}", "'{0}/*.txt'", "[{0}/a.txt, {0}/b.txt, {0}/c.txt]"])
def test_every_file_gives_its_end(bench, named, hold_out):
    train, held_out = sides(bench, named.format(write_files(bench, a=50, b=30, c=20)), hold_out)
    ends = ["a045", "a046", "a047", "a048", "a049", "b027", "b028", "b029", "c018", "c019"]
    assert documents(held_out) == ends
    assert len(documents(train)) == 90 and not set(documents(train)) & set(ends)
    assert len(held_out.sources) == (3 if named.startswith("[") else 1)


def test_the_members_of_a_zip_are_files_too(bench):
    archive = shutil.make_archive(bench.folder / "packed", "zip", write_files(bench, a=20, b=10))
    assert documents(sides(bench, archive)[1]) == ["a018", "a019", "b009"]


def test_a_limit_is_divided_among_the_files_that_it_reaches(bench):
    _, held_out = sides(bench, f"{{url: {write_files(bench, a=20, b=30, c=20)}, limit: 30}}")
    assert documents(held_out) == ["a018", "a019", "b009"]


def test_long_files_of_one_document_each_give_their_last_characters(bench):
    folder = write_files(bench)
    for letter in "abc":
        (folder / f"{letter}.txt").write_text(letter * 441 + letter.upper() * 49)
    train, held_out = sides(bench, folder)
    assert documents(held_out) == [letter * 49 for letter in "ABC"]
    assert "".join(documents(train)).islower()


def test_thousands_of_small_files_are_held_out_whole_at_even_intervals():
    cuts = cuts_in_every_file([FileSize(0, 1, 5000) for _ in range(3000)], 0.05)
    assert [number for number, cut in enumerate(cuts) if cut.contributes_to(True)] == list(range(9, 3000, 20))


def test_a_count_is_met_exactly_and_each_file_gives_its_share_to_within_a_document():
    generator = random.Random(0)
    for _ in range(200):
        files = [FileSize(0, generator.choice([1, 2, 7, 300])) for _ in range(generator.randint(2, 30))]
        total = sum(file.documents for file in files)
        wanted = generator.randrange(1, total)
        given = [cut.file.documents - cut.boundary for cut in cuts_in_every_file(files, wanted)]
        assert sum(given) == wanted
        for file, count in zip(files, given, strict=True):
            assert 0 <= count <= file.documents and abs(count - wanted * file.documents / total) < 1


def test_a_prepared_data_set_of_several_files_holds_out_from_all_over_it(bench):
    folder = write_files(bench, a=500, b=300, c=200)
    whole = prepared(bench, folder, length=7)
    train, held_out = sides(bench, whole.store.url)
    assert sorted(documents(train) + documents(held_out)) == documents(whole)
    assert Counter(each[0] for each in documents(held_out)) == pytest.approx(
        {"a": 50, "b": 30, "c": 20}, abs=2
    )
    assert held_out.read(17, 42).tolist() == held_out.read(0, 100)[17:42].tolist()
    _, end = sides(bench, prepared(bench, folder / "c.txt", length=7).store.url, 2)
    assert documents(end) == ["c198", "c199"]


def test_a_validation_on_some_rows_takes_them_from_every_file(bench):
    folder = write_files(bench, a=100, b=100, c=100)
    _, held_out = sides(bench, folder)
    assert [each[0] for each in documents(held_out.sample(6))] == list("aabbcc")
    bench.train(*settings(data__train=folder, data__tokenizer="bytes", data__length=7, train__steps=1))
    (run,) = bench.json("status")["runs"]
    assert run["warnings"] == []
    assert bench.json("evaluate", "tiny", "--rows", 9)["nll"] == pytest.approx(run["validation_nll"])


@pytest.mark.parametrize("answers", [1, 2])
def test_prepared_chats_are_never_parted(bench, answers):
    turns = [{"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}] * answers
    chats = write_records(bench.folder / "chats.jsonl", [{"messages": turns}] * 10)
    url = prepared(bench, chats, tokenizer="bytes", length=64).store.url

    def splits(rest):
        recipe = resolve_recipe(
            bench.recipe, [f"data={{train: '{url}', tokenizer: bytes, length: 64, {rest}}}"]
        )
        return Artifacts(bench.registry, ProcessPool(1)).splits(recipe, recipe.name)

    assert splits(f"validation: {chats}").train.rows is None
    if answers == 1:
        assert splits("hold_out: 3").validation.rows == (7, 10)
    else:
        with pytest.raises(UserError, match=r"both sides.*data\.validation"):
            splits("hold_out: 3")
