"""The model card of an export. It is meant to be published, so it names no one's folders."""

import json
from collections.abc import Iterable, Sequence

from duo_scale.config.source import portable
from duo_scale.evaluation.bound import format_perplexity, perplexity
from duo_scale.markdown import escape, grid
from duo_scale.old_formats.bounds_v1_v2 import corrected_bounds
from duo_scale.registry.catalog import Entry
from duo_scale.registry.links import current_results
from duo_scale.registry.records import DataPin
from duo_scale.registry.results import BoundResult, HarnessResult
from duo_scale.report.formatting import format_count, format_significant
from duo_scale.report.settings import (
    distiller_title,
    is_one_of_several_rounds,
    round_title,
)
from duo_scale.storage.store import Store
from duo_scale.tools.convert.kinds.base import ExportKind
from duo_scale.tools.convert.layout import ExportRecord
from duo_scale.tools.convert.source_model import is_on_hub, source_of

_SOURCES_SHOWN = 5


def model_card(
    lineage: Sequence[Entry], kind: ExportKind, exported: ExportRecord, parameters: int, root: Store
) -> str:
    """Returns the card of the first checkpoint in `lineage`. The others are its ancestors."""
    entry = lineage[0]
    record = entry.run.record
    facts = {
        "Method": f"{record.method.title} with {round_title(record)}"
        if record.round
        else record.method.title,
        "Parameters": f"{parameters:,}",
        "Network": kind.describe_network(),
        "Length": f"{record.recipe.data.length} tokens",
        "Tokenizer": f"{exported.tokenizer.name}, {record.tokenizer.size:,} tokens",
        "Weights": f"float32, weights_sha256 {exported.weights_sha256}",
    }
    if record.method.block:
        facts["Method"] += f", in blocks of {record.method.block}"
    introduction = 'A language model exported by duo-scale, a reproduction of "The Diffusion Duality".'
    if any(ancestor.run.record.recipe.scale for ancestor in lineage):
        introduction += " It is a scaled-down rehearsal, and cannot be compared with the paper."
    metadata = f"library_name: duo-scale\npipeline_tag: text-generation\ntags:\n- {exported.objective.kind}"
    if source := source_of(record.recipe.model):
        introduction += f" It was made from {escape(portable(source))}, whose licence still applies."
        if is_on_hub(source):
            metadata += f"\nbase_model: {json.dumps(source)}"
    measurements = [*_bounds(entry, root), *_lm_eval_results(entry)]
    parts = [
        f"---\n{metadata}\n---",
        f"# {escape(entry.ref)}",
        introduction,
        _table(("", ""), facts.items()),
        "## Use",
        "FOLDER stands for the path of this folder.",
        kind.usage(),
        "## Lineage",
        _table(("Checkpoint", "Origin", "Training data", "Code"), map(_lineage_row, lineage)),
        "## Measurements",
        *(measurements or ["These weights have not been evaluated."]),
    ]
    return "\n\n".join(parts) + "\n"


def _lineage_row(entry: Entry) -> tuple[str, ...]:
    record = entry.run.record
    if record.imported:
        origin = f"imported from {record.imported.source}, SHA-256 {record.imported.sha256[:12]}"
    elif record.round:
        number = f", round {record.round}" if is_one_of_several_rounds(record) else ""
        origin = f"distilled from {record.parent}{number}, with {distiller_title(record)}"
    elif record.parent:
        origin = f"{record.relation} from {record.parent}"
    elif source := source_of(record.recipe.model):
        origin = f"trained from {portable(source)}"
    else:
        origin = "trained from scratch"
    data = _describe_data(record.train_data) if record.train_data else "unknown"
    return entry.ref, origin, data, record.code_version


def _describe_data(pin: DataPin) -> str:
    sources = ", ".join(portable(source) for source in pin.sources[:_SOURCES_SHOWN])
    if len(pin.sources) > _SOURCES_SHOWN:
        sources += f" and {len(pin.sources) - _SOURCES_SHOWN} more"
    return f"{sources} ({pin.amount}, fingerprint {pin.fingerprint[:12]})"


def _bounds(entry: Entry, root: Store) -> list[str]:
    bounds = [bound for bound in corrected_bounds(entry.run, root) if bound.step == entry.checkpoint.step]
    if not bounds:
        return []
    header = ("Data", "Protocol", "Precision", "Perplexity bound", "Nats a token", "Tokens")
    return [_table(header, sorted(map(_bound_row, bounds)))]


def _bound_row(bound: BoundResult) -> tuple[str, ...]:
    data = _describe_data(bound.data)
    if bound.label:
        data = f"{bound.label}: {data}"
    protocol: str = bound.settings.protocol
    if bound.eos_between_documents is False:
        protocol += ", no EOS between documents"
    tokens = f"{bound.tokens:,}"
    if bound.tokens_left_out:
        tokens += f" ({bound.tokens_left_out:,} masks left out)"
    return (
        data,
        protocol,
        bound.precision or "not recorded",
        format_perplexity(perplexity(bound.nll), 2),
        f"{bound.nll:.4f} ± {bound.stderr:.4f}",
        tokens,
    )


def _lm_eval_results(entry: Entry) -> list[str]:
    """Returns the card's paragraphs on lm-eval's tasks, or none if these weights have no results."""
    record = entry.run.record
    rows = [
        _lm_eval_row(result, metric, record.method.is_causal)
        for result in current_results(entry.run, HarnessResult)
        # A result that records no form put a space before each choice, which a model of pairs never saw.
        if result.step == entry.checkpoint.step and (result.settings.form or not record.trained_on_pairs)
        for metric in result.metrics
    ]
    if not rows:
        return []
    note = "± is lm-eval's standard error over documents."
    if not record.method.is_causal:
        note += (
            " The model's log-likelihood is an estimate of a lower bound, so its perplexities are upper "
            "bounds, and it ranks choices by their bounds."
        )
    header = ("Task", "Metric", "Value", "Documents", "Shots", "Settings")
    return ["### lm-eval", _table(header, sorted(rows)), note]


def _lm_eval_row(result: HarnessResult, metric: str, is_causal: bool) -> tuple[str, ...]:
    settings = result.settings
    value, stderr = result.metrics[metric]
    figure = format_significant(value)
    if stderr:
        figure += f" ± {format_significant(stderr, 2)}"
    documents = format_count(result.documents)
    if result.documents and settings.limit:
        documents = f"the first {documents}"
    if result.prompts_cut:
        documents += f" (prompts that lost their start: {result.prompts_cut:,})"
    details = [
        None if is_causal else f"{settings.draws} draws, {settings.steps} steps",
        f"seed {settings.seed}",
        settings.form and f"form {settings.form}",
        result.precision,
        result.task_version and f"task version {result.task_version}",
        f"lm-eval {result.lm_eval_version}",
    ]
    return result.task, metric, figure, documents, str(result.shots or 0), ", ".join(filter(None, details))


def _table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    return grid(header, ([*map(escape, row)] for row in rows))
