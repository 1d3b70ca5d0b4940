"""Models that can share a table."""

import re
from typing import Any

import pandas as pd

from duo_scale.config.source import portable
from duo_scale.registry.records import DataPin
from duo_scale.registry.results import HELD_OUT
from duo_scale.report.comparability import Comparability, public_manifest
from duo_scale.report.published import PAPER
from duo_scale.report.results import BOUND, HF_BOUND, SEEDS, select, source_names
from duo_scale.report.runs import ReportedRun
from duo_scale.report.settings import format_setting
from duo_scale.report.variants import Runs, Variant, shared_parts, variants_of
from duo_scale.storage.store import Store


class Comparison:
    """Models with one tokenizer, one length of row and the same held-out rows, if they have any."""

    def __init__(self, models: Runs, held_out: DataPin | None, results: pd.DataFrame, root: Store) -> None:
        self.models = models
        self.held_out = held_out
        self.text = held_out.fingerprint if held_out else None
        self.is_public = bool(held_out and public_manifest(root, held_out))
        trained = [model for model in models if not model.record.imported] or models
        # The comparison is named after its main model, which has the paper's method if any has.
        self.main = min(trained, key=lambda model: (model.kind != PAPER.proposed, model.name))
        self.name = self.main.name
        self.variants = variants_of(models)
        self.undistilled = [variant for variant in self.variants if not variant.round]
        self.undistilled_main_first = sorted(
            self.undistilled, key=lambda variant: self.main not in variant.runs
        )
        runs = [run for model in models for run in model.family]
        self.results = results[results.run.isin([run.name for run in runs]) | (results.kind == HF_BOUND)]
        self._final = select(self.results, is_final=True, is_main_precision=True, sampler="")
        sources = held_out.sources if held_out else []
        self.is_lm1b = any(re.search(r"lm1b[^/]*/?$", source, re.IGNORECASE) for source in sources)
        self.comparability = Comparability("lm1b" if self.is_lm1b else "owt", runs, root)

    @property
    def description(self) -> str:
        record = self.models[0].record
        text = "Not scored"
        if self.held_out:
            text = f"{self.held_out.rows:,} rows held out of {source_names(self.held_out)}"
        tokenizer = f"{portable(record.tokenizer.name)} ({record.tokenizer.size:,} tokens)"
        shared = [format_setting(key, value) for key, value in shared_parts(self.variants).items()]
        recipe = f"; all have {', '.join(shared)}" if shared else ""
        return f"{text}; tokenizer {tokenizer}; rows of {record.recipe.data.length} tokens{recipe}."

    @property
    def held_out_entropy(self) -> float | None:
        """Returns the entropy of the held-out text, which is known once a bound was scored on it."""
        bounds = select(self.results, kind=BOUND, text=self.text)
        return None if bounds.empty else bounds.record.iloc[0].data_entropy

    def students_of(self, teacher: Variant) -> list[Variant]:
        """Returns the rounds that descend from an undistilled variant."""
        return [variant for variant in self.variants if variant.teacher is teacher]

    def final(self, variant: Variant, *keys: str, **wanted: Any) -> pd.DataFrame:
        """Returns the results that can test a claim, indexed by seed: one for each value of `keys`."""
        found = select(self._final, variant=variant.key, **wanted)
        return found.drop_duplicates([*SEEDS, *keys]).set_index(SEEDS).sort_index()


def group_models(models: Runs, results: pd.DataFrame, root: Store) -> list[Comparison]:
    """Groups the models into comparisons. Those on public text come first, and then the newest."""
    bounds = {model: select(results, kind=BOUND, run=model.name) for model in models}
    own_texts = {model: _held_out_texts(model, bounds[model]) for model in models}
    # A comparison's key is a tokenization and the fingerprint of a text that some model held out.
    held_out = {}
    for model in models:
        for text, pin in own_texts[model].items():
            held_out[model.tokenization, text] = pin
    groups: dict[tuple[str, str], Runs] = {}
    for model in models:
        # A model also joins the comparison of another's held-out text, if it was scored on that.
        texts = dict.fromkeys([*own_texts[model], *bounds[model].text])
        shared_texts = [text for text in texts if (model.tokenization, text) in held_out]
        for text in shared_texts or [""]:
            groups.setdefault((model.tokenization, text), []).append(model)
    comparisons = [Comparison(group, held_out.get(key), results, root) for key, group in groups.items()]
    return sorted(comparisons, key=lambda comparison: not comparison.is_public)


def _held_out_texts(model: ReportedRun, bounds: pd.DataFrame) -> dict[str, DataPin]:
    """Returns the texts that a model was validated on or scored on as held out, by their fingerprints."""
    texts = {}
    # An imported model has none of its own, but its rounds do.
    for run in model.family:
        if pin := run.record.validation_data:
            texts[pin.fingerprint] = pin.model_copy(update={"sources": run.record.held_out_sources})
            break
    for result in select(bounds, label=HELD_OUT).record:
        texts.setdefault(result.data.fingerprint, result.data)
    return texts
