"""Networks that share layers keep all their parameters in one store, so that each sees the others' updates.

A network's parameters never change their distances from each other, because optimizers lay out their state alike.
"""

from collections.abc import Collection, Iterable, Sequence

import numpy as np

from jitnet.engine.device import Device
from jitnet.engine.parameters import Parameter, ParameterStore
from jitnet.networks.internals import Internals


def settle(networks: Sequence[Internals], dtype: np.dtype, device: Device, *, has_layout: bool) -> None:
    """Give one store to a network, to those nested in it, and to every network that shares a store with them.

    `has_layout` says that the parameters' offsets already fit together, as they do in a copy of a network.
    """
    own = _parameters_of(networks)
    stores = list(dict.fromkeys(each.store for each in own))
    if len(stores) == 1 and (store := stores[0]) and store.dtype == dtype and store.device is device:
        movers = [each for each in networks if each not in store.users]
    else:
        formers = [each for each in stores if each]
        movers = list(dict.fromkeys([*networks, *(user for former in formers for user in former.users)]))
        parameters = _parameters_of(movers)
        if not has_layout:
            _lay_out(parameters)
        store = ParameterStore(parameters, dtype, device)
        if any(former.has_gradients for former in formers):
            store.note_gradients()
    for each in movers:
        each.move_into(store)


def _parameters_of(networks: Iterable[Internals]) -> Collection[Parameter]:
    return dict.fromkeys(each for network in networks for each in network.parameters.values())


def _lay_out(parameters: Collection[Parameter]) -> None:
    """Place them in order, but keep those of one former store together as a block."""
    blocks: dict[object, list[Parameter]] = {}
    for each in parameters:
        blocks.setdefault(each.store or each, []).append(each)
    free = 0
    for block in blocks.values():
        shift = free - min(each.offset for each in block)
        for each in block:
            each.offset += shift
        free = max(each.end for each in block)
