"""Turning documents into tokens on several workers, in order."""

import contextlib
import functools
import itertools
import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from duo_scale.config.source import Source
from duo_scale.config.turns import edited
from duo_scale.data.detokenizers import detokenize
from duo_scale.data.examples import Example, encode_examples, encode_examples_literally
from duo_scale.data.pairs import example_tokens
from duo_scale.data.sources import Document, EncodedPair, Pair
from duo_scale.data.tokenizer import Tokenizer
from duo_scale.errors import DuoScaleError, UserError
from duo_scale.old_formats import packing_v1
from duo_scale.runtime.processes import Spawner, follow_parent

_BATCH_CHARACTERS = 1_000_000
# Below this many batches, starting workers takes longer than the work.
_FEW_BATCHES = 3


@dataclass(frozen=True)
class Encoder:
    """Turns a batch of documents into one array of token ids. It is pickled and sent to the workers."""

    tokenizer: Tokenizer
    eos_between_documents: bool
    # The length of a row. Each pair is padded to fill one.
    length: int
    packing_version: int = Source.packing_version

    def __call__(self, documents: list[Document]) -> np.ndarray:
        trimmed = map(self._without_bos_and_eos, documents)
        documents = [document for document in trimmed if document is not None]
        first_pieces = [
            detokenized_text(document.text, document)
            for document in documents
            if isinstance(document.text, str) and document.is_first
        ]
        encoded_first_pieces = iter(self.tokenizer.encode(first_pieces))
        examples = self._examples(documents)
        tokens: list[int] = []
        for document in documents:
            if isinstance(text := document.text, Pair):
                tokens += example_tokens(*next(examples), self.length, self.tokenizer.eos)
                continue
            if not isinstance(text, str):
                tokens += text.tolist()
            elif document.is_first:
                tokens += next(encoded_first_pieces)
            else:
                tokens += self.tokenizer.encode_continuation(text, may_start_word=True)
            if self.eos_between_documents and document.is_last:
                tokens.append(self.tokenizer.eos)
        return np.array(tokens, np.uint32)

    def _without_bos_and_eos(self, document: Document) -> Document | None:
        """Strips BOS and EOS from a text, as packing adds them. Returns None if nothing else is left."""
        if not isinstance(document.text, str) or not self.eos_between_documents:
            return document
        if packing_v1.keeps_bos_and_eos(self):
            return document
        text = self.tokenizer.without_bos_and_eos(document.text, document.is_first, document.is_last)
        if len(text) == len(document.text):
            return document
        is_empty = document.is_first and document.is_last and not text.strip()
        return None if is_empty else document._replace(text=text)

    def _examples(self, documents: list[Document]) -> Iterator[Example]:
        """Yields the tokens of each pair's prompt and response."""
        pairs = [(document.text, document) for document in documents if isinstance(document.text, Pair)]
        texts = [
            detokenized_pair(pair, document) for pair, document in pairs if not isinstance(pair, EncodedPair)
        ]
        encode = encode_examples_literally if packing_v1.keeps_bos_and_eos(self) else encode_examples
        # Plain text has no pairs, and must not pay for loading the chat template.
        encoded = iter(encode(texts, self.tokenizer) if texts else ())
        for pair, _ in pairs:
            if isinstance(pair, EncodedPair):
                yield pair.prompt_ids.tolist(), pair.response_ids.tolist()
                continue
            prompt, response = next(encoded)
            if not response and self.tokenizer.chat_template:
                raise UserError(
                    f"with its chat template, {self.tokenizer.name} makes no tokens of the response "
                    f"{pair.response!r:.60}. Remove that example"
                )
            yield prompt, response


def detokenized_pair(pair: Pair, document: Document) -> tuple[str, str]:
    """Returns the prompt and the response after the document's de-tokeniser, if it has one."""
    if not document.detokenizer:
        return pair.prompt, pair.response
    edit = functools.partial(detokenize, document.detokenizer)
    return edited(pair.prompt, edit), edited(pair.response, edit, is_response=True)


def detokenized_text(text: str, document: Document) -> str:
    return detokenize(document.detokenizer, text) if document.detokenizer else text


Submit = Callable[[list[Document]], "Future[np.ndarray]"]


class Pool(Protocol):
    """Workers that can run an Encoder."""

    def start(self, encoder: Encoder) -> AbstractContextManager[tuple[Submit, int]]:
        """Starts the workers, and gives a function that submits a batch to them, and their number."""
        ...


@dataclass(frozen=True)
class ProcessPool:
    """Runs an Encoder in processes on this machine."""

    workers: int

    @contextlib.contextmanager
    def start(self, encoder: Encoder) -> Iterator[tuple[Submit, int]]:
        executor = ProcessPoolExecutor(self.workers, Spawner(), _set_up_worker)
        try:
            # Sent with each batch: given at start-up, it would make the workers start one after another.
            yield lambda documents: executor.submit(encoder, documents), self.workers
        except BrokenProcessPool:
            raise DuoScaleError(
                "a tokenizer process died, perhaps for lack of memory; go on with fewer --workers"
            ) from None
        finally:
            executor.shutdown(cancel_futures=True)


def _set_up_worker() -> None:
    os.environ["TOKENIZERS_PARALLELISM"] = "false"
    follow_parent()


def encode_in_order(
    documents: Iterable[Document], encoder: Encoder, pool: Pool
) -> Iterator[tuple[int, np.ndarray]]:
    """Yields each batch's number of documents and its tokens. Only a few batches are in memory at once."""
    batches = _batches(documents, encoder.length)
    first = list(itertools.islice(batches, _FEW_BATCHES))
    if len(first) < _FEW_BATCHES:
        yield from ((len(batch), encoder(batch)) for batch in first)
        return
    pending: deque[tuple[int, Future[np.ndarray]]] = deque()
    with pool.start(encoder) as (submit, workers):
        for batch in itertools.chain(first, batches):
            pending.append((len(batch), submit(batch)))
            if len(pending) > 3 * workers:
                count, tokens = pending.popleft()
                yield count, tokens.result()
        yield from ((count, tokens.result()) for count, tokens in pending)


def _batches(documents: Iterable[Document], length: int) -> Iterator[list[Document]]:
    batch = []
    characters = 0
    for document in documents:
        batch.append(document)
        # Each document also has a fixed cost, which matters when they are tiny.
        fixed_cost = length if isinstance(document.text, Pair) else 50
        characters += len(document.text) + fixed_cost
        if characters >= _BATCH_CHARACTERS:
            yield batch
            batch = []
            characters = 0
    if batch:
        yield batch
