"""A network from its file."""

import contextlib
from collections.abc import Iterator
from typing import Any

import numpy as np

from jitnet.core.errors import ArgumentError, FileFormatError, JitnetError, MissingExtraError, UnknownNameError
from jitnet.core.registry import as_saved
from jitnet.layers.specs import as_layer
from jitnet.networks.internals import Attachments
from jitnet.networks.limits import from_stored_values
from jitnet.networks.network import Network
from jitnet.storage.archive import ATTACHED, read_archive
from jitnet.storage.files import PathLike


def load(path: PathLike, *, raw: bool = False, device: str = "cpu") -> Network:
    """The network that `save` wrote. Layers and activations of your own must have been imported first.

    A model that came with preprocessing is refused, unless `raw` asks for its bare network.
    """
    net = rebuild(path, *read_archive(path))
    if net._internals.recipe and net._internals.recipe.get("preprocesses") and not raw:
        raise ArgumentError(
            f"{path} comes with preprocessing, without which its predictions would be wrong. Open it with "
            "jn.load_predictor(path), or get the bare network with jn.load(path, raw=True)."
        )
    return net.to(device)


@contextlib.contextmanager
def damage_explained(path: PathLike) -> Iterator[None]:
    """For code that takes a file's contents apart, and may find anything."""
    try:
        yield
    except (UnknownNameError, MissingExtraError) as error:
        raise type(error)(f"Cannot load {path}: {error}") from None
    except JitnetError as error:
        raise FileFormatError(f"Cannot load {path}: {str(error).rstrip('.')}.") from None
    except (LookupError, TypeError, ValueError, AttributeError, ArithmeticError, RecursionError) as error:
        raise FileFormatError(f"Cannot load {path}: its description is damaged ({error!r}).") from error


def rebuild(path: PathLike, state_dict: dict[str, np.ndarray], contents: dict[str, Any]) -> Network:
    with damage_explained(path), as_saved(), from_stored_values(sum(array.size for array in state_dict.values())):
        net = as_layer(contents.get("architecture", {}))
        if not isinstance(net, Network):
            raise FileFormatError("it does not describe a network")
        if "tied" in contents:
            net._tie(contents["tied"])
        take_weights(net, state_dict, contents)
        net._internals.recipe = dict(contents["recipe"]) if "recipe" in contents else None
        net._internals.attachments = attachments_in(state_dict)
    return net


def attachments_in(arrays: dict[str, np.ndarray]) -> Attachments:
    return Attachments({key.removeprefix(ATTACHED): each for key, each in arrays.items() if key.startswith(ATTACHED)})


def take_weights(net: Network, arrays: dict[str, np.ndarray], contents: dict[str, Any]) -> None:
    links = contents.get("links")
    frozen = contents.get("frozen")
    own = dict(net._named_parameters())
    if not (isinstance(frozen, list) and isinstance(links, list) and len(links) == len(net._internals.links)):
        raise FileFormatError("it does not describe this kind of network")
    try:
        net.load_state_dict({key: array for key, array in arrays.items() if key in own or not key.startswith("@")})
    except JitnetError as error:
        raise FileFormatError(f"its weights do not fit the architecture. {error}") from None
    net._internals.links = links
    net.unfreeze()._internals.store.set_frozen([own[key] for key in frozen if key in own], True)
