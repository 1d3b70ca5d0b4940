"""The weights that a pretrained network starts from. With a copy in the root, workers need no hub."""

import json
import logging
import os

import torch
from torch import Tensor

from duo_scale.config.recipe import Recipe
from duo_scale.data.shards import Dataset, require_same_tokenizer
from duo_scale.data.tokenizer import load_pretrained
from duo_scale.errors import UserError
from duo_scale.evaluation.hf_model import download, store_files
from duo_scale.models.network import Architecture, Pretrained
from duo_scale.recipes.components import build, method_of
from duo_scale.registry.hf_model import RECORD, HfModel, HfRecord
from duo_scale.runtime.scratch import room_for
from duo_scale.storage.records import digest
from duo_scale.storage.store import Store
from duo_scale.tasks.networks import meta_network

log = logging.getLogger(__name__)


def pretrained_in(recipe: Recipe) -> Pretrained | None:
    """Returns the recipe's network, if the run starts from its published weights and not from a run."""
    network = build(Architecture, recipe.model)
    return network if isinstance(network, Pretrained) and not recipe.parent else None


def _store(network: Pretrained, root: Store) -> Store:
    return root.child(f"pretrained/{digest([network.loader, network.source])[:16]}")


def has_copy(network: Pretrained, root: Store) -> bool:
    return _store(network, root).exists(RECORD)


def copy_into_root(network: Pretrained, recipe: Recipe, train: Dataset, root: Store) -> None:
    """Copies the model, and refuses one that does not fit the recipe, before any worker starts."""
    store = _store(network, root)
    source = network.source
    # A folder may have changed since it was copied.
    if os.path.exists(os.path.expanduser(source)) or not has_copy(network, root):
        log.info("Copying %s into the root.", source)
        model = download(source, network.loader, "pretrained language model")
        store.write(RECORD, store_files(model, source, load_pretrained(source), store).encode())
    record = HfModel(store, HfRecord.read(store, RECORD)).record
    require_same_tokenizer(train, record.tokenizer, source)
    if train.length > record.context:
        raise UserError(f"{source} reads at most {record.context} tokens; lower data.length")
    found = {name: weight.shape for name, weight in starting_weights(network, root).items()}
    empty = meta_network(method_of(recipe, record.tokenizer))
    # A tied weight is needed under its first name, and allowed under the others.
    misfits = [name for name, weight in empty.named_parameters() if found.get(name) != weight.shape]
    misfits += sorted(found.keys() - empty.state_dict().keys())
    if misfits:
        raise UserError(
            f"the weights of {source} do not fit the network {network.kind}: {misfits[0]} differs"
        )


def starting_weights(network: Pretrained, root: Store) -> dict[str, Tensor]:
    """Returns the network's parameters. Those of a large model lie in temporary files."""
    store = _store(network, root)
    copy = HfModel(store, HfRecord.read(store, RECORD))
    with room_for(copy.record.parameters * torch.float32.itemsize):
        weights = {name: weight.to(torch.float32, copy=True) for name, weight in copy.stream_weights()}
        try:
            return network.convert(json.loads(copy.record.config), weights)
        except ValueError as error:
            message = f"the network {network.kind} cannot start from {network.source}: {error}"
            raise UserError(message) from None
