"""A tokenizer's chat template lays out every example and every question. transformers is the oracle."""

import json
from pathlib import Path

import pytest
import tokenizers
from transformers import AutoTokenizer, PreTrainedTokenizerFast

import duo_scale
from duo_scale.data.examples import decode_answer, encode_examples, encode_prompts
from duo_scale.data.tokenizer import load_pretrained
from duo_scale.errors import UserError
from tests.data.preparing import examples, prepared, refusal, write_records
from tests.workbench import settings

INPUTS = Path(__file__).with_name("inputs")
CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
LLAMA = (
    "{% for m in messages %}{% if m.role == 'user' %}{{ bos_token }}[INST] {{ m.content }} [/INST]"
    "{% elif m.role == 'assistant' %} {{ m.content }} {{ eos_token }}{% endif %}{% endfor %}"
)
WITH_TOOLS = (
    "{{ bos_token }}{% if tools %}Use {{ tools | tojson }}{% endif %}{% for m in messages %}{{ m.role }}:"
    "{{ m.content }}{% for c in m.tool_calls %}!{{ c.function.name }}({{ c.function.arguments.port }})"
    "{% endfor %}{{ eos_token }}{% endfor %}{% if add_generation_prompt %}assistant:{% endif %}"
)
# The template, its BOS and its EOS.
STYLES = {
    "smollm": (CHATML, "<|im_start|>", "<|im_end|>"),
    "qwen": (CHATML, None, "<|im_end|>"),
    "gemma": ("{{ bos_token }}" + CHATML, "<s>", "</s>"),
    "llama": (LLAMA, "<s>", "</s>"),
}
TURNS = [("user", "a"), ("assistant", "b"), ("user", "c"), ("assistant", "d")]
CHAT = [{"role": role, "content": text} for role, text in TURNS]


def saved(folder, template, bos="<s>", eos="</s>"):
    backend = tokenizers.Tokenizer.from_str(load_pretrained("bytes").definition)
    backend.add_special_tokens(["<s>", "</s>", "<|im_start|>", "<|im_end|>"])
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend, bos_token=bos, eos_token=eos, pad_token=eos)
    tokenizer.chat_template = template
    tokenizer.save_pretrained(folder / "tokenizer")
    return tokenizer, folder / "tokenizer"


def asked(tokenizer, messages):
    return tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=False)


def decoded(bench, source, template):
    tokenizer, folder = saved(bench.folder, template)
    data = prepared(bench, source, tokenizer=folder, length=300)
    return [tuple(map(tokenizer.decode, example)) for example in examples(data)]


@pytest.mark.parametrize("style", STYLES)
def test_rows_hold_the_tokens_that_transformers_gives(bench, style):
    tokenizer, folder = saved(bench.folder, *STYLES[style])
    rendered = tokenizer.apply_chat_template(CHAT[:1], add_generation_prompt=True, tokenize=False)
    whole = tokenizer.apply_chat_template(CHAT[:2], tokenize=False)
    records = [
        {"messages": CHAT},
        {"prompt": "a", "response": "b"},
        {"prompt": rendered, "completion": whole.removeprefix(rendered)},
    ]
    data = prepared(bench, write_records(bench.folder / "a.jsonl", records), tokenizer=folder, length=64)
    eos = tokenizer.eos_token_id
    added = [eos] if style == "qwen" else []
    for (prompt, response), place in zip(examples(data), (1, 3, 1, 1), strict=True):
        assert prompt == added + asked(tokenizer, CHAT[:place])
        answered = tokenizer.apply_chat_template(CHAT[: place + 1], return_dict=False)
        rest = [*answered[len(prompt) - len(added) :], eos]
        assert response == rest[: rest.index(eos)]
        assert decode_answer(response, data.tokenizer()) == CHAT[place]["content"]


def test_tools_go_through_a_template_that_knows_them(bench):
    assert [response for _, response in decoded(bench, INPUTS / "chat-tools.jsonl", WITH_TOOLS)] == [
        "!tide(Hull)",
        "At five past two.",
        "Let me look.!tide(Hull)",
    ]
    ((prompt, _),) = decoded(bench, INPUTS / "chat-columns.jsonl", WITH_TOOLS)
    assert prompt.startswith('<s>Use [{"type": "function", "function": {"name": "tide"}}]system:Answer in')


def test_tools_are_not_lost_in_a_template_that_ignores_them(bench):
    template = STYLES["gemma"][0]
    assert '"arguments": {"port": "Hull"}' in decoded(bench, INPUTS / "chat-tools.jsonl", template)[0][1]
    assert (
        'French.\n<tools>[{"name": "tide"}]' in decoded(bench, INPUTS / "chat-columns.jsonl", template)[0][0]
    )


def test_a_template_that_would_lose_a_turn_or_ask_otherwise_is_refused(bench):
    source = INPUTS / "chat-columns.jsonl"
    for template, cause in (
        (LLAMA, "leaves out a turn of 'system'"),
        ("{{ raise_exception('No system role') if messages | length > 2 }}" + CHATML, "No system role"),
        (CHATML + "{{ '<think>' if add_generation_prompt }}", "would not be asked as it was trained"),
    ):
        assert cause in refusal(bench, source, tokenizer=saved(bench.folder, template)[1], length=300)


