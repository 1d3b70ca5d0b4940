"""Getting a model's files onto this machine, from wherever its name points."""

import contextlib
import logging
import os
import re
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

from duo_scale.data.downloads import download_from_hub
from duo_scale.errors import DownloadError, UserError, first_line
from duo_scale.storage.schemes import is_bucket
from duo_scale.storage.store import Store, open_store, require_no_credentials
from duo_scale.tools.convert.hub import (
    CONFIG,
    EXPORT_KEY,
    INDEX,
    WEIGHT_FILES,
    read_json,
    require_importable,
    shard_names,
)
from duo_scale.tools.convert.vocabulary import TOKENIZER_FILES

log = logging.getLogger(__name__)

_HUB_NAME = re.compile(r"(?P<model>\w[\w.-]*/\w[\w.-]*)(@(?P<revision>[\w./-]+))?")
_FILE_ENDINGS = (".ckpt", ".safetensors", ".bin", ".pt", ".pth", ".json")
_ADVICE = "give a folder, a .safetensors or .ckpt file, a bucket's URL, or a hub name such as s-sahoo/duo"

# A getter puts the file of that name in the folder, and says whether there was one.
Getter = Callable[[str], bool]


@contextlib.contextmanager
def fetched(source: str) -> Iterator[Path]:
    """Yields the path of a local model, or of a temporary copy of one in a bucket or on the hub."""
    require_no_credentials(source)
    path = Path(os.path.expanduser(source.removeprefix("file://")))
    if source and os.path.exists(path):
        yield path
        return
    hub_name = _HUB_NAME.fullmatch(source)
    if not is_bucket(source) and (hub_name is None or _looks_local(source)):
        raise UserError(f"there is no model at {source!r}; {_ADVICE}")
    with tempfile.TemporaryDirectory() as scratch:
        path = Path(scratch)
        try:
            if hub_name:
                _from_hub(hub_name["model"], hub_name["revision"], path)
            else:
                path = _from_store(open_store(source), path)
            yield path
        except UserError as error:
            # The scratch folder is gone by the time anyone reads of it.
            home = source.rstrip("/") if path == Path(scratch) else source.rpartition("/")[0]
            raise UserError(str(error).replace(scratch, home)) from None


def _looks_local(source: str) -> bool:
    """Says whether the source is probably a mistyped path, which should not be sent to the hub."""
    return source.endswith(_FILE_ENDINGS) or os.path.isdir(source.partition("/")[0])


def _get_weights(get: Getter, folder: Path, source: str) -> None:
    """Gets the first of the usual weight files that the source has and, for an index, its shards."""
    found = next((name for name in WEIGHT_FILES if get(name)), None)
    if found is None:
        raise UserError(f"{source} has no {WEIGHT_FILES[0]}; {_ADVICE}")
    if found != INDEX:
        return
    for name in shard_names(folder / INDEX):
        if not get(name):
            raise UserError(f"{source} lacks {name}, which its index names")


def _from_store(store: Store, folder: Path) -> Path:
    """Downloads a folder or one file of a bucket, with what describes it, and returns the path to read."""
    store.check()
    above, _, name = store.url.rpartition("/")
    is_file = not store.list("") and not above.endswith(":/") and store.exists("")
    home = open_store(above) if is_file else store

    def get(name: str) -> bool:
        try:
            (folder / name).write_bytes(home.read(name))
        except FileNotFoundError:
            return False
        return True

    log.info("Downloading %s.", store.url)
    is_weights_file = is_file and name not in (CONFIG, INDEX)
    get(CONFIG)
    if is_weights_file:
        get(name)
    else:
        require_importable(folder)
        _get_weights(get, folder, store.url)
    for other in TOKENIZER_FILES:
        get(other)
    return folder / name if is_weights_file else folder


def _from_hub(model: str, revision: str | None, folder: Path) -> None:
    from huggingface_hub import constants, hf_hub_download
    from huggingface_hub.errors import EntryNotFoundError, LocalEntryNotFoundError

    def get(name: str) -> bool:
        try:
            cached = download_from_hub(model, lambda: hf_hub_download(model, name, revision=revision))
            (folder / name).symlink_to(cached)
        except DownloadError:
            raise
        # The library raises its HTTP client's errors besides its own.
        except Exception as error:
            # An outage must not pass for a missing tokenizer. Offline, the cache is all there is.
            is_outage = isinstance(error, LocalEntryNotFoundError) and not constants.HF_HUB_OFFLINE
            if isinstance(error, EntryNotFoundError) and not is_outage and name != CONFIG:
                return False
            raise UserError(
                f"{model} is not a folder here, and the hub did not give its {name}: {first_line(error)} "
                "(check the name and the network, and set HF_TOKEN if the model is private)"
            ) from None
        return True

    get(CONFIG)
    # The layout is checked before gigabytes are fetched.
    if not read_json(folder / CONFIG).keys() & {"n_blocks", EXPORT_KEY}:
        raise UserError(f"{model} is not in the authors' layout: its {CONFIG} has no n_blocks")
    require_importable(folder)
    log.info("Downloading %s.", model)
    _get_weights(get, folder, model)
    for name in TOKENIZER_FILES:
        get(name)
