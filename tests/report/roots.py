"""Roots made of records alone: all that a report reads, with nothing trained."""

import base64
import csv
import io
import math
import random
import re
from xml.etree import ElementTree

from duo_scale.config.recipe import DEFAULT_JUDGE, Sampling, Scoring
from duo_scale.data.shard_format import MANIFEST, Manifest
from duo_scale.data.shards import DataRef
from duo_scale.data.tokenizer import TokenizerInfo
from duo_scale.recipes.components import traits_of
from duo_scale.recipes.load import load_recipe
from duo_scale.registry.catalog import Registry
from duo_scale.registry.hf_model import RECORD, HfModel, HfRecord, HfResult, hf_store
from duo_scale.registry.links import WeightsHash
from duo_scale.registry.records import Checkpoint, DataPin, Finished, Imported, Launched, Parent, RunRecord
from duo_scale.registry.results import (
    HELD_OUT,
    BoundResult,
    MetricResult,
    QualityResult,
    RealTextResult,
    SampleResult,
)
from duo_scale.report.sections import Report
from duo_scale.report.spreadsheet import write_csv
from duo_scale.storage.records import Blob, digest
from duo_scale.storage.store import open_store

BLOB = Blob(name="absent", size=0, sha256="0" * 64)
WEIGHTS = "1" * 64
MADE = {"weights_sha256": WEIGHTS, "code_version": "test"}


