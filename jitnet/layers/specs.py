"""Layers as plain data, the way configs and model files hold them: `{"type": "dense", "units": 8}`."""

from collections.abc import Mapping, Sequence
from typing import Any

from jitnet.core.errors import ArgumentTypeError, JitnetError, UnknownNameError
from jitnet.core.registry import suggest
from jitnet.layers.base import LAYERS, Layer

LayerLike = Layer | Mapping[str, Any] | str


def to_spec(layer: Layer) -> dict[str, Any]:
    try:
        kind = LAYERS.name_of(layer)
    except UnknownNameError as error:
        raise UnknownNameError(f'{error} Decorate its class with @jn.register_layer("a_name").') from None
    spec = {"type": kind, **layer._options()}
    if layer._has_own_name:
        spec["name"] = layer.name
    if not type(layer).__module__.startswith("jitnet."):
        spec["defined_in"] = type(layer).__module__  # only ever shown in a message, never imported
    return spec


def as_layer(given: LayerLike) -> Layer:
    """A layer from itself, its registered name or its spec."""
    if isinstance(given, Layer):
        return given
    if isinstance(given, type) and issubclass(given, Layer):
        raise ArgumentTypeError(f"Expected a layer, got the class {given.__name__}: write {given.__name__}(...).")
    options = dict(given) if isinstance(given, Mapping) else {"type": given}
    kind = options.pop("type", None)
    module = options.pop("defined_in", None)
    if not isinstance(kind, str):
        raise ArgumentTypeError(f"Expected a layer, a layer's name or a mapping with a 'type', got {given!r}.")
    if module and kind not in LAYERS:
        where = "the script that defined it" if module == "__main__" else f"the module {module}"
        raise UnknownNameError(f"The layer {kind!r} is not part of jitnet. Import {where} first, which registers it.")
    return LAYERS[kind]._from_options(kind, options)


def layer_at(position: int, given: LayerLike) -> Layer:
    try:
        return as_layer(given)
    except JitnetError as error:
        raise type(error)(f"layers[{position}]: {error}") from None


def reused(earlier: Sequence[Layer], name: Any) -> Layer:
    """The layer that a spec's `reuse` refers to."""
    named = {layer.name or str(position): layer for position, layer in enumerate(earlier)}
    if str(name) not in named:
        raise UnknownNameError(f"There is no earlier layer {name!r} to reuse. {suggest(name, named)}")
    return named[str(name)]
