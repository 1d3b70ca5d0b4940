"""The weights that a pretrained network starts from. With a copy in the root, workers need no hub."""

import contextlib
import json
import logging
import os
from collections.abc import Iterator
from typing import cast

import torch

from duo_scale.config.recipe import Recipe
from duo_scale.data.shards import Dataset, require_same_tokenizer
from duo_scale.data.tokenizer import load_pretrained
from duo_scale.diffusion.noise import derive_seed
from duo_scale.errors import UserError
from duo_scale.evaluation.hf_model import download, store_files
from duo_scale.methods.base import Method
from duo_scale.models.hf_attention import require_same_predictions
from duo_scale.models.hf_causal import HfCausal, HfNetwork
from duo_scale.models.network import Architecture, FromSource, Pretrained
from duo_scale.models.parameters import WeightStream
from duo_scale.recipes.components import build, method_of
from duo_scale.registry.hf_model import RECORD, HfModel, HfRecord
from duo_scale.registry.weights import in_order
from duo_scale.runtime.scratch import room_for
from duo_scale.storage.records import digest
from duo_scale.storage.store import Store
from duo_scale.tasks.networks import meta_network, seeded_for_weights

log = logging.getLogger(__name__)


def pretrained_in(recipe: Recipe) -> FromSource | None:
    """Returns the recipe's network, if the run starts from its published weights and not from a run."""
    network = build(Architecture, recipe.model)
    return network if isinstance(network, FromSource) and not recipe.parent else None


def _store(network: FromSource, root: Store) -> Store:
    return root.child(f"pretrained/{digest([network.loader, network.source])[:16]}")


def has_copy(network: FromSource, root: Store) -> bool:
    return _store(network, root).exists(RECORD)


def copy_into_root(network: FromSource, recipe: Recipe, train: Dataset, root: Store) -> None:
    """Copies the model, and refuses one that does not fit the recipe, before any worker starts."""
    store = _store(network, root)
    source = network.source
    # A folder may have changed since it was copied.
    if os.path.exists(os.path.expanduser(source)) or not has_copy(network, root):
        _copy(network, store)
    record = HfModel(store, HfRecord.read(store, RECORD)).record
    require_same_tokenizer(train, record.tokenizer, source, may_change_template=True)
    method = method_of(recipe, record.tokenizer)
    empty = meta_network(method)
    longest = min(record.context, network.max_positions or record.context)
    if train.length > longest:
        raise UserError(f"{source} reads at most {longest} tokens; lower data.length")
    found = {name: weight.shape for name, weight in starting_weights(method, recipe.seed, root)}
    # A tied weight is needed under its first name, and allowed under the others.
    misfits = [name for name, weight in empty.named_parameters() if found.get(name) != weight.shape]
    misfits += sorted(found.keys() - empty.state_dict().keys())
    if misfits:
        raise UserError(
            f"the weights of {source} do not fit the network {network.kind}: {misfits[0]} differs"
        )


def _copy(network: FromSource, store: Store) -> None:
    source = network.source
    log.info("Copying %s into the root.", source)
    model = download(source, network.loader, "pretrained language model")
    if isinstance(network, HfCausal):
        with _refusing(network):
            require_same_predictions(model)
    store.write(RECORD, store_files(model, source, load_pretrained(source), store).encode())


@contextlib.contextmanager
def _refusing(network: FromSource) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise UserError(f"the network {network.kind} cannot start from {network.source}: {error}") from None


def starting_weights(method: Method, seed: int, root: Store) -> WeightStream:
    """Yields the parameters of the method's network, from the root's copy of its source."""
    network = method.architecture
    assert isinstance(network, FromSource)
    store = _store(network, root)
    copy = HfModel(store, HfRecord.read(store, RECORD))
    if not isinstance(network, Pretrained):
        generator = torch.Generator().manual_seed(derive_seed(seed, "weights"))
        return cast(HfNetwork, meta_network(method)).starting_weights(copy.stream_weights(), generator)
    # `convert` takes all the weights at once, so those of a large model lie in temporary files.
    with seeded_for_weights(seed), room_for(copy.record.parameters * torch.float32.itemsize):
        weights = {name: weight.to(torch.float32, copy=True) for name, weight in copy.stream_weights()}
        with _refusing(network):
            return in_order(network.convert(json.loads(copy.record.config), weights))
