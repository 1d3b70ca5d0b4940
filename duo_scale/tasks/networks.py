"""Builds networks, and loads them from the registry, without holding a large one whole on the host."""

import contextlib
from collections.abc import Iterator

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_parameter_registration_hook
from torch.utils._pytree import tree_leaves

from duo_scale.diffusion.noise import derive_seed
from duo_scale.methods.base import Method
from duo_scale.models.network import Network
from duo_scale.models.parameters import (
    WeightStream,
    low_precision_names,
    move_parameters_to_meta,
    parameter_bytes,
)
from duo_scale.recipes.components import method_of
from duo_scale.registry.catalog import Entry
from duo_scale.registry.records import RunRecord, WeightSet
from duo_scale.registry.weights import WeightsDigest, stream_weights
from duo_scale.runtime.hardware import Numerics
from duo_scale.runtime.scratch import fits_on_host, room_for


def method_in(record: RunRecord) -> Method:
    return method_of(record.recipe, record.tokenizer, record.token_counts)


def meta_network(method: Method) -> Network:
    with torch.device("meta"):
        return method.network()


def parameter_shapes(method: Method) -> dict[str, torch.Size]:
    return {name: parameter.shape for name, parameter in meta_network(method).named_parameters()}


@contextlib.contextmanager
def seeded_for_weights(seed: int) -> Iterator[None]:
    """Seeds torch's generator as it is seeded for the starting weights of a recipe with this seed."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(derive_seed(seed, "weights"))
        yield


def _initialized_network(method: Method, seed: int) -> Network:
    """Runs the network's `__init__` for real. A large network's tensors then lie in temporary files."""
    weight_bytes = parameter_bytes(meta_network(method))
    with seeded_for_weights(seed), room_for(weight_bytes):
        return method.network()


def random_weights(method: Method, seed: int) -> dict[str, Tensor]:
    network = _initialized_network(method, seed)
    return {name: parameter.detach() for name, parameter in network.named_parameters()}


def empty_network(method: Method, seed: int) -> Network:
    """Returns the network with its parameters on the meta device, and with real constants.

    No checkpoint holds a constant, such as a buffer, so those have to be worked out.
    """
    network = meta_network(method)
    if not _constants(network):
        return network
    if not fits_on_host(parameter_bytes(network)):
        # This skips the initialisation, unless `__init__` turns out to need the parameters' values.
        with (
            contextlib.suppress(RuntimeError),
            seeded_for_weights(seed),
            register_module_parameter_registration_hook(_drop_values),
        ):
            network = method.network()
    if any(constant.is_meta for constant in _constants(network)):
        network = _initialized_network(method, seed)
    move_parameters_to_meta(network)
    return network


def _constants(network: Network) -> list[Tensor]:
    values = tree_leaves([vars(module) for module in network.modules()])
    return [value for value in values if isinstance(value, Tensor) and not isinstance(value, nn.Parameter)]


def _drop_values(module: nn.Module, name: str, parameter: nn.Parameter) -> None:
    """Changes the parameter in place, so that it stays tied wherever else it is used."""
    if not parameter.is_meta:
        on_meta = nn.Parameter(torch.empty_like(parameter, device="meta"), parameter.requires_grad)
        torch.utils.swap_tensors(parameter, on_meta)


def inference_network(
    network: Network, weights: WeightStream, device: torch.device, numerics: Numerics
) -> tuple[Network, str]:
    """Moves the weights to the device one at a time. Returns the filled network, and their SHA-256."""
    low_precision = low_precision_names(network)
    digest = WeightsDigest()
    on_device = {}
    for name, weight in weights:
        digest.add(name, weight)
        dtype = numerics.dtype if name in low_precision else weight.dtype
        on_device[name] = weight.to(device, dtype)
    return network.for_inference(on_device, device, numerics), digest.sha256


def load_network(
    entry: Entry, device: torch.device, numerics: Numerics, which: WeightSet = "ema"
) -> tuple[Network, str]:
    """Returns the whole network on one device, and the SHA-256 of its weights."""
    record = entry.run.record
    network = empty_network(method_in(record), record.recipe.seed)
    return inference_network(network, stream_weights(entry, which), device, numerics)
