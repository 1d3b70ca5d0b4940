"""The model card of an export. It is meant to be published, so it names no one's folders."""

from collections.abc import Iterable, Sequence

from duo_scale.config.source import portable
from duo_scale.evaluation.bound import format_perplexity, perplexity
from duo_scale.markdown import escape, grid
from duo_scale.registry.bounds import bounds_of
from duo_scale.registry.catalog import Entry
from duo_scale.registry.records import DataPin, RunRecord
from duo_scale.storage.store import Store
from duo_scale.tools.convert.layout import Own

_SOURCES_SHOWN = 5


def model_card(lineage: Sequence[Entry], own: Own, parameters: int, root: Store) -> str:
    """Of the first entry."""
    entry, shape, method = lineage[0], own.model.settings, own.objective
    facts = {
        "Method": entry.run.record.method.title,
        "Parameters": f"{parameters:,}",
        "Network": "Depth {blocks}, width {width}, heads {heads}".format_map(shape)
        + (
            f", and local mixing over {shape['mixing']} positions, which the paper's lacks"
            if "mixing" in shape
            else ""
        ),
        "Length": f"{entry.run.record.recipe.data.length} tokens",
        "Tokenizer": f"{own.tokenizer.name}, {entry.run.record.tokenizer.size:,} tokens",
        "Weights": f"float32, weights_sha256 {own.weights_sha256}",
    }
    is_scaled = any(each.run.record.recipe.scale for each in lineage)
    parts = [
        f"---\nlibrary_name: duo-scale\npipeline_tag: text-generation\ntags:\n- {method.kind}\n---",
        f"# {escape(entry.ref)}",
        'A language model exported by duo-scale, a reproduction of "The Diffusion Duality".'
        + " It is a scaled-down rehearsal, and cannot be compared with the paper." * is_scaled,
        _table(("", ""), facts.items()),
        "## Use",
        "```sh\nduo-scale import FOLDER --name model\nduo-scale sample model\n```",
        _with_transformers(entry.run.record),
        "## Lineage",
        _table(("Checkpoint", "Origin", "Training data", "Code"), map(_stage, lineage)),
        "## Measurements",
        _bounds(entry, root),
    ]
    return "\n\n".join(parts) + "\n"


def _with_transformers(record: RunRecord) -> str:
    if record.method.has_continuous_latents:
        return "`transformers` loads its tokenizer, but not its network."
    auto = "AutoModelForCausalLM" if record.method.is_causal else "AutoModelForMaskedLM"
    options = (
        f"do_sample=True, max_length={record.recipe.data.length}" if record.method.is_causal else "steps=32"
    )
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


def _stage(entry: Entry) -> tuple[str, ...]:
    record = entry.run.record
    if record.imported:
        origin = f"imported from {record.imported.source}, SHA-256 {record.imported.sha256[:12]}"
    elif record.round:
        origin = f"distilled from {record.parent}, round {record.round}"
    else:
        origin = f"{record.relation} from {record.parent}" if record.parent else "trained from scratch"
    return (
        entry.ref,
        origin,
        _data(record.train_data) if record.train_data else "unknown",
        record.code_version,
    )


def _data(pin: DataPin) -> str:
    names = [portable(source) for source in pin.sources]
    more = f" and {len(names) - _SOURCES_SHOWN} more" * (len(names) > _SOURCES_SHOWN)
    return f"{', '.join(names[:_SOURCES_SHOWN])}{more} ({pin.amount}, fingerprint {pin.fingerprint[:12]})"


def _bounds(entry: Entry, root: Store) -> str:
    rows = sorted(
        (
            f"{each.label}: " * bool(each.label) + _data(each.data),
            each.settings.protocol + ", no EOS between documents" * (each.eos_between_documents is False),
            each.precision or "not recorded",
            format_perplexity(perplexity(each.nll), 2),
            f"{each.nll:.4f} ± {each.stderr:.4f}",
            f"{each.tokens:,}"
            + (f" ({each.tokens_left_out:,} masks left out)" if each.tokens_left_out else ""),
        )
        for each in bounds_of(entry.run, root)
        if each.step == entry.checkpoint.step
    )
    if not rows:
        return "These weights have not been evaluated."
    return _table(("Data", "Protocol", "Precision", "Perplexity bound", "Nats a token", "Tokens"), rows)


def _table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    return grid(header, ([*map(escape, row)] for row in rows))
