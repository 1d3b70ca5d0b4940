import itertools
import random
from collections import Counter
from fractions import Fraction

import numpy as np
import pytest
import torch

from duo_scale.data.order import drawn_before
from duo_scale.data.shards import DataRef, Dataset, MixturePart
from duo_scale.data.stream import RowStream
from duo_scale.training.batches import Share
from tests.data.preparing import prepared
from tests.workbench import flip_a_byte, settings


def test_every_prefix_of_a_mixture_has_its_shares():
    generator = random.Random(0)
    for _ in range(30):
        weights = [generator.randint(1, 1000) for _ in range(generator.randint(2, 6))]
        shares, start = [Fraction(each, sum(weights)) for each in weights], generator.randrange(10**12)
        counts = np.array([drawn_before(position, shares) for position in range(start, start + 50)])
        assert (np.diff(counts, axis=0) >= 0).all() and counts.sum(1).tolist() == list(
            range(start, start + 50)
        )
        assert all(
            abs(int(n) - start * share) < len(shares) for n, share in zip(counts[0], shares, strict=True)
        )
        assert drawn_before(3 * sum(weights), shares) == [3 * each for each in weights]


def test_the_stream_gives_each_row_once_an_epoch_on_any_workers_and_from_any_step(bench):
    parts = []
    for letter, rows, weight in (("a", 70, 0.7), ("b", 10, 0.2), ("c", 2, 0.1)):
        (bench.folder / letter).write_text("".join(f"{letter}{number:02d}\n" for number in range(rows)))
        url = prepared(bench, bench.folder / letter, length=6).store.url
        parts.append(MixturePart(name=letter, weight=weight, ref=DataRef(url=url)))
    data = Dataset.open(bench.registry.root, DataRef(url=parts[0].ref.url, mixture=parts))

    def steps(slots, first=0):
        with RowStream(data, 4, 0, slots, first) as stream:
            return np.stack(list(itertools.islice(stream, 25 - first)))

    whole = steps(range(4))
    seen = Counter(bytes(row[1:4].tolist()) for row in whole.reshape(-1, 6))
    assert len(seen) == 82 and all(
        count == {"a": 1, "b": 2, "c": 5}[chr(row[0])] for row, count in seen.items()
    )
    assert np.array_equal(np.concatenate([steps(range(1), 7), steps(range(1, 4), 7)], 1), whole[7:])
    scored = data.read(0, data.rows)
    assert Counter(scored[:, 1].tolist()) == {97: 14, 98: 4, 99: 2} and len(np.unique(scored, axis=0)) == 20
    assert np.array_equal(data.read(3, 11), scored[3:11])


def test_a_source_that_keeps_to_one_slot_meets_every_noise_level():
    share = Share(4, range(4), 1, 4, shuffles_times=True)
    batches = [share.split(np.zeros((4, 3), int), 0, step, torch.device("cpu"))[0] for step in range(40)]
    strata = (torch.stack([batch.time for batch in batches]) * 4).long()
    assert set(strata[:, 3].tolist()) == {0, 1, 2, 3} and (strata.sort().values == torch.arange(4)).all()


def test_a_small_source_limits_neither_the_bound_nor_the_unigram_baseline(bench):
    # A line and its EOS fill a row. The small source has 9 rows to train on, and holds out one.
    (bench.folder / "large.txt").write_text("aaaa\n" * 100 + "bbbb\n" * 100)
    (bench.folder / "small.txt").write_text("cccc\n" * 10)
    sources = [{"url": str(bench.folder / name), "weight": 1} for name in ("large.txt", "small.txt")]
    bench.train(*settings(data__train=sources, data__tokenizer="chars", data__length=7, train__steps=1))
    scored = bench.json("evaluate", "tiny")
    assert scored["tokens"] == 21 * 7
    # Each source stands for half of the 189 training rows.
    counts = np.array([4 * 100 / 180, 4 * 80 / 180, 4, 2]) * 189 / 2 + 0.5
    _, b, c, eos = -np.log(counts / counts.sum())
    assert scored["unigram_nll"] == pytest.approx(((4 * b + eos) / 7 + (4 * c + eos) / 7) / 2)


def test_each_source_has_its_own_held_out_share_and_bound(bench):
    other = bench.folder / "other.txt"
    other.write_text("zyzzyva zyzzyva zyzzyva zyzzyva zyzzyva\n" * 100)

    second = f"{{url: {other}, weight: 1, hold_out: 30}}"

    def mixed(weight):
        return settings(data__train=f"[{{url: {bench.text}, weight: {weight}}}, {second}]")

    bench.json("reproduce", bench.recipe, "--on", "local", *mixed(3), *settings(distill="null"))
    run, root = bench.registry.get("tiny"), bench.registry.root
    held_out = Dataset.open(root, run.record.validation_data.ref)
    assert [part.manifest.documents for part in held_out.parts] == [20, 30]
    assert "zy" in "".join(run.tokenizer().vocabulary())
    scored = bench.json("evaluate", "tiny", "--on", "local", "--rows", 9)
    for name in ("corpus.txt", "other.txt"):
        assert scored["sources"][name]["nll"] == pytest.approx(run.history[-1][f"validation_nll/{name}"])
    assert scored["nll"] == pytest.approx(run.history[-1]["validation_nll"])
    first, second_source = scored["sources"].values()
    for figure in ("nll", "stderr"):
        assert scored[figure] == pytest.approx(0.75 * first[figure] + 0.25 * second_source[figure])
    assert scored["tokens"] == first["tokens"] + second_source["tokens"] == 2 * 9 * 12
    assert "a mixture (75% + 25%)" in root.read("report.html").decode()
    assert "training data was" in bench.run("train", bench.recipe, "--on", "local", *mixed(2)).err
    assert bench.json("plan", bench.recipe, *mixed(3))["tasks"][0]["state"] == "done"
    assert bench.run("registry", "verify").code == 0
    flip_a_byte(held_out.parts[1].store, held_out.parts[1].manifest.shards[0].name)
    assert bench.run("registry", "verify").code == 1
    half = settings(data__train=f"[{{url: {bench.text}, weight: 3}}, {other}]")
    assert "every source of a mixture a weight" in bench.run("train", bench.recipe, *half).err
