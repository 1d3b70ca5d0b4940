"""Turning text into a prepared data set."""

import functools
import itertools
import re
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from duo_scale.config.source import Source
from duo_scale.data import tokenizer as tokenizers
from duo_scale.data.encoding import Encoder, Pool, encode_in_order
from duo_scale.data.hold_out import Cut, FileSize, cuts_at_the_end, cuts_in_every_file, one_side
from duo_scale.data.packing import BOOKMARK, SHARD_TOKENS, Packer, shard_folder
from duo_scale.data.shard_format import MANIFEST, Manifest
from duo_scale.data.shards import Dataset
from duo_scale.data.sources import Corpus, Document, Pair
from duo_scale.data.tokenizer import StoredTokenizer, Tokenizer
from duo_scale.data.too_long import needed_length
from duo_scale.errors import UserError
from duo_scale.old_formats import packing_v1
from duo_scale.runtime.progress import Progress, ProgressSink, ignore_progress
from duo_scale.storage.records import digest
from duo_scale.storage.store import Store, require_no_credentials

_DOCUMENTS_PER_REPORT = 500

# A tokenizer to be trained calls its argument for the text, and says whether the held-out part may be in it.
LoadTokenizer = Callable[[Callable[[bool], Iterable[str]]], Tokenizer]


class Text:
    """The documents of some sources, counted at most once."""

    def __init__(self, sources: Sequence[Source]) -> None:
        self.names = [source.url for source in sources]
        self.corpus = Corpus(sources)
        self.packing_version = sources[0].packing_version
        self._files: list[FileSize] | None = None

    def files(self, report: ProgressSink) -> list[FileSize]:
        """Returns the size of each file that holds a document. A document counts where it ends."""
        if self._files is None:
            files: dict[tuple[int, int], FileSize] = {}
            size = 0
            for piece in self.read(Progress("count documents", 0, 1), report):
                if not isinstance(piece.text, Pair):
                    size += len(piece.text)
                if piece.is_last:
                    if (place := self.corpus.current_file) not in files:
                        files[place] = FileSize(self.corpus.source_number)
                    files[place].documents += 1
                    files[place].size += size
                    size = 0
            self._files = list(files.values())
            total = sum(file.documents for file in self._files)
            report(Progress("count documents", 1, 1, {"documents": f"{total:,}"}))
        return self._files

    def cuts(self, hold_out: float, report: ProgressSink) -> list[Cut]:
        """Returns where each file is divided into its training part and its held-out part."""
        divide = cuts_at_the_end if packing_v1.holds_out_only_the_end(self) else cuts_in_every_file
        return divide(self.files(report), hold_out)

    def read(self, progress: Progress, report: ProgressSink) -> Iterator[Document]:
        """Yields the documents and reports progress, so that skipping many does not look like a hang."""
        for number, document in enumerate(self.corpus):
            if number % _DOCUMENTS_PER_REPORT == 0 or not document.is_last:
                report(replace(progress, done=min(self.corpus.fraction_read(), 0.99)))
            yield document


@dataclass(frozen=True)
class Preparation:
    """Everything that decides a data set's tokens."""

    text: Text
    length: int
    # The tokenizer is loaded only if there is work to do, so something else must stand for it in the key.
    tokenizer_signature: Any
    load_tokenizer: LoadTokenizer = field(repr=False)
    eos_between_documents: bool = True
    # For one side of a split: which side this is, and the share or number of documents that is held out.
    side: tuple[Literal["train", "validation"], float] | None = None
    # The other parts of a mixture, from which a trained tokenizer learns too.
    others: tuple["Preparation", ...] = ()

    @functools.cached_property
    def key(self) -> str:
        settings = [self.tokenizer_signature, self.length, self.eos_between_documents, self.side]
        return digest([self.text.packing_version, self.text.corpus.signature(), settings])

    @property
    def sources(self) -> list[str]:
        """Returns the sources that contribute documents to this data set."""
        if self.side is None:
            return self.text.names
        side, hold_out = self.side
        cuts = self.text.cuts(hold_out, ignore_progress)
        numbers = dict.fromkeys(cut.file.source for cut in cuts if cut.contributes_to(side == "validation"))
        return [self.text.names[number] for number in numbers]

    def documents(self, progress: Progress, report: ProgressSink) -> Iterator[Document]:
        if self.side is None:
            return self.text.read(progress, report)
        side, hold_out = self.side
        cuts = self.text.cuts(hold_out, report)
        return one_side(self.text.read(progress, report), cuts, is_held_out=side == "validation")

    def tokenizer_text(self, report: ProgressSink, with_held_out: bool) -> Iterator[str]:
        """Yields the text to train a tokenizer on.

        The parts of a mixture take turns, because a tokenizer learns from only the start of this text.
        """
        progress = Progress("make the tokenizer", 0, 1)
        parts = []
        for plan in (self, *self.others):
            read = plan.text.read if with_held_out else plan.documents
            parts.append(read(progress, report))
        interleaved = itertools.chain.from_iterable(itertools.zip_longest(*parts))
        for document in filter(None, interleaved):
            if isinstance(document.text, Pair):
                yield document.text.prompt
                yield document.text.response
            else:
                yield str(document.text)
        report(replace(progress, done=1))


