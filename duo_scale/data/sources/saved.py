"""Folders that `datasets` wrote with `save_to_disk`."""

import json
import posixpath
from collections.abc import Callable

from duo_scale.config.source import Source
from duo_scale.data.sources.errors import damaged, listing, option
from duo_scale.data.sources.locate import File
from duo_scale.errors import UserError

STATE = "state.json"
SPLITS = "dataset_dict.json"
_INFO = "dataset_info.json"


def data_files(files: list[File], source: Source, read: Callable[[File], bytes]) -> list[File]:
    """Returns the files to read: all of them or, for a saved data set, the shards that its state lists.

    Caches and older shards may lie beside those.
    """
    by_path = {file.path: file for file in files}
    saved = [
        folder
        for folder, name in map(posixpath.split, by_path)
        if name == STATE and posixpath.join(folder, _INFO) in by_path
    ]
    if not saved:
        if source.split:
            raise UserError(
                f"{option('split')} applies to `hub:ORG/NAME` and to a folder of `save_to_disk`, and "
                f"{source.url} is neither; leave it out"
            )
        return files
    homes = [*saved, *(folder for folder, name in map(posixpath.split, by_path) if name == SPLITS)]
    prefixes = tuple(posixpath.join(home, "") for home in homes)
    if others := [path for path in by_path if not path.startswith(prefixes)]:
        raise UserError(
            f"{source.url} holds both a saved data set, {saved[0]}, and other files, such as {others[0]}. "
            "List them as separate sources."
        )
    names = [posixpath.basename(folder) for folder in saved]
    chosen = [folder for folder, name in zip(saved, names, strict=True) if source.split in (None, name)]
    if len(chosen) != 1:
        raise UserError(f"{source.url} has the splits {listing(names)}. Choose one with {option('split')}.")
    state = by_path[posixpath.join(chosen[0], STATE)]
    try:
        shards = json.loads(read(state))["_data_files"]
        return [by_path[posixpath.join(chosen[0], shard["filename"])] for shard in shards]
    except (ValueError, KeyError, TypeError) as error:
        raise damaged(chosen[0], f"its {STATE} or a file that it lists is lacking: {error}") from None
