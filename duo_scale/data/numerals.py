"""The stand-in tokenizer of a model that came without one. It reads and writes ids as their numbers."""

from typing import Any

import tokenizers

# Id 0 has the usual name of an end-of-text token, so that a recipe can load the file as its tokenizer.
_ZERO = "<|endoftext|>"


def numerals(size: int, has_mask: bool) -> Any:
    """Returns the tokenizer's backend. A mask takes the last id."""
    unmasked_size = size - 1 if has_mask else size
    words = [_ZERO, *map(str, range(1, unmasked_size))]
    model = tokenizers.models.WordLevel({word: id for id, word in enumerate(words)}, _ZERO)
    backend = tokenizers.Tokenizer(model)
    backend.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    decoders = [tokenizers.decoders.Replace(_ZERO, "0"), tokenizers.decoders.WordPiece(cleanup=False)]
    backend.decoder = tokenizers.decoders.Sequence(decoders)
    if has_mask:
        backend.add_special_tokens(["[MASK]"])
    refuse_words(backend)
    return backend


def is_numerals(backend: Any) -> bool:
    """Recognises this tokenizer by its vocabulary, since an export or a copy has another name."""
    model = backend.model
    if not isinstance(model, tokenizers.models.WordLevel) or model.id_to_token(0) != _ZERO:
        return False
    size = backend.get_vocab_size(with_added_tokens=False)
    return all(model.id_to_token(id) == str(id) for id in range(1, size))


def refuse_words(backend: Any) -> None:
    """Makes any word but an id an error. Some stored copies would otherwise read such a word as 0."""
    backend.normalizer = tokenizers.normalizers.Replace(tokenizers.Regex(r"(?<!\S)0(?!\S)"), _ZERO)
    # An unknown token that is not in the vocabulary makes an unknown word an error.
    backend.model.unk_token = "not an id"
