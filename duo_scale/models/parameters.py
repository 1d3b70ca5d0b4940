"""Finds and replaces a network's parameters, some of which may be tied or frozen.

A tied parameter goes by the first of its names, as in `named_parameters`.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import TYPE_CHECKING

from torch import Tensor, nn

if TYPE_CHECKING:
    from duo_scale.models.network import Network

# Whole tensors with their names, in the order of the names. They are made or read as they are asked for.
WeightStream = Iterator[tuple[str, Tensor]]


def assign_parameters(network: nn.Module, values: Mapping[str, Tensor]) -> None:
    """Makes these tensors the network's parameters, without a copy. Tied and frozen ones stay so."""
    replacements = {
        old: nn.Parameter(values[name], old.requires_grad) for name, old in network.named_parameters()
    }
    under_every_name = network.named_parameters(remove_duplicate=False)
    network.load_state_dict({name: replacements[old] for name, old in under_every_name}, assign=True)


def move_parameters_to_meta(network: nn.Module) -> None:
    """Drops the parameters' values. Buffers keep theirs."""
    assign_parameters(network, {name: old.detach().to("meta") for name, old in network.named_parameters()})


def parameter_bytes(network: nn.Module) -> int:
    return sum(parameter.nbytes for parameter in network.parameters())


def parameters_of(modules: Iterable[nn.Module]) -> list[nn.Parameter]:
    """Returns the parameters of these modules, each once."""
    return list(nn.ModuleList(modules).parameters())


def _parameters_outside(module: nn.Module, excluded: Collection[nn.Module]) -> Iterator[nn.Parameter]:
    if module not in excluded:
        yield from module.parameters(recurse=False)
        for child in module.children():
            yield from _parameters_outside(child, excluded)


def tied_to_the_rest(network: nn.Module, modules: Collection[nn.Module]) -> set[nn.Parameter]:
    """Returns the parameters of these modules that the rest of the network holds too."""
    return set(parameters_of(modules)) & set(_parameters_outside(network, modules))


def has_tied_output(network: Network) -> bool:
    return bool(tied_to_the_rest(network, [network.output_layer]))


def gathered_groups(network: Network) -> list[list[nn.Module]]:
    """Returns the groups of modules whose weights training gathers together, in the run's precision.

    A tied output layer is in none of them. It stays with the embeddings, in float32, and casts for itself.
    """
    groups = network.fsdp_groups()
    if not has_tied_output(network):
        return groups
    groups = [[module for module in group if module is not network.output_layer] for group in groups]
    return [group for group in groups if group]


def low_precision_names(network: Network) -> set[str]:
    """Returns the names of the parameters that inference holds in the run's precision."""
    modules = list(network.units())
    if not has_tied_output(network):
        modules.append(network.output_layer)
    parameters = {parameter for parameter in parameters_of(modules) if parameter.is_floating_point()}
    return {name for name, parameter in network.named_parameters() if parameter in parameters}
