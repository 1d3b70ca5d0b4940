"""The model card of an export. It is meant to be published, so it names no one's folders."""

from collections.abc import Iterable, Sequence

from duo_scale.config.source import portable
from duo_scale.evaluation.bound import format_perplexity, perplexity
from duo_scale.markdown import escape, grid
from duo_scale.old_formats.bounds_v1_v2 import corrected_bounds
from duo_scale.registry.catalog import Entry
from duo_scale.registry.records import DataPin, RunRecord
from duo_scale.registry.results import BoundResult
from duo_scale.report.settings import (
    PAPERS_DISTILLERS,
    distiller_title,
    is_one_of_several_rounds,
    round_title,
)
from duo_scale.storage.store import Store
from duo_scale.tools.convert.layout import ExportRecord

_SOURCES_SHOWN = 5
# The steps that the examples sample with. A student of DCD or SDTT gets the fewest that the paper measures.
_UNDISTILLED_STEPS = 32
_PAPERS_STUDENT_STEPS = 8
_OTHER_STUDENT_STEPS = 4


def model_card(lineage: Sequence[Entry], exported: ExportRecord, parameters: int, root: Store) -> str:
    """Returns the card of the first checkpoint in `lineage`. The others are its ancestors."""
    entry = lineage[0]
    record = entry.run.record
    shape = exported.model.settings
    network = "Depth {blocks}, width {width}, heads {heads}".format_map(shape)
    if "mixing" in shape:
        network += f", and local mixing over {shape['mixing']} positions, which the paper's lacks"
    facts = {
        "Method": f"{record.method.title} with {round_title(record)}"
        if record.round
        else record.method.title,
        "Parameters": f"{parameters:,}",
        "Network": network,
        "Length": f"{record.recipe.data.length} tokens",
        "Tokenizer": f"{exported.tokenizer.name}, {record.tokenizer.size:,} tokens",
        "Weights": f"float32, weights_sha256 {exported.weights_sha256}",
    }
    introduction = 'A language model exported by duo-scale, a reproduction of "The Diffusion Duality".'
    if any(ancestor.run.record.recipe.scale for ancestor in lineage):
        introduction += " It is a scaled-down rehearsal, and cannot be compared with the paper."
    tag = exported.objective.kind
    parts = [
        f"---\nlibrary_name: duo-scale\npipeline_tag: text-generation\ntags:\n- {tag}\n---",
        f"# {escape(entry.ref)}",
        introduction,
        _table(("", ""), facts.items()),
        "## Use",
        _with_duo_scale(record),
        _with_transformers(record),
        "## Lineage",
        _table(("Checkpoint", "Origin", "Training data", "Code"), map(_lineage_row, lineage)),
        "## Measurements",
        _bounds_table(entry, root),
    ]
    return "\n\n".join(parts) + "\n"


def _sampling_steps(record: RunRecord) -> int:
    """Returns the number of steps to sample with, and never fewer than a student was trained for."""
    distill = record.recipe.distill
    if not record.round or not distill:
        return _UNDISTILLED_STEPS
    if distiller_title(record) in PAPERS_DISTILLERS.values():
        return _PAPERS_STUDENT_STEPS
    trained_for = distill.settings.get("sampling_steps")
    return max(_OTHER_STUDENT_STEPS, trained_for) if isinstance(trained_for, int) else _OTHER_STUDENT_STEPS


def _with_duo_scale(record: RunRecord) -> str:
    """Returns the card's example of the commands and, for a student, how it was made and is to be sampled."""
    commands = "duo-scale import FOLDER --name model\nduo-scale sample model"
    distill = record.recipe.distill
    if not record.round or not distill:
        return f"```sh\n{commands}\n```"
    budget = f"{distill.steps:,} training steps of {distill.batch:,} rows"
    if is_one_of_several_rounds(record):
        budget += " a round"
    # A plug-in's other settings might name someone's folders.
    numbers = [f"{key} {value:g}" for key, value in distill.settings.items() if type(value) in (int, float)]
    how = escape(f"{round_title(record)} ({', '.join([budget, *numbers])})")
    steps = _sampling_steps(record)
    return (
        f"It was distilled with {how}, to write in few steps. **Sample it with {steps} steps**, which take "
        f"{steps + 1} network calls. Its likelihood bound is no measure of its samples.\n\n"
        f"```sh\n{commands} --steps {steps}\n```"
    )


def _with_transformers(record: RunRecord) -> str:
    """Returns the card's example of sampling the model with transformers."""
    if record.method.has_continuous_latents:
        return "`transformers` loads its tokenizer, but not its network."
    if record.method.is_causal:
        auto = "AutoModelForCausalLM"
        options = f"do_sample=True, max_length={record.recipe.data.length}"
    else:
        auto = "AutoModelForMaskedLM"
        options = f"steps={_sampling_steps(record)}"
    end = ", tokenizer.eos_token_id" if record.trained_on_pairs else ""
    prompt = f'[tokenizer.bos_token_id, *tokenizer.encode("The", add_special_tokens=False){end}]'
    if record.trained_on_pairs and record.tokenizer.chat_template:
        chat = '[{"role": "user", "content": "Name a fruit."}]'
        prompt = f"tokenizer.apply_chat_template({chat}, add_generation_prompt=True, return_dict=False)"
    return f"""Or with `transformers`, which runs `modeling_duo_scale.py` from the folder:

```python
import torch
from transformers import {auto}, AutoTokenizer

tokenizer = AutoTokenizer.from_pretrained(FOLDER, trust_remote_code=True)
model = {auto}.from_pretrained(FOLDER, trust_remote_code=True)
prompt = {prompt}
rows = model.generate(torch.tensor([prompt]), {options})
print(tokenizer.decode(rows[0, len(prompt):]).split(tokenizer.eos_token)[0])
```"""


def _lineage_row(entry: Entry) -> tuple[str, ...]:
    record = entry.run.record
    if record.imported:
        origin = f"imported from {record.imported.source}, SHA-256 {record.imported.sha256[:12]}"
    elif record.round:
        number = f", round {record.round}" if is_one_of_several_rounds(record) else ""
        origin = f"distilled from {record.parent}{number}, with {distiller_title(record)}"
    elif record.parent:
        origin = f"{record.relation} from {record.parent}"
    else:
        origin = "trained from scratch"
    data = _describe_data(record.train_data) if record.train_data else "unknown"
    return entry.ref, origin, data, record.code_version


def _describe_data(pin: DataPin) -> str:
    sources = ", ".join(portable(source) for source in pin.sources[:_SOURCES_SHOWN])
    if len(pin.sources) > _SOURCES_SHOWN:
        sources += f" and {len(pin.sources) - _SOURCES_SHOWN} more"
    return f"{sources} ({pin.amount}, fingerprint {pin.fingerprint[:12]})"


def _bounds_table(entry: Entry, root: Store) -> str:
    bounds = [bound for bound in corrected_bounds(entry.run, root) if bound.step == entry.checkpoint.step]
    if not bounds:
        return "These weights have not been evaluated."
    header = ("Data", "Protocol", "Precision", "Perplexity bound", "Nats a token", "Tokens")
    return _table(header, sorted(map(_bound_row, bounds)))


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


def _table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    return grid(header, ([*map(escape, row)] for row in rows))
