"""A network from its file."""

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


def rebuild(path: PathLike, state_dict: dict[str, np.ndarray], contents: dict[str, Any]) -> Network:
    try:
        net = as_layer(contents.get("architecture", {}))
    except JitnetError as error:
        kind = UnknownNameError if isinstance(error, UnknownNameError) else FileFormatError
        raise kind(f"Cannot load {path}: {error}") from None
    links, frozen = contents.get("links"), contents.get("frozen")
    if not (isinstance(net, Network) and isinstance(frozen, list) and isinstance(links, list)) or len(links) != len(
        net.links
    ):
        raise FileFormatError(f"Cannot load {path}: it does not describe a network.")
    try:
        net.load_state_dict(state_dict)
    except JitnetError as error:
        raise FileFormatError(f"Cannot load {path}: its weights do not fit its architecture. {error}") from None
    net.links = links
    for key, parameter in net.named_parameters():
        parameter.frozen = key in frozen
    return net
