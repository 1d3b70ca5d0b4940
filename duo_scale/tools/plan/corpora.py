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

_GPT2_VOCABULARY, _GPT2_BYTES_A_TOKEN = 50258, 4.4
_VOCABULARIES = {"gpt2": _GPT2_VOCABULARY, "bert-base-uncased": 30522}
# By a piece of the URL: tokens in a record, and records where a recipe does not say. OpenWebText's are
# nanoGPT's counts with GPT-2's tokenizer. The others are rough.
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
# Text for each byte of a file.
_EXPANSION = {".gz": 2.7, ".tgz": 2.7, ".zip": 2.7, ".zst": 3, ".bz2": 3.3, ".xz": 3.3, ".parquet": 1.65}
# `datasets` keeps the parquet files that it fetched, and the text unpacked from them.
_HUB_CACHE = 1 + 1 / _EXPANSION[".parquet"]
_SAMPLE_DOCUMENTS, _SAMPLE_BYTES = 1000, 2**20
_USUAL_DOCUMENT_BYTES, _USUAL_ALPHABET = 2000, 100


@dataclass(frozen=True)
class TextSize:
    tokens: float
    documents: float
    download_bytes: int = 0


def named_vocabulary(name: str) -> tuple[int, str | None]:
    """Its size and, where that is only assumed, a sentence that says so."""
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
    """Whether it can be listed without the network. Listing a hub data set only checks its name."""
    return "://" not in source.url.removeprefix("file://")


def bytes_a_token(vocabulary: int) -> float:
    """From one at 256 tokens to GPT-2's figure for English, by the logarithm of the vocabulary."""
    share = math.log(max(vocabulary, 256) / 256) / math.log(_GPT2_VOCABULARY / 256)
    return 1 + (_GPT2_BYTES_A_TOKEN - 1) * min(share, 1)


def text_size(source: Source, vocabulary: int, length: int) -> TextSize | None:
    """An estimate, or None where there is nothing to go by."""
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
    """Bytes of text, and documents."""
    for piece, (tokens, records) in _PUBLISHED.items():
        if source.url.endswith(piece) and (count := source.expected_records or records or source.limit):
            return count * tokens * _GPT2_BYTES_A_TOKEN, count
    return None


def _on_disk(source: Source, row_bytes: float) -> tuple[float, float]:
    if source.url.startswith(BUILTIN):
        size: float = BuiltinReader(source).size()
    else:
        files = locate(source.url.removeprefix(HUB))
        size = sum((file.size or 0) * _EXPANSION.get(os.path.splitext(file.name)[1], 1) for file in files)
    # Reading a data set's folder would have `datasets` unpack all of it.
    if source.url.startswith(HUB):
        return size, source.expected_records or max(1, size / _USUAL_DOCUMENT_BYTES)
    count = examples = read = 0
    whole = source.model_copy(update={"limit": None, "expected_records": None})
    scale = 1.0
    for text, _, _, is_last in Corpus([whole]):
        examples += isinstance(text, Pair)
        # A chat's examples repeat its turns, which the file holds once, as its last example does.
        if isinstance(text, Pair) and not is_last:
            continue
        count += 1
        read += len(text.encode(errors="replace") if isinstance(text, str) else text)
        if read > _SAMPLE_BYTES or count == _SAMPLE_DOCUMENTS:
            scale = max(size, read) / read
            break
    # A pair fills a row, however short it is.
    return scale * (examples * row_bytes if examples else read), max(1, scale * count)