class Root:
    def __init__(self, folder):
        self.store = open_store(str(folder))
        self.registry = Registry(self.store)

    def tokenizer(self, recipe):
        name = recipe.data.tokenizer
        return TokenizerInfo(name=name, size=50258, bos=0, eos=0, mask=1, fingerprint=digest(name), file=BLOB)

    def pin(self, recipe, label, documents=None):
        """Pins the recipe's "train" or "held-out" rows, or one of its zero-shot sets."""
        data = recipe.data
        zero_shot = recipe.evaluate.zero_shot
        if label in zero_shot:
            sources = zero_shot[label]
        elif label == HELD_OUT and data.validation:
            sources = data.validation
        else:
            sources = data.train
        documents = documents or sources[0].limit or sources[0].expected_records or 100_000
        urls = [source.url for source in sources]
        key = digest([urls, label, documents, data.tokenizer, data.length])
        manifest = Manifest(
            key=key,
            fingerprint=key,
            sources=urls,
            tokenizer=self.tokenizer(recipe),
            length=data.length,
            rows=1000,
            rows_per_shard=1000,
            shards=[],
            documents=documents,
            blank_documents=0,
            dropped_tokens=0,
            eos_between_documents=label not in zero_shot,
        )
        self.store.create(f"data/{key}/{MANIFEST}", manifest.encode())
        return DataPin(ref=DataRef(url=f"data/{key}"), fingerprint=key, sources=urls, rows=1000)

    def train(
        self,
        name,
        recipe="owt",
        *changes,
        until=None,
        teacher=None,
        imported=False,
        level=3.0,
        history=None,
        method=None,
    ):
        recipe = load_recipe(recipe, changes) if isinstance(recipe, str) else recipe
        number = teacher and (teacher.record.round or 0) + 1
        first = (number - 1) * recipe.distill.steps if teacher else 0
        last = first + (recipe.distill if teacher else recipe.train).steps
        parent = teacher and Parent(
            run=teacher.name, step=teacher.step, weights="ema", weights_sha256=WEIGHTS
        )
        record = RunRecord(
            name=name,
            created="2025-01-01",
            code_version="test",
            recipe=recipe,
            method=method or traits_of(recipe),
            first_step=first,
            last_step=last,
            round=number,
            parent=parent,
            tokenizer=self.tokenizer(recipe),
            train_data=None if imported else self.pin(recipe, "train"),
            validation_data=None if imported else self.pin(recipe, HELD_OUT),
            imported=Imported(source=str(imported), layout="hub", sha256=digest(name)) if imported else None,
        )
        run, step = self.registry.create(record), until or last
        history = [] if imported else history or _history(name, first, step, level)
        run.journal.append(
            Launched(launch="1", code_version="test", workers=1, device="cpu", precision="float32")
        )
        run.journal.append(Checkpoint(step=step, folder="c", index=BLOB, milestone=False, history=history))
        if step == last:
            run.journal.append(Finished(folder="c", weights=BLOB, weights_sha256=WEIGHTS, parameters=1000))
        else:
            run.store.write(f"hashes/{BLOB.sha256[:32]}-ema.json", WeightsHash(sha256=WEIGHTS).encode())
        return run

    def distil(self, teacher, history=None):
        """Adds every round of each of the recipe's distillers, and returns them by their suffixes."""
        students = {}
        for recipe in teacher.record.recipe.for_each_distiller:
            run = teacher
            for number in range(1, recipe.distill.rounds + 1):
                suffix = f"{traits_of(recipe).distiller}{number}"
                run = self.train(f"{teacher.name}-{suffix}", recipe, teacher=run, history=history)
                students[suffix] = run
        return students

    def score(self, run, ppl, label=HELD_OUT, data=None, step=None, precision=None, nll=None, **settings):
        result = BoundResult(
            precision=precision,
            **{"step": step or run.step, "settings": Scoring(**settings), "label": label, **MADE},
            nll=nll or math.log(ppl),
            stderr=0.01,
            tokens=9000,
            unigram_nll=7.0,
            data_entropy=5.4,
            data=data or self.pin(run.record.recipe, label),
        )
        run.add_result(digest(result.model_dump(mode="json")), result)

    def sample(self, run, steps, ppl, entropy=5.0, judge=DEFAULT_JUDGE, text="some text", **settings):
        shared = {"step": run.step, "settings": Sampling(**{"steps": steps, "count": 8, **settings}), **MADE}
        key = digest(shared["settings"].model_dump())
        drawn = {"entropy": entropy, "entropy_stderr": 0.02, "texts": [text], "tokens": [[1]]}
        run.add_result(key, SampleResult(**shared, **drawn, network_calls=steps + 1))
        if judge:
            sha256 = WEIGHTS if "@" in judge else digest(judge)
            verdict = {"nll": math.log(ppl), "stderr": 0.02, "tokens": 99, "judge_sha256": sha256}
            run.add_result(digest([key, judge]), QualityResult(**shared, **verdict, judge=judge))

    def measure(self, run, metric, value, stderr=None, about=None, **settings):
        settings = Sampling(**{"count": 8, **settings})
        result = MetricResult(
            step=run.step,
            settings=settings,
            metric=metric,
            value=value,
            stderr=stderr,
            **MADE,
            **(about or {}),
        )
        run.add_result(digest(result.model_dump(mode="json")), result)

    def real_text(self, run, ppl, entropy, judge=DEFAULT_JUDGE):
        verdict = {"nll": math.log(ppl), "stderr": 0.02, "tokens": 99, "judge_sha256": digest(judge)}
        rows = {"data": run.record.validation_data, "count": 8, "entropy": entropy}
        run.add_result("real", RealTextResult(step=run.step, judge=judge, **verdict, **rows, **MADE))

    def hf_model(self, name, run, ppl, data):
        store = hf_store(self.store, digest(name)[:16])
        record = HfRecord(
            name=name,
            config="{}",
            context=1024,
            tokenizer=run.record.tokenizer,
            weights=[],
            files_sha256="2" * 64,
            parameters=1,
        )
        store.write(RECORD, record.encode())
        score = {"nll": math.log(ppl), "stderr": 0.01, "tokens": 9000, "settings": Scoring(), "data": data}
        HfModel(store, record).add_result(
            data.fingerprint, HfResult(model=name, files_sha256="2" * 64, code_version="test", **score)
        )

    def report(self):
        return Report(self.registry)

    def cells(self, **wanted):
        """Returns the CSV's lines that have these values. Nothing is drawn."""
        lines = csv.DictReader(io.StringIO(write_csv(self.report())))
        return [line for line in lines if all(line[key] == str(value) for key, value in wanted.items())]

    def cell(self, **wanted):
        (only,) = self.cells(**wanted)
        return only


def words_in(source):
    """Returns the texts in the figures of a page, or in an image's source."""
    figures = map(base64.b64decode, re.findall(r"svg\+xml;base64,([\w+/=]+)", source))
    texts = (text for figure in figures for text in ElementTree.fromstring(figure).iterfind(".//{*}text"))
    return {"".join(text.itertext()).strip() for text in texts}


def _history(name, first, last, level):
    noise, rows = random.Random(name), []
    for number in range(1, 13):
        loss = level + 4 / number
        row = {"step": first + (last - first) * number / 12, "loss": loss + noise.gauss(0, 0.1)}
        rows.append({**row, "tokens_per_second": 1000, "loss_variance": noise.uniform(0.01, 0.03) * level})
        if number % 4 == 0:
            rows[-1] |= {"validation_nll": loss, "validation_stderr": 0.02, "grad_variance": level / number}
    return rows
