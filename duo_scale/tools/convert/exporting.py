"""A checkpoint of the registry, written out in the hub's layout."""

import json
from collections.abc import Sequence
from typing import Any

from duo_scale.config.source import portable
from duo_scale.errors import UserError
from duo_scale.models.parameters import WeightStream
from duo_scale.registry.catalog import Entry, Registry
from duo_scale.registry.links import lineage
from duo_scale.registry.run import Run
from duo_scale.registry.weights import WeightsDigest, stream_weights
from duo_scale.storage.records import Blob
from duo_scale.storage.store import Store
from duo_scale.tasks.forms import pair_share_of
from duo_scale.tools.convert.card import model_card
from duo_scale.tools.convert.destination import require_room, write_export
from duo_scale.tools.convert.hub import EXPORT_KEY
from duo_scale.tools.convert.kinds.authors import AuthorsExport
from duo_scale.tools.convert.kinds.base import ExportKind
from duo_scale.tools.convert.kinds.hf import HfExport
from duo_scale.tools.convert.kinds.plugin import PluginExport
from duo_scale.tools.convert.layout import ExportedTokenizer, ExportRecord
from duo_scale.tools.convert.source_model import without_paths
from duo_scale.tools.convert.vocabulary import tokenizer_files

# A model is exported as the first of these that suits it.
KINDS: tuple[type[ExportKind], ...] = (HfExport, PluginExport, AuthorsExport)


def export_model(registry: Registry, entry: Entry, out: Store, plugins: Sequence[str] = ()) -> str:
    """Writes a checkpoint's averaged weights, its tokenizer and a model card to `out`.

    `plugins` are the refs of files into which a notebook's components have been moved. It returns the
    checkpoint's `weights_sha256`.
    """
    require_room(out)
    kind = _kind_of(entry.run, registry.root, plugins)
    ancestors = lineage(registry, entry)
    digest = WeightsDigest()

    def weights() -> WeightStream:
        for name, weight in stream_weights(entry):
            digest.add(name, weight)
            yield name, weight

    def describe(network: list[Blob]) -> tuple[str, bytes]:
        exported = _export_record(kind, digest.sha256, network)
        card = model_card(ancestors, kind, exported, kind.parameters(digest.parameters), registry.root)
        config = kind.config() | {EXPORT_KEY: exported.model_dump(mode="json")}
        return card, json.dumps(config, indent=1).encode()

    write_export(out, kind.files(weights()), tokenizer_files(kind.tokenizer), describe)
    return digest.sha256


def _kind_of(run: Run, root: Store, plugins: Sequence[str]) -> ExportKind:
    record = run.record
    for kind in KINDS:
        if kind.suits(record):
            return kind(run, root, plugins)
    raise UserError(
        f"the authors' layout has no place for {record.method.title} with the network "
        f"{record.recipe.model.kind}; share the root instead"
    )


def _export_record(kind: ExportKind, weights_sha256: str, network: list[Blob]) -> ExportRecord:
    record = kind.record
    tokenizer = record.tokenizer
    pair_share = pair_share_of(record, kind.root)
    since_version_4: dict[str, Any] = {
        "seed": record.recipe.seed,
        "token_counts": record.token_counts,
        "files": network,
    }
    return ExportRecord(
        version=kind.version,
        objective=record.recipe.objective,
        model=without_paths(record.recipe.model),
        vocabulary=kind.vocabulary,
        tokenizer=ExportedTokenizer(
            name=portable(tokenizer.name),
            bos=tokenizer.bos,
            eos=tokenizer.eos,
            pad=tokenizer.pad,
            chat_template=tokenizer.chat_template,
        ),
        weights_sha256=weights_sha256,
        trained_on_pairs=record.trained_on_pairs,
        pair_share=pair_share if 0 < pair_share < 1 else None,
        **(since_version_4 if kind.version >= 4 else {}),
    )
