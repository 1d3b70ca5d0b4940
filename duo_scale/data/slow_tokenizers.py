"""Tokenizers that transformers has only in Python, rebuilt for the tokenizers library."""

import re
from typing import Any

import tokenizers


def fast_form(slow: Any) -> Any:
    """Returns a backend that gives the same ids as `slow`."""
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
