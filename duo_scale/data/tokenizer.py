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
from duo_scale.data.chat_template import ChatTemplate
from duo_scale.data.downloads import download_pretrained
from duo_scale.data.numerals import is_numerals, refuse_words
from duo_scale.data.slow_tokenizers import fast_form
from duo_scale.errors import DownloadError, UserError, first_line
from duo_scale.storage.records import Blob, Part, digest
from duo_scale.storage.store import Store, open_store

log = logging.getLogger(__name__)

# As a tokenizer's name: every byte, the characters of the text, and the tokenizer of a run.
BYTES, CHARACTERS, OF_RUN = "bytes", "chars", "run:"

_END_OF_TEXT = "<|endoftext|>"
_PADDING = "[PAD]"
_BPE_SMALLEST = 257  # every byte, and the end of a text
_BPE_TRAINING_CHARACTERS = 100_000_000
_MOST_ANCHORS = 64
_LONGEST_QUOTE = 40
# A lone tokenizer.json does not say which tokens frame a text.
_USUAL_FRAMES = (
    ("<s>", "</s>"),
    ("[CLS]", "[SEP]"),
    ("<bos>", "<eos>"),
    ("<|begin_of_text|>", "<|end_of_text|>"),
    (_END_OF_TEXT, _END_OF_TEXT),
)


class TokenizerInfo(Part):
    name: str
    size: int
    bos: int
    eos: int
    # What absorbing diffusion hides tokens with. It is `size` where the tokenizer has no id to spare.
    mask: int
    # Of what the ids mean, so it survives a change in how the library writes its files.
    fingerprint: str
    file: Blob
    pad: int | None = omit_if_default(None)
    chat_template: ChatTemplate | None = omit_if_default(None)

    def signature(self, identity: Any) -> Any:
        """Returns `identity`, which stands for the file in a key, with whatever else decides the rows."""
        if self.pad is None and self.chat_template is None:
            return identity
        return [identity, self.pad, self.chat_template and self.chat_template.fingerprint]

    def __str__(self) -> str:
        return f"{self.name} ({self.size} tokens, fingerprint {self.fingerprint[:12]})"


class StoredTokenizer(NamedTuple):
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
        """The mask's id: the tokenizer's own, else its added padding as in MDLM's code, else a new id."""
        added = {each.content: id for id, each in _parse(self.definition).get_added_tokens_decoder().items()}
        spare = self.size - 1 if added.get(_PADDING) == self.size - 1 else self.size
        return added.get("[MASK]", added.get("<mask>", spare))

    @functools.cached_property
    def padding(self) -> int:
        ids = (_parse(self.definition).token_to_id(token) for token in (_PADDING, "<pad>", "<|pad|>"))
        return next((id for id in ids if id is not None), self.eos)

    @functools.cached_property
    def fingerprint(self) -> str:
        return digest([self.vocabulary(), self.bos, self.eos])

    @functools.cached_property
    def takes_only_ids(self) -> bool:
        """Whether it only stands in for the tokenizer that an imported model lacked."""
        return is_numerals(_parse(self.definition))

    @functools.cached_property
    def special_pattern(self) -> re.Pattern[str]:
        """Matches any special token that a text spells."""
        added = _parse(self.definition).get_added_tokens_decoder().values()
        tokens = sorted((each.content for each in added if each.special), key=len, reverse=True)
        return re.compile("|".join(map(re.escape, tokens)) or "(?!)")

    @functools.cached_property
    def _bos_and_eos(self) -> tuple[str, ...]:
        added = _parse(self.definition).get_added_tokens_decoder()
        return tuple(added[id].content for id in (self.bos, self.eos) if id in added)

    @functools.cached_property
    def _anchors(self) -> list[str]:
        letters = (token for token in self.vocabulary() if len(token) == 1 and token.isalnum())
        return sorted(letters)[:_MOST_ANCHORS]

    def token(self, id: int) -> str:
        return _parse(self.definition).id_to_token(id)

    def without_bos_and_eos(self, text: str, at_start: bool = True, at_end: bool = True) -> str:
        """Takes off those that a text spells at its ends, with the whitespace beyond them."""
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
        """With `literal`, a special token that a text spells out is encoded as any other text."""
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
                "take it out of the text, or use a tokenizer that can spell it"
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
                word = next((each for each in text.split() if self._encoding(each) is None), text)
                characters = word if len(word) > _LONGEST_QUOTE else ""
                return next((each for each in characters if self._encoding(each) is None), word)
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

    def spell(self, token: int) -> str:
        """One token's text, with the space that it would bring in mid-text."""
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
    """Returns where the marks end that the text begins with."""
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
    """Whether the name asks for a vocabulary that is made from the text."""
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
    """Trains a byte-level BPE, which can spell any text, on the start of the corpus."""

    def leading() -> Iterable[str]:
        seen = 0
        for text in texts:
            yield text
            if (seen := seen + len(text)) > _BPE_TRAINING_CHARACTERS:
                return

    backend = tokenizers.Tokenizer(tokenizers.models.BPE())
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=bpe_size(name),
        special_tokens=[_END_OF_TEXT],
        initial_alphabet=tokenizers.pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    # A list, so that a reading error surfaces here and not inside the trainer's threads.
    backend.train_from_iterator(list(leading()), trainer)
    return _with_end(name, backend)


