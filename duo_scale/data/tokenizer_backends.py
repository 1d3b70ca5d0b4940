"""Building and loading backends: the objects of the `tokenizers` library that a Tokenizer wraps."""

import functools
import os
import re
from collections.abc import Iterable, Iterator
from typing import Any

import tokenizers

from duo_scale.data.chat_template import ChatTemplate
from duo_scale.data.downloads import download_pretrained
from duo_scale.storage.store import open_store

END_OF_TEXT = "<|endoftext|>"
PADDING = "[PAD]"

_BPE_TRAINING_CHARACTERS = 100_000_000
# A lone tokenizer.json does not say which tokens begin and end a text.
_USUAL_BOS_AND_EOS = (
    ("<s>", "</s>"),
    ("[CLS]", "[SEP]"),
    ("<bos>", "<eos>"),
    ("<|begin_of_text|>", "<|end_of_text|>"),
    (END_OF_TEXT, END_OF_TEXT),
)


def trained_bpe(texts: Iterable[str], size: int | None) -> Any:
    """Trains a byte-level BPE of `size` tokens on the first of the texts."""
    backend = tokenizers.Tokenizer(tokenizers.models.BPE())
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=size,
        special_tokens=[END_OF_TEXT],
        initial_alphabet=tokenizers.pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    # A list, so that a reading error surfaces here and not inside the trainer's threads.
    backend.train_from_iterator(list(_training_texts(texts)), trainer)
    return backend


def _training_texts(texts: Iterable[str]) -> Iterator[str]:
    characters = 0
    for text in texts:
        yield text
        characters += len(text)
        if characters > _BPE_TRAINING_CHARACTERS:
            return


def of_characters(alphabet: Iterable[str]) -> Any:
    """Returns a backend with one token for each character of the alphabet."""
    # An unknown token that is not in the vocabulary makes a stray character an error. Else it is dropped.
    backend = _without_merges(sorted(set(alphabet)), unk_token="an unknown character")
    backend.decoder = tokenizers.decoders.Fuse()
    return backend


def of_bytes() -> Any:
    """Returns a backend in which each byte's id is its value."""
    # ByteLevel writes a printable byte as itself, and the others in turn with the characters from 256 on.
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    others = (character for character in alphabet if ord(character) > 255)
    backend = _without_merges([chr(byte) if chr(byte) in alphabet else next(others) for byte in range(256)])
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    return backend


def _without_merges(tokens: list[str], **options: str) -> Any:
    vocabulary = {token: id for id, token in enumerate(tokens)}
    return tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, [], **options))


def from_file(url: str) -> tuple[Any, dict[str, Any]]:
    """Loads a tokenizer.json. Returns the backend, and the other fields of a Tokenizer."""
    backend = tokenizers.Tokenizer.from_str(open_store(url).read("").decode("utf-8-sig"))
    for tokens in _USUAL_BOS_AND_EOS:
        bos, eos = (backend.token_to_id(token) for token in tokens)
        if bos is not None and eos is not None:
            return backend, {"bos": bos, "eos": eos, "pad": (backend.padding or {}).get("pad_id")}
    raise ValueError(
        "it has no recognisable end-of-text token; give the folder with its tokenizer_config.json"
    )


def from_transformers(name: str, add_padding: bool) -> tuple[Any, dict[str, Any]]:
    """Loads a hub tokenizer or a saved folder. Returns the backend, and the other fields of a Tokenizer."""
    from transformers import AutoTokenizer

    path = os.path.expanduser(name)
    load = functools.partial(AutoTokenizer.from_pretrained, path, trust_remote_code=False)
    loaded = download_pretrained(path, ["tokenizer_config.json", "tokenizer.json"], load)
    eos = loaded.sep_token_id if loaded.eos_token_id is None else loaded.eos_token_id
    if eos is None:
        raise ValueError("it has neither an end-of-text nor a separator token")
    bos = next(token for token in (loaded.bos_token_id, loaded.cls_token_id, eos) if token is not None)
    settings = {"bos": bos, "eos": eos, "pad": loaded.pad_token_id, "chat_template": ChatTemplate.of(loaded)}
    # As in the paper, where this makes GPT-2's vocabulary 50258.
    if add_padding and loaded.pad_token is None:
        loaded.add_special_tokens({"pad_token": PADDING})
    backend = loaded.backend_tokenizer if loaded.is_fast else _fast_form(loaded)
    return backend, settings


def _fast_form(slow: Any) -> Any:
    """Rebuilds a tokenizer that transformers has only in Python, as a backend that gives the same ids."""
    if type(slow).__name__ != "EsmTokenizer":
        raise ValueError(f"{type(slow).__name__} has no fast form, and of such only ESM's can be rebuilt")
    vocabulary = slow.get_vocab()
    backend = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, slow.unk_token))
    # ESM splits off every token of its vocabulary wherever it stands. A stretch between them is unknown.
    longest_first = sorted(vocabulary, key=len, reverse=True)
    any_token = tokenizers.Regex("|".join(map(re.escape, longest_first)))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.Sequence(
        [tokenizers.pre_tokenizers.WhitespaceSplit(), tokenizers.pre_tokenizers.Split(any_token, "isolated")]
    )
    backend.add_special_tokens(sorted(slow.all_special_tokens))
    backend.post_processor = tokenizers.processors.TemplateProcessing(
        single=[slow.cls_token, "$A", slow.eos_token],
        special_tokens=[(slow.cls_token, slow.cls_token_id), (slow.eos_token, slow.eos_token_id)],
    )
    # A sequence is written without spaces, as in a FASTA file.
    backend.decoder = tokenizers.decoders.Fuse()
    return backend
