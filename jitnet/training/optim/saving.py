"""What training remembers besides the weights, as arrays and JSON for an archive.

The keys of these arrays start with "@", which is how `jitnet.load` knows to pass them over.
"""

import itertools
from collections.abc import Mapping
from typing import Any

import numpy as np

from jitnet.core import checks
from jitnet.core.errors import FileFormatError, UnknownNameError
from jitnet.engine.memory import aligned_zeros
from jitnet.engine.mirrors import on_host
from jitnet.networks.internals import internals_of
from jitnet.networks.network import Network
from jitnet.training.optim.base import OPTIMIZERS, Optimizer
from jitnet.training.optim.schedules import SCHEDULES, Schedule
from jitnet.training.optim.state import State

Arrays = Mapping[str, np.ndarray]
_COUNTS = ("steps", "epochs", "pending_batches", "pending_weight", "missed", "averaged")


def by_key(prefix: str, net: Network, flat: np.ndarray) -> dict[str, np.ndarray]:
    """Views of an array that is laid out like the flat weights, keyed and shaped like the state dict."""
    return {
        f"@{prefix}/{key}": each.outside_view(
            on_host(flat)[each.offset - internals_of(net).flat.offset :][: each.size].reshape(each.value.shape)
        )
        for key, each in internals_of(net).parameters.items()
    }


def _frozen_keys(prefix: str, net: Network) -> set[str]:
    return {f"@{prefix}/{key}" for key, each in internals_of(net).parameters.items() if each.frozen}


def stored(arrays: Arrays, key: str, shape: tuple[int, ...]) -> np.ndarray:
    if key not in arrays or arrays[key].shape != shape:
        raise FileFormatError(f"its array {key!r} is missing or does not have the shape {shape}")
    return arrays[key]


def as_flat(prefix: str, net: Network, arrays: Arrays) -> np.ndarray:
    """The inverse of `by_key`."""
    flat = aligned_zeros(internals_of(net).flat.size, net.dtype)
    frozen = _frozen_keys(prefix, net)
    for key, view in by_key(prefix, net, flat).items():
        if key in arrays or key not in frozen:
            view[...] = stored(arrays, key, view.shape)
    return flat


def optimizer_spec(optimizer: Optimizer, net: Network) -> dict[str, Any] | None:
    """What `as_optimizer` makes it from, or None if a rate is a Python function or a class is not registered."""

    def spec(given: Any) -> Any:
        if isinstance(given, Schedule):
            return SCHEDULES.spec_of(given, given._options())
        if not isinstance(given, Optimizer):
            return given
        per_layer = {
            key if isinstance(key, str) else net._names[net[key]]: spec(each) for key, each in given.per_layer.items()
        }
        return OPTIMIZERS.spec_of(given, given._options() | {"lr": spec(given.lr), "per_layer": per_layer})

    try:
        return spec(optimizer)
    except UnknownNameError:
        return None


def optimizer_state(optimizer: Optimizer, net: Network) -> tuple[dict[str, np.ndarray], dict[str, Any]]:
    state = optimizer._state
    flats = state.per_weight
    arrays = {key: view for prefix, flat in flats.items() for key, view in by_key(prefix, net, flat).items()}
    # A weight that has always been frozen has no state to store.
    frozen = {key for prefix in flats for key in _frozen_keys(prefix, net)}
    arrays = {key: view for key, view in arrays.items() if key not in frozen or view.any()}
    arrays |= {f"@shaped/{name}": on_host(array) for name, array in state.shaped.items()}
    contents = {name: getattr(state, name) for name in _COUNTS} | {
        "rule": optimizer._rule().__name__,
        "slots": sum(name.startswith("slot") for name in flats),
        "accumulates": "accumulated" in flats,
        "schedules": [schedule._memory() for schedule in optimizer._schedules()],
        "random_state": internals_of(net).random_state,
    }
    return arrays, contents


def restore_optimizer(optimizer: Optimizer, net: Network, arrays: Arrays, contents: Mapping[str, Any]) -> None:
    if contents["rule"] != optimizer._rule().__name__ or len(contents["schedules"]) != len(optimizer._schedules()):
        raise FileFormatError(f"it was trained with another optimizer than {optimizer!r}")
    slots = (f"slot{index}" for index in range(contents["slots"]))
    averaged = checks.count("averaged", contents["averaged"])
    # One at a time, since a file may claim any number of slots
    names = itertools.chain(
        slots, (["accumulated"] if contents["accumulates"] else []), (["average"] if averaged else [])
    )
    optimizer._state = State(
        steps=checks.count("steps", contents["steps"]),
        averaged=averaged,
        epochs=checks.count("epochs", contents["epochs"]),
        pending_batches=checks.count("pending_batches", contents["pending_batches"]),
        pending_weight=checks.number("pending_weight", contents["pending_weight"], minimum=0),
        missed={key: checks.count("missed", count, contents["steps"]) for key, count in contents["missed"].items()},
        per_weight={name: as_flat(name, net, arrays) for name in names},
        shaped={key[8:]: array.astype(net.dtype) for key, array in arrays.items() if key.startswith("@shaped/")},
    )
    for schedule, memory in zip(optimizer._schedules(), contents["schedules"], strict=True):
        schedule._remember(memory)
    internals_of(net).random_state = checks.count("random_state", contents["random_state"], 2**63 - 2**60)
