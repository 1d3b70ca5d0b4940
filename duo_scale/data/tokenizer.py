"""Tokenizers: taken from Hugging Face or trained on the corpus, and stored beside what they made."""

import functools
import logging
import os
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple, Self

import tokenizers

from duo_scale.config.choice import omit_if_default
from duo_scale.data import tokenizer_backends
from duo_scale.data.chat_template import ChatTemplate
from duo_scale.data.numerals import is_numerals, refuse_words
from duo_scale.data.tokenizer_backends import END_OF_TEXT, PADDING
from duo_scale.errors import DownloadError, UserError, first_line
from duo_scale.storage.records import Blob, Part, digest
from duo_scale.storage.schemes import is_bucket
from duo_scale.storage.store import Store

log = logging.getLogger(__name__)

# These name the tokenizer of all bytes, and that of the text's characters.
BYTES = "bytes"
CHARACTERS = "chars"
# This prefix, before a run's name, names that run's tokenizer.
RUN_TOKENIZER_PREFIX = "run:"

# A byte-level BPE needs a token for every byte, and one for the end of a text.
_BPE_SMALLEST = 257
_MOST_ANCHORS = 64
_LONGEST_QUOTE = 40


class TokenizerInfo(Part):
    """What a manifest or a run's record says about its tokenizer, and where the tokenizer's file is."""

    name: str
    size: int
    bos: int
    eos: int
    # What absorbing diffusion hides tokens with. It is `size` where the tokenizer has no id to spare.
    mask: int
    # A hash of what the ids mean, so it survives a change in how the library writes its files.
    fingerprint: str
    file: Blob
    pad: int | None = omit_if_default(None)
    chat_template: ChatTemplate | None = omit_if_default(None)

    def signature(self, identity: Any) -> Any:
        """Returns `identity`, which stands for the file in a key, with whatever else decides the rows."""
        if self.pad is None and self.chat_template is None:
            return identity
        template = self.chat_template.fingerprint if self.chat_template else None
        return [identity, self.pad, template]

    def __str__(self) -> str:
        return f"{self.name} ({self.size} tokens, fingerprint {self.fingerprint[:12]})"


class StoredTokenizer(NamedTuple):
    """A tokenizer's description, and the store that holds its file."""

    store: Store
    info: TokenizerInfo


@functools.lru_cache(maxsize=4)
def _parse(definition: str, literal: bool = False) -> Any:
    backend = tokenizers.Tokenizer.from_str(definition)
    backend.encode_special_tokens = literal
    # BPE dropout skips merges at random, with no seed, and a text must always give the same tokens.
    if isinstance(backend.model, tokenizers.models.BPE):
        backend.model.dropout = None
    if is_numerals(backend):
        refuse_words(backend)
    return backend