def test_a_special_token_inside_a_turn_stays_text_and_the_date_is_fixed(bench):
    tokenizer, folder = saved(bench.folder, "{{ strftime_now('%Y') }}" + LLAMA)
    path = write_records(bench.folder / "a.jsonl", [{"prompt": "a</s>b", "response": "c</s>d</s>"}])
    ((prompt, response),) = examples(prepared(bench, path, tokenizer=folder, length=64))
    assert bytes(response) == b" c</s>d " and tokenizer.eos_token_id not in prompt
    assert tokenizer.decode(prompt) == "<s>2024<s>[INST] a</s>b [/INST]"


def test_ids_that_transformers_made_give_the_rows_of_their_chat(bench):
    tokenizer, folder = saved(bench.folder, *STYLES["smollm"])
    ids = tokenizer.apply_chat_template(CHAT, return_dict=False)
    labels = [-100] * len(ids)
    for place in (1, 3):
        start = len(asked(tokenizer, CHAT[:place]))
        labels[start : start + 3] = ids[start : start + 3]
    of_ids = write_records(bench.folder / "a.jsonl", [{"input_ids": ids, "labels": labels}])
    of_chat = write_records(bench.folder / "b.jsonl", [{"messages": CHAT}])
    found = prepared(bench, of_ids, "--column", "input_ids", tokenizer=folder, length=64)
    assert found.fingerprint == prepared(bench, of_chat, tokenizer=folder, length=64).fingerprint


def test_a_model_is_asked_by_its_template_wherever_it_goes(bench):
    tokenizer, folder = saved(bench.folder, *STYLES["qwen"])
    chats = write_records(bench.folder / "chats.jsonl", [{"messages": CHAT}] * 10)
    one = write_records(bench.folder / "one.jsonl", [{"messages": CHAT}])
    chosen = settings(data__train=chats, data__length=56, objective__kind="ar", train__steps=2)
    bench.train(*chosen, *settings(data__tokenizer=folder))
    folder.rename(bench.folder / "gone")
    first, second = ([tokenizer.eos_token_id, *asked(tokenizer, CHAT[:place])] for place in (1, 3))

    assert bench.json("sample", "tiny", "--prompts", one)["tokens"][: len(second)] == second
    scores = [json.loads(line) for line in bench.run("score", "tiny", "--data", one).out.splitlines()]
    bound = bench.json("evaluate", "tiny", "--data", one)
    assert -sum(each["log_likelihood"] for each in scores) / 4 == pytest.approx(bound["nll"], rel=1e-4)

    bench.json("export", "tiny", "--out", bench.folder / "out")
    exported = AutoTokenizer.from_pretrained(bench.folder / "out", trust_remote_code=True)
    assert asked(exported, CHAT[:3]) == second
    bench.json("import", bench.folder / "out", "--name", "back")
    bench.train(*chosen, *settings(init_from="back"), "--name", "tuned")
    for name in ("tiny", "back", "tuned"):
        assert duo_scale.load(name, bench.root).sample(prompt="a")[0].tokens[: len(first)] == first

    other = prepared(
        bench, chats, tokenizer=saved(bench.folder, "?" + CHATML, None, "<|im_end|>")[1], length=56
    )
    assert "chat templates differ" in bench.run("evaluate", "tiny", "--data", other.store.url).err


@pytest.mark.parametrize("style", STYLES)
def test_rendered_text_is_never_wrapped_twice(tmp_path, style):
    theirs, folder = saved(tmp_path, *STYLES[style])
    tokenizer = load_pretrained(str(folder))
    prompt = theirs.apply_chat_template(CHAT[:1], add_generation_prompt=True, tokenize=False)
    whole = theirs.apply_chat_template(CHAT[:2], tokenize=False)
    bare = prompt.rstrip()
    pairs = [("a", "b"), (bare, whole[len(bare) :]), (bare, whole[len(prompt) :])]
    pairs.append((whole[: len(bare) + 1], whole[len(bare) + 1 :]))
    expected, *others = encode_examples(pairs, tokenizer)
    assert others == [expected] * 3
    assert encode_prompts([bare], tokenizer) == [expected[0]]
    with pytest.raises(UserError, match="does not end with"):
        encode_examples([(bare[:-3], whole[len(bare) - 3 :])], tokenizer)


def test_a_rendered_response_of_several_turns_is_refused(tmp_path):
    theirs, folder = saved(tmp_path, *STYLES["qwen"])
    prompt = theirs.apply_chat_template(CHAT[:1], add_generation_prompt=True, tokenize=False)
    response = theirs.apply_chat_template(CHAT, tokenize=False).removeprefix(prompt)
    with pytest.raises(UserError, match="nothing after its"):
        encode_examples([(prompt, response)], load_pretrained(str(folder)))