def named_tokenizer(name: str, stored: StoredTokenizer | None = None) -> tuple[Any, LoadTokenizer]:
    """Returns a Preparation's `tokenizer_signature` and `load_tokenizer`. `stored` is for run:RUN."""
    require_no_credentials(name)
    if stored:
        signature = stored.info.signature([stored.info.file.sha256, stored.info.fingerprint])
        return signature, lambda _: Tokenizer.load(*stored)
    if name == tokenizers.CHARACTERS:
        return name, lambda text: tokenizers.of_characters(
            itertools.chain.from_iterable(map(set, text(True)))
        )
    if tokenizers.bpe_size(name):
        return name, lambda text: tokenizers.train_bpe(name, text(False))
    return tokenizers.signature(name), lambda _: tokenizers.load_pretrained(name)


def prepare(
    plan: Preparation,
    store: Store,
    pool: Pool,
    report: ProgressSink,
    shard_tokens: int = SHARD_TOKENS,
    check: Callable[[Dataset], None] = lambda data: None,
) -> Dataset:
    """Makes the data set, resumes making it, or finds it finished. Its rows depend on `plan` alone.

    `check` may refuse new rows before they are committed, which leaves the folder free for others.
    """
    if not store.exists(MANIFEST):
        manifest = _pack(plan, store, pool, report, shard_tokens)
        check(Dataset(store, manifest))
        if store.create(MANIFEST, manifest.encode()):
            _remove_leftovers(store, plan.key)
    manifest = Manifest.read(store, MANIFEST)
    if manifest.key != plan.key:
        raise UserError(
            f"{store.url} already holds a data set made from other files or settings "
            f"({', '.join(manifest.sources[:3])}; {manifest.tokenizer.name}; length {manifest.length}). "
            "Prepared data is never overwritten: choose another --out"
        )
    return Dataset(store, manifest)


@dataclass
class _Tally:
    """Counts documents and files as they pass on their way to the tokenizer."""

    text: Text
    documents: int = 0
    are_pairs: bool = False
    has_chats_of_several_rows: bool = False
    files: set[tuple[int, int]] = field(default_factory=set)

    def add(self, piece: Document) -> Document:
        self.files.add(self.text.corpus.current_file)
        is_pair = isinstance(piece.text, Pair)
        if self.documents and is_pair != self.are_pairs:
            raise UserError(
                f"{self.text.names[self.text.corpus.source_number]} brings together plain text and pairs of "
                "a prompt and a response. List each kind as a source of its own, with a weight"
            )
        # Each example of a chat counts, as each is to fill a row.
        if is_pair or piece.is_last:
            self.documents += 1
        self.are_pairs = is_pair
        if is_pair and not piece.is_last:
            self.has_chats_of_several_rows = True
        return piece


def _pack(plan: Preparation, store: Store, pool: Pool, report: ProgressSink, shard_tokens: int) -> Manifest:
    """Tokenizes the text and writes its shards. Returns their manifest, which is not yet committed."""
    figures: dict[str, str] = {}
    progress = Progress(f"prepare {plan.side[0]}" if plan.side else "prepare", 0, 1, figures)
    tokenizer = plan.load_tokenizer(functools.partial(plan.tokenizer_text, report))
    if packing_v1.ignores_pad_and_chat_template(plan.text):
        tokenizer = replace(tokenizer, pad=None, chat_template=None)
    plan.text.corpus.tokenizer = tokenizer
    packer = Packer(store, plan.key, tokenizer, plan.length, shard_tokens)
    tally = _Tally(plan.text)
    encoder = Encoder(tokenizer, plan.eos_between_documents, plan.length, plan.text.packing_version)
    remaining = itertools.islice(map(tally.add, plan.documents(progress, report)), packer.documents, None)
    started = time.monotonic()
    encoded = 0
    for count, tokens in encode_in_order(remaining, encoder, pool):
        packer.add(count, tokens)
        encoded += len(tokens)
        figures["documents"] = f"{tally.documents:,}"
        figures["tokens/s"] = f"{encoded / (time.monotonic() - started):,.0f}"
    dropped = packer.finish()
    subject = ", ".join(plan.text.names)
    if plan.side:
        subject = f"the {plan.side[0]} part of {subject}"
    too_long = tally.documents - packer.rows if tally.are_pairs else 0
    if too_long and not packer.rows:
        needed = needed_length(plan.text.corpus, tokenizer, plan.length, pool)
        raise UserError(
            f"{too_long:,} of the {tally.documents:,} examples in {subject} are too long for a row of "
            f"{plan.length} tokens. A data.length of {needed} would keep them all"
        )
    if not packer.rows:
        raise UserError(
            f"{subject} has {dropped} tokens, too few for one row of length {plan.length}; "
            "give more text or a shorter length"
        )
    manifest = Manifest(
        key=plan.key,
        fingerprint=packer.fingerprint,
        sources=plan.sources,
        tokenizer=tokenizer.save(store, f"{packer.folder}/tokenizer.json"),
        length=plan.length,
        eos_between_documents=plan.eos_between_documents,
        rows=packer.rows,
        rows_per_shard=packer.rows_per_shard,
        documents=tally.documents,
        blank_documents=plan.text.corpus.blank,
        dropped_tokens=dropped,
        shards=packer.shards,
        pairs=tally.are_pairs,
        too_long=too_long,
        packing_version=plan.text.packing_version,
        files=None if packing_v1.leaves_files_uncounted(plan.text) else len(tally.files),
        has_chats_of_several_rows=tally.has_chats_of_several_rows,
    )
    report(replace(progress, done=1))
    return manifest


def _remove_leftovers(store: Store, key: str) -> None:
    """Removes the bookmark, and the shards of attempts with other inputs."""
    store.delete(f"{shard_folder(key)}/{BOOKMARK}")
    for name in store.list(""):
        if re.fullmatch(r"shards-[0-9a-f]{16}", name) and name != shard_folder(key):
            store.delete(name)