@dataclass(frozen=True)
class Tokenizer:
    """A tokenizer of the `tokenizers` library, held as its JSON definition so that it can be pickled."""

    name: str
    definition: str
    bos: int
    eos: int
    # The pad token that its settings name, where that is not `padding`.
    pad: int | None = None
    chat_template: ChatTemplate | None = None

    @functools.cached_property
    def size(self) -> int:
        return max(self.vocabulary().values()) + 1

    @functools.cached_property
    def mask(self) -> int:
        """Returns the mask's id: the tokenizer's own, else its added padding as in MDLM, else a new id."""
        decoder = _parse(self.definition).get_added_tokens_decoder()
        added = {token.content: id for id, token in decoder.items()}
        spare = self.size - 1 if added.get(PADDING) == self.size - 1 else self.size
        return added.get("[MASK]", added.get("<mask>", spare))

    @functools.cached_property
    def padding(self) -> int:
        """Returns the id of a pad token that has one of the usual names, or else EOS."""
        ids = (_parse(self.definition).token_to_id(token) for token in (PADDING, "<pad>", "<|pad|>"))
        return next((id for id in ids if id is not None), self.eos)

    @functools.cached_property
    def fingerprint(self) -> str:
        return digest([self.vocabulary(), self.bos, self.eos])

    @functools.cached_property
    def takes_only_ids(self) -> bool:
        """Returns whether this only stands in for the tokenizer that an imported model lacked."""
        return is_numerals(_parse(self.definition))

    @functools.cached_property
    def special_pattern(self) -> re.Pattern[str]:
        """Returns a pattern that matches any special token in a text."""
        added = _parse(self.definition).get_added_tokens_decoder().values()
        tokens = sorted((token.content for token in added if token.special), key=len, reverse=True)
        return re.compile("|".join(map(re.escape, tokens)) or "(?!)")

    @functools.cached_property
    def _bos_and_eos(self) -> tuple[str, ...]:
        added = _parse(self.definition).get_added_tokens_decoder()
        return tuple(added[id].content for id in (self.bos, self.eos) if id in added)

    @functools.cached_property
    def _anchors(self) -> list[str]:
        """Returns single letters and digits that `encode_continuation` can put before a text."""
        letters = (token for token in self.vocabulary() if len(token) == 1 and token.isalnum())
        return sorted(letters)[:_MOST_ANCHORS]

    def token(self, id: int) -> str:
        return _parse(self.definition).id_to_token(id)

    def without_bos_and_eos(self, text: str, at_start: bool = True, at_end: bool = True) -> str:
        """Strips any BOS and EOS from the ends of a text, with the whitespace outside them."""
        marks = self._bos_and_eos
        if at_start and text.lstrip().startswith(marks):
            text = text[_length_of_run(text, marks) :]
        if at_end and text.rstrip().endswith(marks):
            text = text[: len(text) - _length_of_run(text[::-1], [mark[::-1] for mark in marks])]
        return text

    def vocabulary(self) -> dict[str, int]:
        return _parse(self.definition).get_vocab()

    def encode(
        self, texts: Sequence[str], add_special_tokens: bool = False, literal: bool = False
    ) -> list[list[int]]:
        """Returns the ids of each text. With `literal`, special tokens are encoded as ordinary text."""
        backend = _parse(self.definition, True) if literal else _parse(self.definition)
        try:
            encodings = backend.encode_batch_fast(texts, add_special_tokens=add_special_tokens)
        # The library raises bare Exception, and does not say on what.
        except Exception as error:
            if (word := self._unencodable(texts)) is None:
                raise
            if self.takes_only_ids:
                raise UserError(
                    f"the model was imported with no tokenizer, so it takes token ids and cannot read "
                    f"{word[:_LONGEST_QUOTE]!r}. Give ids below {self.size}, or import it again with "
                    "--tokenizer"
                ) from None
            raise UserError(
                f"the tokenizer {self.name} cannot encode {word[:_LONGEST_QUOTE]!r} ({first_line(error)}); "
                "take it out of the text, or use a tokenizer that can encode it"
            ) from None
        return [encoding.ids for encoding in encodings]

    def _encoding(self, text: str) -> Any:
        """Encodes a text with offsets, or returns None if it cannot be encoded."""
        try:
            return _parse(self.definition).encode(text, add_special_tokens=False)
        except Exception:
            return None

    def _unencodable(self, texts: Iterable[str]) -> str | None:
        """Returns the first word that cannot be encoded or, if it is long, the character at fault."""
        for text in texts:
            if isinstance(text, str) and self._encoding(text) is None:
                word = next((word for word in text.split() if self._encoding(word) is None), text)
                if len(word) <= _LONGEST_QUOTE:
                    return word
                return next((character for character in word if self._encoding(character) is None), word)
        return None

    def encode_continuation(self, text: str, may_start_word: bool = False) -> list[int]:
        """Encodes a text that directly follows other tokens, where `encode` might begin a new word.

        It is encoded behind a letter or digit that shares no token with it, which is then taken off.
        """
        for anchor in self._anchors:
            encoding = self._encoding(anchor + text)
            if encoding is not None and not any(start < 1 < stop for start, stop in encoding.offsets):
                return [id for id, (start, _) in zip(encoding.ids, encoding.offsets, strict=True) if start]
        (alone,) = self.encode([text])
        if text[:1].isalnum() and not may_start_word:
            raise UserError(
                f"the tokenizer {self.name} cannot end a word with {text.split()[0][:_LONGEST_QUOTE]!r}; "
                "put a space before it"
            )
        return alone

    def decode(self, tokens: Sequence[int]) -> str:
        return _parse(self.definition).decode(tokens, skip_special_tokens=False)

    def token_text(self, token: int) -> str:
        """Returns one token's text, with the space that it would have in the middle of a text."""
        return self.decode([self.bos, token])[len(self.decode([self.bos])) :]

    def save(self, store: Store, name: str) -> TokenizerInfo:
        file = Blob.write(store, name, self.definition.encode())
        return TokenizerInfo(
            name=self.name,
            size=self.size,
            bos=self.bos,
            eos=self.eos,
            mask=self.mask,
            fingerprint=self.fingerprint,
            file=file,
            pad=self.pad,
            chat_template=self.chat_template,
        )

    @classmethod
    def load(cls, store: Store, info: TokenizerInfo) -> Self:
        return cls(
            info.name, info.file.read(store).decode(), info.bos, info.eos, info.pad, info.chat_template
        )


