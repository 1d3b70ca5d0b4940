"""Writes the user's files that record.py put into study.tar.xz. The tests use that archive, and not this."""

import json
import random
from pathlib import Path

import numpy as np
import torch
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import GPT2Config, GPT2LMHeadModel, PreTrainedTokenizerFast

EOS = "<|endoftext|>"
NOUNS = ["noise", "signal", "token", "teacher", "student"]
WORDS = [EOS, "<unk>", "the", "a", *NOUNS, "follows", "leads", ".", ",", ":", "user", "assistant", "system"]
TEMPLATE = (
    "{% for message in messages %}{{ message.role }} , {{ message.content }} {{ eos_token }} {% endfor %}"
    "{% if add_generation_prompt %}assistant , {% endif %}"
)
chance = random.Random(0)


def phrase():
    return f"{chance.choice(['the', 'a'])} {chance.choice(NOUNS)}"


def sentence():
    return f"{phrase()} {chance.choice(['follows', 'leads'])} {phrase()} ."


def write_lines(name, lines):
    Path(name).write_text("".join(f"{line}\n" for line in lines))


def write_records(name, records):
    write_lines(name, map(json.dumps, records))


def write_tokenizers_and_judge():
    tokenizer = Tokenizer(models.WordLevel({word: id for id, word in enumerate(WORDS)}, unk_token="<unk>"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.add_special_tokens([EOS])
    tokenizer.save("tokenizer.json")
    wrapped = PreTrainedTokenizerFast(tokenizer_object=tokenizer, bos_token=EOS, eos_token=EOS)
    wrapped.save_pretrained("judge")
    wrapped.chat_template = TEMPLATE
    wrapped.save_pretrained("chat-tokenizer")
    torch.manual_seed(0)
    sizes = {"vocab_size": len(WORDS), "n_positions": 32, "n_embd": 8, "n_layer": 1, "n_head": 2}
    config = GPT2Config(**sizes, bos_token_id=0, eos_token_id=0, initializer_range=0.3)
    GPT2LMHeadModel(config).save_pretrained("judge")


def write_texts():
    Path("folder").mkdir()
    for name in ("text.txt", "other.txt", "folder/a.txt", "folder/b.txt", "folder/c.txt"):
        write_lines(name, (sentence() for _ in range(60)))
    write_lines("marked.txt", (f"{sentence()}{EOS}" for _ in range(60)))
    rows = (f"{number},{chance.choice(NOUNS)},{number}.5" for number in range(60))
    write_lines("table.txt", ["id,noun,mass", *rows])


def pair(sentences=1):
    return {"prompt": phrase(), "response": " ".join(sentence() for _ in range(sentences))}


def chat():
    turns = [{"role": role, "content": phrase()} for role in ("user", "assistant") * 2]
    turns[chance.choice([1, 3])]["weight"] = chance.choice([0, 1])
    return {"system": phrase(), "messages": turns}


def write_pairs():
    write_records("pairs.jsonl", (pair(3 if number % 10 == 4 else 1) for number in range(60)))
    write_records("chats.jsonl", (chat() for _ in range(40)))
    kinds = ("response", "completion") * 30
    blank = {"response": None, "completion": None}
    write_records("two-kinds.jsonl", ({"prompt": phrase(), **blank, kind: sentence()} for kind in kinds))
    items = ({"prompt": f"{phrase()} leads the", "response": " noise ."} for _ in range(4))
    write_records("items.jsonl", items)
    write_lines("prompts.txt", (phrase() for _ in range(3)))


def write_ids():
    documents = [[WORDS.index(word) for word in sentence().split()] for _ in range(60)]
    np.array([id for ids in documents for id in (*ids, 0)], "<u2").tofile("ids.bin")
    padded = (
        {
            "input_ids": [*ids, 1, 1],
            "attention_mask": [1] * 6 + [0, 0],
            "labels": [-100, -100, *ids[2:], 1, 1],
        }
        for ids in documents
    )
    write_records("ids.jsonl", padded)


def write_all():
    write_tokenizers_and_judge()
    write_texts()
    write_pairs()
    write_ids()