def of_characters(alphabet: Iterable[str]) -> Tokenizer:
    # An unknown token that is not in the vocabulary makes a stray character an error. Else it is dropped.
    backend = _without_merges(sorted(set(alphabet)), unk_token="an unknown character")
    backend.decoder = tokenizers.decoders.Fuse()
    return _with_end(CHARACTERS, backend)


def _of_bytes() -> Tokenizer:
    """A byte's id is its value."""
    # ByteLevel spells a printable byte as itself, and the others in turn with the characters from 256 on.
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    others = (each for each in alphabet if ord(each) > 255)
    backend = _without_merges([chr(byte) if chr(byte) in alphabet else next(others) for byte in range(256)])
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    return _with_end(BYTES, backend)


def _without_merges(tokens: list[str], **options: str) -> Any:
    return tokenizers.Tokenizer(
        tokenizers.models.BPE({each: id for id, each in enumerate(tokens)}, [], **options)
    )


def _with_end(name: str, backend: Any) -> Tokenizer:
    backend.add_special_tokens([_END_OF_TEXT])
    end = backend.token_to_id(_END_OF_TEXT)
    return Tokenizer(name, backend.to_str(), end, end)


def fixed_vocabulary(name: str) -> Tokenizer | None:
    """Returns the tokenizer `bytes` or `chars:ALPHABET`, if the name is one of those."""
    kind, _, alphabet = name.partition(":")
    return (
        _of_bytes() if name == BYTES else of_characters(alphabet) if kind == CHARACTERS and alphabet else None
    )


def load_pretrained(name: str, add_padding: bool = True) -> Tokenizer:
    """Loads a hub tokenizer, a folder saved by transformers, or a tokenizer.json. No code of it is run."""
    if fixed := fixed_vocabulary(name):
        return fixed
    is_file = name.startswith("s3://") or os.path.isfile(os.path.expanduser(name))
    try:
        backend, settings = _from_file(name) if is_file else _from_transformers(name, add_padding)
    except DownloadError:
        raise
    # The libraries raise bare Exception, among many others.
    except Exception as error:
        raise UserError(
            f"cannot load the tokenizer {name}: {first_line(error)} "
            "(give a Hugging Face name, a folder, a tokenizer.json, bpe:N, chars or bytes)"
        ) from None
    # Some tokenizers are saved with these on, and would cut documents short without a word.
    backend.no_truncation()
    backend.no_padding()
    if getattr(backend.model, "dropout", None):
        log.warning("%s has BPE dropout, which is left off so that a text always gives the same rows.", name)
        backend.model.dropout = None
    tokenizer = Tokenizer(name, backend.to_str(), **settings)
    return replace(tokenizer, pad=None) if tokenizer.pad == tokenizer.padding else tokenizer


def _from_file(url: str) -> tuple[Any, dict[str, Any]]:
    """Returns the backend, and the other fields of a Tokenizer."""
    backend = tokenizers.Tokenizer.from_str(open_store(url).read("").decode("utf-8-sig"))
    for frame in _USUAL_FRAMES:
        bos, eos = (backend.token_to_id(token) for token in frame)
        if bos is not None and eos is not None:
            return backend, {"bos": bos, "eos": eos, "pad": (backend.padding or {}).get("pad_id")}
    raise ValueError(
        "it has no recognisable end-of-text token; give the folder with its tokenizer_config.json"
    )


def _from_transformers(name: str, add_padding: bool) -> tuple[Any, dict[str, Any]]:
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
        loaded.add_special_tokens({"pad_token": _PADDING})
    return loaded.backend_tokenizer if loaded.is_fast else fast_form(loaded), settings