def _length_of_run(text: str, marks: Sequence[str]) -> int:
    """Returns the length of the run of marks, with any whitespace before each, that begins the text."""
    found = re.match(rf"(?:\s*+(?:{'|'.join(map(re.escape, marks))}))*+", text)
    return found.end() if found else 0


def bpe_size(name: str) -> int | None:
    """Returns N if `name` is `bpe:N`, which asks for a tokenizer trained on the corpus."""
    if not name.startswith("bpe:"):
        return None
    if not re.fullmatch(r"bpe:[0-9]{1,7}", name) or int(name[4:]) < _BPE_SMALLEST:
        raise UserError(f"tokenizer {name}: write bpe:N, with a vocabulary size N of {_BPE_SMALLEST} or more")
    return int(name[4:])


def is_trained(name: str) -> bool:
    """Returns whether the name asks for a vocabulary that is made from the text."""
    return name == CHARACTERS or bpe_size(name) is not None


def signature(name: str) -> Any:
    """Returns what identifies a tokenizer in a cache key, without loading it."""
    path = Path(name).expanduser()
    if not os.path.exists(path):
        return name
    files = sorted(path.iterdir()) if path.is_dir() else [path]
    stamps = [(file.name, file.stat().st_size, file.stat().st_mtime_ns) for file in files]
    return [str(path.resolve()), *stamps]


def train_bpe(name: str, texts: Iterable[str]) -> Tokenizer:
    """Trains a byte-level BPE, which can encode any text, on the start of the corpus."""
    return _with_end_of_text(name, tokenizer_backends.trained_bpe(texts, bpe_size(name)))


def of_characters(alphabet: Iterable[str]) -> Tokenizer:
    """Returns a tokenizer with one token for each character of the alphabet."""
    return _with_end_of_text(CHARACTERS, tokenizer_backends.of_characters(alphabet))


def _with_end_of_text(name: str, backend: Any) -> Tokenizer:
    backend.add_special_tokens([END_OF_TEXT])
    end = backend.token_to_id(END_OF_TEXT)
    return Tokenizer(name, backend.to_str(), end, end)


def fixed_vocabulary(name: str) -> Tokenizer | None:
    """Returns the tokenizer `bytes` or `chars:ALPHABET`, if the name is one of those."""
    if name == BYTES:
        return _with_end_of_text(BYTES, tokenizer_backends.of_bytes())
    kind, _, alphabet = name.partition(":")
    if kind == CHARACTERS and alphabet:
        return of_characters(alphabet)
    return None


def load_pretrained(name: str, add_padding: bool = True) -> Tokenizer:
    """Loads a hub tokenizer, a folder saved by transformers, or a tokenizer.json. No code of it is run."""
    if fixed := fixed_vocabulary(name):
        return fixed
    is_file = is_bucket(name) or os.path.isfile(os.path.expanduser(name))
    try:
        if is_file:
            backend, settings = tokenizer_backends.from_file(name)
        else:
            backend, settings = tokenizer_backends.from_transformers(name, add_padding)
    except DownloadError:
        raise
    # The libraries raise bare Exception, among many others.
    except Exception as error:
        raise UserError(
            f"cannot load the tokenizer {name}: {first_line(error)} "
            "(give a Hugging Face name, a folder, a tokenizer.json, bpe:N, chars or bytes)"
        ) from None
    # Some tokenizers are saved with these on, and would silently cut documents short.
    backend.no_truncation()
    backend.no_padding()
    if getattr(backend.model, "dropout", None):
        log.warning("%s has BPE dropout, which is left off so that a text always gives the same rows.", name)
        backend.model.dropout = None
    tokenizer = Tokenizer(name, backend.to_str(), **settings)
    return replace(tokenizer, pad=None) if tokenizer.pad == tokenizer.padding else tokenizer
