"""How large text and vocabularies are before anything is prepared, found without the network."""

import math
import os
from dataclasses import dataclass

from duo_scale.config.source import BUILTIN, HUB, Source
from duo_scale.data import tokenizer as tokenizers
from duo_scale.data.sources import Corpus, Pair
from duo_scale.data.sources.builtin import BuiltinReader
from duo_scale.data.sources.locate import locate
from duo_scale.errors import DuoScaleError

_GPT2_VOCABULARY = 50258
_GPT2_BYTES_A_TOKEN = 4.4
_VOCABULARIES = {"gpt2": _GPT2_VOCABULARY, "bert-base-uncased": 30522}
# For the end of a URL, this gives the tokens in a record, and the records where a recipe does not say.
# OpenWebText's are nanoGPT's counts with GPT-2's tokenizer. The others are rough.
_PUBLISHED: dict[str, tuple[int, int | None]] = {
    "Skylion007/openwebtext": (1128, 8_013_769),
    "dvruette/lm1b": (32, None),
    "Salesforce/wikitext": (66, None),
    "fancyzhx/ag_news": (52, None),
    "/lambada_test.jsonl": (82, None),
    "/ptb.valid.txt": (26, None),
    "/pubmed-dataset.zip": (4500, None),
    "/arxiv-dataset.zip": (9000, None),
}
# The bytes of text that each byte of a compressed file holds.
_EXPANSION = {".gz": 2.7, ".tgz": 2.7, ".zip": 2.7, ".zst": 3, ".bz2": 3.3, ".xz": 3.3, ".parquet": 1.65}
# `datasets` keeps the parquet files that it fetched, and the text unpacked from them.
_HUB_CACHE = 1 + 1 / _EXPANSION[".parquet"]
# Local text is measured on its beginning, up to whichever of these limits comes first.
_SAMPLE_DOCUMENTS = 1000
_SAMPLE_BYTES = 2**20
_USUAL_DOCUMENT_BYTES = 2000
_USUAL_ALPHABET = 100


@dataclass(frozen=True)
class TextSize:
    """The estimated size of a source."""

    tokens: float
    documents: float
    download_bytes: int = 0


def named_vocabulary(name: str) -> tuple[int, str | None]:
    """Returns the size of a tokenizer's vocabulary, and a warning if that size is only assumed."""
    if size := tokenizers.bpe_size(name):
        return size, None
    if name == tokenizers.CHARACTERS:
        return _USUAL_ALPHABET, f"The text is assumed to have {_USUAL_ALPHABET} different characters."
    if os.path.exists(os.path.expanduser(name)) or tokenizers.fixed_vocabulary(name):
        return tokenizers.load_pretrained(name).size, None
    if known := _VOCABULARIES.get(name.removeprefix("openai-community/").removeprefix("google-bert/")):
        return known, None
    return _GPT2_VOCABULARY, (
        f"The tokenizer {name} is not a file here, so its vocabulary is assumed to be GPT-2's, "
        f"{_GPT2_VOCABULARY:,}. For exact figures, point data.tokenizer at a local copy."
    )


def is_local(source: Source) -> bool:
    """Says whether a source can be listed offline. Listing a hub data set only checks its name."""
    return "://" not in source.url.removeprefix("file://")


def bytes_a_token(vocabulary: int) -> float:
    """Interpolates in the vocabulary's logarithm, from 1 at 256 tokens to GPT-2's figure for English."""
    share = math.log(max(vocabulary, 256) / 256) / math.log(_GPT2_VOCABULARY / 256)
    return 1 + (_GPT2_BYTES_A_TOKEN - 1) * min(share, 1)


def text_size(source: Source, vocabulary: int, length: int) -> TextSize | None:
    """Estimates the size of a source, or returns None if there is nothing to go by."""
    on_hub = source.url.startswith(HUB) and not os.path.isdir(os.path.expanduser(source.url[len(HUB) :]))
    row_bytes = (length - 2) * bytes_a_token(vocabulary)
    try:
        found = _published(source) if on_hub or not is_local(source) else _on_disk(source, row_bytes)
    except DuoScaleError:
        return None
    if found is None:
        return None
    text_bytes, documents = found
    share = min(1, source.limit / documents) if source.limit else 1
    # Files on the web are streamed, and so are the first records of a hub data set.
    download = round(text_bytes * _HUB_CACHE) if on_hub and not source.limit else 0
    return TextSize(share * text_bytes / bytes_a_token(vocabulary), share * documents, download)


def _published(source: Source) -> tuple[float, float] | None:
    """Returns the bytes of text and the documents of a well-known data set, or None for any other."""
    for ending, (tokens, records) in _PUBLISHED.items():
        count = source.expected_records or records or source.limit
        if count and source.url.endswith(ending):
            return count * tokens * _GPT2_BYTES_A_TOKEN, count
    return None


def _on_disk(source: Source, row_bytes: float) -> tuple[float, float]:
    """Estimates the bytes of text and the documents of a local source, from its size and its beginning."""
    if source.url.startswith(BUILTIN):
        size: float = BuiltinReader(source).size()
    else:
        files = locate(source.url.removeprefix(HUB))
        size = sum((file.size or 0) * _EXPANSION.get(os.path.splitext(file.name)[1], 1) for file in files)
    # Reading a data set's folder would have `datasets` unpack all of it.
    if source.url.startswith(HUB):
        return size, source.expected_records or max(1, size / _USUAL_DOCUMENT_BYTES)
    documents = 0
    pairs = 0
    bytes_read = 0
    scale = 1.0
    whole = source.model_copy(update={"limit": None, "expected_records": None})
    for text, _, _, is_last in Corpus([whole]):
        if isinstance(text, Pair):
            pairs += 1
            # A chat's examples repeat its turns, which the file holds once, as its last example does.
            if not is_last:
                continue
        documents += 1
        bytes_read += len(text.encode(errors="replace") if isinstance(text, str) else text)
        if bytes_read > _SAMPLE_BYTES or documents == _SAMPLE_DOCUMENTS:
            scale = max(size, bytes_read) / bytes_read
            break
    # A pair fills a row, however short it is.
    text_bytes = pairs * row_bytes if pairs else bytes_read
    return scale * text_bytes, max(1, scale * documents)
