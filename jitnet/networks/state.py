"""Parameters to and from dictionaries of arrays in PyTorch's layouts."""

import re
import warnings
from collections.abc import Container, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from jitnet.core.errors import ArgumentTypeError, ShapeError, UnknownNameError
from jitnet.data.arrays import as_numbers, require_finite
from jitnet.engine.parameters import Parameter
from jitnet.layers.base import positions_in
from jitnet.layers.shapes import Flatten
from jitnet.ops.nodes import Node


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
        guesses += [f"{path}{part}{name}{end}" for part in (f"{depth}.", f"{depth}.last.", *[""] * (depth == "0"))]
    return next((guess for guess in guesses if guess in keys), None)


def assign(parameters: Mapping[str, Parameter], attribute: str, given: Mapping[str, Any], strict: bool) -> SkippedKeys:
    """Copy the given arrays in: all of them or, if any is wrong, none."""
    if not isinstance(given, Mapping):
        raise ArgumentTypeError(f"Expected a dictionary of arrays, got {type(given).__name__}.")
    given = {own_key(key, parameters) or key: value for key, value in given.items()}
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


def warn_of_flatten_order(nodes: Sequence[Node]) -> None:
    for node in nodes:
        if isinstance(node.layer, Flatten) and not node.layer.channels_first:
            shape = node.inputs[0].shape
            if min(positions_in(shape), shape[-1]) > 1:
                message = f"PyTorch flattens channels first, and layer {node.layer.name!r} does not. "
                warnings.warn(message + "For its weights, use Flatten(channels_first=True).", stacklevel=3)
