"""The Hugging Face model that a run of the network `hf` started from, as an export may name it."""

import json
import os

from duo_scale.config.choice import NetworkChoice
from duo_scale.config.source import portable
from duo_scale.models.hf_causal import HfCausal


def source_of(network: NetworkChoice) -> str | None:
    """Returns the source's name or folder, or None for any other network."""
    return network.settings["source"] if network.kind == HfCausal.kind and not network.plugin else None


def is_on_hub(source: str) -> bool:
    return portable(source) == source and not os.path.exists(source)


def without_paths(network: NetworkChoice) -> NetworkChoice:
    """Returns the network's settings, with a source's folder cut to its last part."""
    if not (source := source_of(network)):
        return network
    config = json.loads(network.settings["config"]) | {"_name_or_path": portable(source)}
    return network.model_copy(
        update={"source": portable(source), "config": json.dumps(config, sort_keys=True)}
    )
