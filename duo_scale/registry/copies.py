"""Prepared data sets that repeat another row for row, as after a `touch` of their text."""

import re
from collections.abc import Iterator

from duo_scale.data.shard_format import ALIAS, MANIFEST, Alias, Manifest
from duo_scale.data.shards import locate_data
from duo_scale.errors import DamagedError
from duo_scale.registry.catalog import Registry
from duo_scale.storage.store import Store

_DATA = "data"


def _read_by_runs(registry: Registry) -> set[str]:
    """Returns the URLs, within the root, of the data sets that runs train or validate on."""
    records = [run.record for run in registry.readable_runs()]
    pins = (pin for record in records for pin in (record.train_data, record.validation_data) if pin)
    refs = {ref for pin in pins for ref in pin.ref.parts}
    return {locate_data(registry.root, ref).url.removeprefix(registry.root.url_of("")) for ref in refs}


def needless_copies(registry: Registry) -> Iterator[tuple[str, str]]:
    """Yields the URL of each copy that no run reads, with that of an intact data set of the same rows."""
    pinned = _read_by_runs(registry)
    urls = [f"{_DATA}/{name}" for name in registry.root.list(_DATA) if re.fullmatch("[0-9a-f]{16}", name)]
    originals: dict[tuple[object, ...], tuple[str, Manifest]] = {}
    # Those that runs read come first, and so count as the originals.
    for url in sorted(urls, key=lambda url: url not in pinned):
        try:
            manifest = Manifest.find(registry.root.child(url), MANIFEST)
            if manifest is None:
                continue
            tokenizer = str(manifest.tokenizer.signature(manifest.tokenizer.fingerprint))
            rows = manifest.fingerprint, manifest.length, tokenizer, *manifest.sources
            original, kept = originals.setdefault(rows, (url, manifest))
            if original != url and url not in pinned:
                # Reading raises DamagedError if the original is not intact.
                for file in (kept.tokenizer.file, *kept.shards):
                    file.read(registry.root.child(original))
                yield url, original
        except DamagedError:
            continue


def replace_by_alias(root: Store, copy: str, original: str) -> None:
    """Deletes the copy and leaves an alias, without which the next launch would prepare it again."""
    store = root.child(copy)
    store.write(ALIAS, Alias(url=original).encode())
    store.delete(MANIFEST)
    for name in store.list(""):
        if name != ALIAS:
            store.delete(name)
