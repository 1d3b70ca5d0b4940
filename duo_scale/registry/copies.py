"""Prepared data sets that repeat another row for row, as after a `touch` of their text."""

import re
from collections.abc import Iterator

from duo_scale.data.shards import ALIAS, MANIFEST, Alias, Manifest, locate_data
from duo_scale.errors import DamagedError
from duo_scale.registry.catalog import Registry
from duo_scale.storage.store import Store

_DATA = "data"


def needless_copies(registry: Registry) -> Iterator[tuple[str, str]]:
    """Each copy that no run reads, with a whole data set of the same rows."""
    records = [run.record for run in registry.readable_runs()]
    pins = (pin for each in records for pin in (each.train_data, each.validation_data) if pin)
    refs = {ref for pin in pins for ref in pin.ref.parts}
    pinned = {locate_data(registry.root, ref).url.removeprefix(registry.root.url_of("")) for ref in refs}
    urls = [f"{_DATA}/{name}" for name in registry.root.list(_DATA) if re.fullmatch("[0-9a-f]{16}", name)]
    originals: dict[tuple[object, ...], tuple[str, Manifest]] = {}
    for url in sorted(urls, key=lambda url: url not in pinned):
        try:
            if (manifest := Manifest.find(registry.root.child(url), MANIFEST)) is None:
                continue
            tokenizer = str(manifest.tokenizer.signature(manifest.tokenizer.fingerprint))
            rows = manifest.fingerprint, manifest.length, tokenizer, *manifest.sources
            original, kept = originals.setdefault(rows, (url, manifest))
            if original != url and url not in pinned:
                for file in (kept.tokenizer.file, *kept.shards):
                    file.read(registry.root.child(original))
                yield url, original
        except DamagedError:
            continue


def replace_by_alias(root: Store, copy: str, original: str) -> None:
    """Without the alias, the next launch would prepare the copy again."""
    store = root.child(copy)
    store.write(ALIAS, Alias(url=original).encode())
    store.delete(MANIFEST)
    for name in store.list(""):
        if name != ALIAS:
            store.delete(name)
