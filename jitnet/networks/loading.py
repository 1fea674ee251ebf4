"""A network from its file."""

import contextlib
from collections.abc import Iterator
from typing import Any

import numpy as np

from jitnet.core.errors import FileFormatError, JitnetError, UnknownNameError
from jitnet.layers.specs import as_layer
from jitnet.networks.network import Network
from jitnet.storage.archive import read_archive
from jitnet.storage.files import PathLike


def load(path: PathLike) -> Network:
    """The network that `save` wrote. Layers and activations of your own must have been imported first."""
    return rebuild(path, *read_archive(path))


@contextlib.contextmanager
def damage_explained(path: PathLike) -> Iterator[None]:
    """For code that takes a file's contents apart, and may find anything."""
    try:
        yield
    except UnknownNameError as error:
        raise UnknownNameError(f"Cannot load {path}: {error}") from None
    except JitnetError as error:
        raise FileFormatError(f"Cannot load {path}: {str(error).rstrip('.')}.") from None
    except (LookupError, TypeError, ValueError, AttributeError) as error:
        raise FileFormatError(f"Cannot load {path}: its description is damaged ({error!r}).") from error


def rebuild(path: PathLike, state_dict: dict[str, np.ndarray], contents: dict[str, Any]) -> Network:
    with damage_explained(path):
        net = as_layer(contents.get("architecture", {}))
    links, frozen = contents.get("links"), contents.get("frozen")
    if not (isinstance(net, Network) and isinstance(frozen, list) and isinstance(links, list)) or len(links) != len(
        net.links
    ):
        raise FileFormatError(f"Cannot load {path}: it does not describe a network.")
    try:
        own = dict(net.named_parameters())
        net.load_state_dict({key: array for key, array in state_dict.items() if key in own or not key.startswith("@")})
    except JitnetError as error:
        raise FileFormatError(f"Cannot load {path}: its weights do not fit its architecture. {error}") from None
    net.links = links
    for key, parameter in net.named_parameters():
        parameter.frozen = key in frozen
    return net
