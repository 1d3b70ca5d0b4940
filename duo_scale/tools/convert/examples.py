"""The examples of a model card, which any kind of export may show."""

import json

from duo_scale.data.tokenizer import Tokenizer
from duo_scale.errors import UserError
from duo_scale.markdown import escape
from duo_scale.registry.records import RunRecord
from duo_scale.report.settings import (
    PAPERS_DISTILLERS,
    distiller_title,
    is_one_of_several_rounds,
    round_title,
)

IMPORT_COMMAND = "duo-scale import FOLDER --name model"
# The steps that the examples sample with. A student of DCD or SDTT gets the fewest that the paper measures.
_PAPERS_STUDENT_STEPS = 8
_OTHER_STUDENT_STEPS = 4


def _sampling_steps(record: RunRecord) -> int:
    """Returns the number of steps to sample with, and never fewer than a student was trained for."""
    distill = record.recipe.distill
    usual = record.method.usual_steps
    if not record.round or not distill:
        return usual
    if record.method.block:
        # This is two tokens for each network call.
        few = max(1, usual // 2)
    elif distiller_title(record) in PAPERS_DISTILLERS.values():
        return _PAPERS_STUDENT_STEPS
    else:
        few = _OTHER_STUDENT_STEPS
    trained_for = distill.settings.get("sampling_steps")
    return max(few, trained_for) if isinstance(trained_for, int) else few


def distillation_advice(record: RunRecord) -> list[str]:
    """Returns the card's paragraph on how a student was made and is to be sampled, or none for a teacher."""
    distill = record.recipe.distill
    if not record.round or not distill:
        return []
    budget = f"{distill.steps:,} training steps of {distill.batch:,} rows"
    if is_one_of_several_rounds(record):
        budget += " a round"
    # A plug-in's other settings might name someone's folders.
    numbers = [f"{key} {value:g}" for key, value in distill.settings.items() if type(value) in (int, float)]
    how = escape(f"{round_title(record)} ({', '.join([budget, *numbers])})")
    steps = _sampling_steps(record)
    calls = " for each block" if record.method.block else f", which take {steps + 1} network calls"
    return [
        f"It was distilled with {how}, to write in few steps. **Sample it with {steps} steps**{calls}. "
        "Its likelihood bound is no measure of its samples."
    ]


def with_duo_scale(record: RunRecord, import_command: str = IMPORT_COMMAND) -> str:
    """Returns the card's example of the commands and, for a student, how it was made and is to be sampled."""
    advice = distillation_advice(record)
    steps = f" --steps {_sampling_steps(record)}" if advice else ""
    return "\n\n".join([*advice, f"```sh\n{import_command}\nduo-scale sample model{steps}\n```"])


def example_text(tokenizer: Tokenizer) -> str:
    """Returns a prompt that the tokenizer can read. One of characters or numerals knows only some texts."""
    try:
        tokenizer.encode(["The"])
    except UserError:
        special = tokenizer.bos, tokenizer.eos, tokenizer.pad, tokenizer.mask
        return tokenizer.decode([id for id in range(tokenizer.size) if id not in special][-1:])
    return "The"


def with_transformers(record: RunRecord, text: str, auto_kind: str, has_code: bool = True) -> str:
    """Returns the card's example of sampling the model with transformers, with `text` as its prompt."""
    auto = f"AutoModelFor{auto_kind}"
    folder = "FOLDER, trust_remote_code=True" if has_code else "FOLDER"
    if record.method.is_causal:
        options = f"do_sample=True, top_k=0, max_length={record.recipe.data.length}"
    else:
        options = f"steps={_sampling_steps(record)}"
    end = ", tokenizer.eos_token_id" if record.trained_on_pairs else ""
    quoted = json.dumps(text, ensure_ascii=False)
    prompt = f"[tokenizer.bos_token_id, *tokenizer.encode({quoted}, add_special_tokens=False){end}]"
    if record.trained_on_pairs and record.tokenizer.chat_template:
        chat = '[{"role": "user", "content": "Name a fruit."}]'
        prompt = f"tokenizer.apply_chat_template({chat}, add_generation_prompt=True, return_dict=False)"
    return f"""```python
import torch
from transformers import {auto}, AutoTokenizer

tokenizer = AutoTokenizer.from_pretrained({folder})
model = {auto}.from_pretrained({folder})
prompt = {prompt}
rows = model.generate(torch.tensor([prompt]), {options})
print(tokenizer.decode(rows[0, len(prompt):]).split(tokenizer.eos_token)[0])
```"""
