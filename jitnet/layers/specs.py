"""Layers as plain data, the way configs and model files hold them: `{"type": "dense", "units": 8}`."""

from collections.abc import Mapping, Sequence
from typing import Any

from jitnet.core.errors import ArgumentTypeError, JitnetError, UnknownNameError
from jitnet.core.registry import suggest
from jitnet.layers.base import LAYERS, Layer

LayerLike = Layer | Mapping[str, Any] | str


def to_spec(layer: Layer, names: Mapping[Any, str] | None = None) -> dict[str, Any]:
    """`names` are those of the layers in the network that is being described."""
    try:
        LAYERS.name_of(layer)
    except UnknownNameError as error:
        raise UnknownNameError(f'{error} Decorate its class with @jn.register_layer("a_name").') from None
    options = layer._options()
    if layer._has_own_name or (names and layer._last_path):
        options["name"] = names[layer] if names else layer.name
    if names and layer._partner_option and (partner := vars(layer)["_partner"]) in names:
        options[layer._partner_option] = names[partner]
    return LAYERS.spec_of(layer, options)


def as_layer(given: LayerLike) -> Layer:
    """A layer from itself, its registered name or its spec."""
    if isinstance(given, Layer):
        return given
    if isinstance(given, type) and issubclass(given, Layer):
        raise ArgumentTypeError(f"Expected a layer, got the class {given.__name__}: write {given.__name__}(...).")
    spec = given if isinstance(given, Mapping) else {"type": given}
    if not isinstance(spec.get("type"), str):
        raise ArgumentTypeError(f"Expected a layer, a layer's name or a mapping with a 'type', got {given!r}.")
    cls, options = LAYERS.read_spec(spec)
    return cls._from_options(spec["type"], options)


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
