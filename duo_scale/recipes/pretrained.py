"""What a recipe takes over from the Hugging Face model that its network starts from."""

import json
import os

from duo_scale.config.yaml_files import Tree
from duo_scale.data.downloads import download_pretrained
from duo_scale.errors import DownloadError, UserError, first_line
from duo_scale.models.hf_causal import HfCausal

# A stored configuration names its model under this key, as transformers' own do.
_NAME_KEY = "_name_or_path"


def with_source_settings(tree: Tree, subject: str) -> Tree:
    """Gives a recipe of the network `hf` its source's configuration and, if it names none, its tokenizer."""
    model = tree.get("model")
    if not isinstance(model, dict) or model.get("kind") != HfCausal.kind:
        return tree
    source = model.get("source")
    if not isinstance(source, str):
        raise UserError(f"{subject}: name the model to start from, with --set model.source=NAME or a folder")
    # A recipe that changes the source of another must not keep that one's configuration.
    if not _describes(model.get("config"), source):
        tree = tree | {"model": model | {"config": _config_of(source)}}
    data = tree.get("data")
    return tree | {"data": {"tokenizer": source} | data} if isinstance(data, dict) else tree


def _describes(config: object, source: str) -> bool:
    return isinstance(config, str) and json.dumps({_NAME_KEY: source})[1:-1] in config


def _config_of(source: str) -> str:
    """Returns the source's config.json as it was published, whichever version of transformers is here."""
    from huggingface_hub import hf_hub_download

    path = os.path.expanduser(source)

    def read() -> Tree:
        file = (
            os.path.join(path, "config.json") if os.path.isdir(path) else hf_hub_download(path, "config.json")
        )
        with open(file, "rb") as opened:
            return dict(json.load(opened))

    try:
        settings = download_pretrained(path, [], read)
    except DownloadError:
        raise
    # The hub's client raises many kinds.
    except Exception as error:
        raise UserError(
            f"cannot read the config.json of {source}: {first_line(error)} "
            "(model.source is a Hugging Face name, or a folder that transformers saved)"
        ) from None
    return json.dumps(settings | {_NAME_KEY: source}, sort_keys=True)
