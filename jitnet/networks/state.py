"""Parameters to and from dictionaries of arrays in PyTorch's layouts."""

import re
from collections.abc import Container, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from jitnet.core.errors import ArgumentError, ArgumentTypeError, ShapeError, UnknownNameError
from jitnet.data.arrays import as_numbers, require_finite
from jitnet.engine.parameters import Parameter
from jitnet.ir.nodes import Node, in_order
from jitnet.layers.base import positions_in
from jitnet.layers.shapes import FlattenChannelsLast
from jitnet.primitives.convolution import Conv, ConvTranspose
from jitnet.primitives.pooling import AvgPool, MaxPool
from jitnet.primitives.sources import parameters_in


class SkippedKeys(NamedTuple):
    missing_keys: list[str]
    unexpected_keys: list[str]


def copies_of(parameters: Mapping[str, Parameter], attribute: str) -> dict[str, np.ndarray]:
    """`attribute` is "value" or "gradient"."""
    return {key: each.outside_view(getattr(each, attribute)).copy() for key, each in parameters.items()}


def own_key(key: str, keys: Container[str]) -> str | None:
    """The one of `keys` for PyTorch's key, in which "_l0" and so on tell a recurrent module's layers apart."""
    guesses = [key]
    if found := re.fullmatch(r"(.*\.)?((?:weight|bias)_[ih]h)_l(\d+)(_reverse)?", str(key)):
        path, name, depth, end = found.groups("")
        guesses += [
            f"{path}{part}{name}{end}" for part in (f"{depth}.", f"{depth}.last.", *([""] if depth == "0" else []))
        ]
    return next((guess for guess in guesses if guess in keys), None)


def _as_mapping(given: Any) -> Mapping[str, Any]:
    if not isinstance(given, Mapping):
        raise ArgumentTypeError(f"Expected a dictionary of arrays, got {type(given).__name__}.")
    return given


def assign(parameters: Mapping[str, Parameter], attribute: str, given: Mapping[str, Any], strict: bool) -> SkippedKeys:
    """Copy the given arrays in: all of them or, if any is wrong, none."""
    given = {own_key(key, parameters) or key: value for key, value in _as_mapping(given).items()}
    skipped = SkippedKeys(
        [key for key in parameters if key not in given],
        [key for key in given if key not in parameters and not str(key).endswith("num_batches_tracked")],
    )
    if strict and any(skipped):
        kinds = zip(("lacks", "has the unknown keys"), skipped, strict=True)
        raise UnknownNameError(f"The dictionary {' and '.join(f'{verb} {keys}' for verb, keys in kinds if keys)}.")
    arrays = {key: as_numbers(repr(key), given[key]) for key in parameters if key in given}
    for key, array in arrays.items():
        if array.shape != parameters[key].shape:
            raise ShapeError(f"{key!r} must have shape {parameters[key].shape}, got {array.shape}.")
        require_finite(repr(key), array, parameters[key].value.dtype)
    for key, array in arrays.items():
        parameters[key].outside_view(getattr(parameters[key], attribute))[...] = array
    return skipped


def is_from_pytorch(given: Mapping[str, Any]) -> bool:
    """Whether it holds PyTorch's tensors, views of them, or its counters."""
    values = _as_mapping(given).values()
    owners = (getattr(value, "base", None) if isinstance(value, np.ndarray) else value for value in values)
    has_counters = any(str(key).endswith("num_batches_tracked") for key in given)
    return has_counters or any(cls.__module__ == "torch" for owner in owners for cls in type(owner).__mro__)


def require_pytorch_order(nodes: Sequence[Node], parameters: Mapping[str, Parameter], keys: Iterable[str]) -> None:
    """Refuse PyTorch's weights for layers behind a `Flatten` that lays out the values in another order than it does."""
    loaded = {parameters[own] for key in keys if (own := own_key(key, parameters))}
    behind: dict[Node, Node] = {}  # such a Flatten, for each node that depends on one
    for node in nodes:
        if flatten := [behind[source] for source in node.inputs if source in behind]:
            behind[node] = flatten[0]
            operands = in_order([source for source in node.inputs if source not in behind], (), _unless_batched)
            if loaded.intersection(parameters_in(operands)):
                raise ArgumentError(
                    f"These weights seem to come from PyTorch, which flattens channels first, but "
                    f"{flatten[0].origin} flattens channels last. Build it as Flatten(channels_first=True). If "
                    "the weights were made for its order, load them with channels_last=True."
                )
        elif isinstance(node.op, FlattenChannelsLast) and _has_channels(node.inputs[0]):
            behind[node] = node


def _unless_batched(node: Node) -> Sequence[Node]:
    """The walk to an operation's own weights, which leaves out those of other branches."""
    return () if node.has_batch else node.inputs


def _has_channels(node: Node) -> bool:
    """Whether PyTorch would have the last axis first. Sequences have it last there too, until they are convolved."""
    is_spatial = len(node.shape) > 2 or any(
        isinstance(x.op, Conv | ConvTranspose | MaxPool | AvgPool) for x in in_order([node])
    )
    return is_spatial and min(positions_in(node.shape), node.shape[-1]) > 1
