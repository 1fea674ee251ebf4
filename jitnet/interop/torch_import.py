"""A PyTorch model as a jitnet network."""

import copy
from typing import TYPE_CHECKING, Any

import numpy as np

from jitnet.core import checks
from jitnet.core.errors import ArgumentTypeError, ConversionError
from jitnet.core.extras import require
from jitnet.networks.graph import Graph
from jitnet.networks.internals import internals_of
from jitnet.networks.network import one_or_list

if TYPE_CHECKING:
    from jitnet.interop.torch_graph import Translation

_CHECKED_STEPS = 16
_TOLERANCE = 1e-3  # between two float32 engines


def from_torch(module: Any, input_shape: Any, **options: Any) -> Graph:
    """A `Graph` with the module's layers and a copy of its weights. `options` are those of `Graph`.

    `input_shape` is that of one sample, channels last, or a list of such. Inputs and outputs are channels last too.
    The result is checked against the module on random inputs.
    """
    torch = require("torch", "peers", "from_torch")
    from jitnet.interop.torch_graph import Translation
    from jitnet.interop.torch_training import require_same_training, trace_both_modes

    if not isinstance(module, torch.nn.Module):
        raise ArgumentTypeError(f"from_torch takes a torch.nn.Module, got {type(module).__name__}.")
    is_list = isinstance(input_shape, list | tuple) and any(isinstance(each, list | tuple) for each in input_shape)
    shapes = [checks.open_shape("input_shape", each) for each in (input_shape if is_list else [input_shape])]
    module = copy.deepcopy(module).cpu()
    traced = trace_both_modes(module)

    # Whether PyTorch takes a sequence with its channels first shows only in what the module does with it.
    guesses, failures = [], []
    for channels_first in (True,) if min(map(len, shapes)) > 2 else (False, True):
        translation = Translation(traced, shapes, channels_first)
        try:
            translation.run()
            guesses.append(translation)
        except ConversionError as error:
            failures.append((translation.steps_done, error))
    if not guesses:
        raise max(failures, key=lambda failure: failure[0])[1]
    best = min(guesses, key=lambda guess: guess.moves)
    net = Graph(best.inputs, [result.node for result in best.results], **options)
    own = internals_of(net).parameters
    weights = {key: tensor for key, tensor in best.weights.items() if key in own}
    net.load_state_dict({key: tensor.detach().double().numpy() for key, tensor in weights.items()})
    # Biases that a recurrent module does without are zeros here, and stay so.
    absent = [own[key] for key, tensor in weights.items() if not isinstance(tensor, torch.nn.Parameter)]
    internals_of(net).store.set_frozen((each for each in absent if each.learned), True)
    module.zero_grad()
    with torch.enable_grad():
        require_same_training(module, weights, _checked_outputs(torch, module, net, best))
    return net


def _checked_outputs(torch: Any, module: Any, net: Graph, translation: "Translation") -> list[Any]:
    """The module's, for random inputs on which the network agrees."""
    rng = np.random.default_rng(0)
    sizes = [(2, *(size or _CHECKED_STEPS for size in shape)) for shape in internals_of(net).input_shapes]
    inputs = [
        rng.integers(limit, size=size) if limit else rng.standard_normal(size, np.float32)
        for size, limit in zip(sizes, internals_of(net).index_limits, strict=True)
    ]
    given = [
        torch.tensor(np.moveaxis(x, -1, 1) if value.channels_first else x).contiguous()
        for x, value in zip(inputs, translation.given, strict=True)
    ]
    try:
        expected = module.float()(*given)
    except RuntimeError as error:
        raise ConversionError(
            f"The module fails on inputs of that shape, so the result cannot be checked: {error}"
        ) from error
    expected = list(expected) if isinstance(expected, tuple | list) else [expected]
    outputs = net.predict(one_or_list(inputs))
    pairs = zip(
        outputs if len(internals_of(net).links) > 1 else [outputs],
        expected,
        translation.results,
        strict=True,
    )
    for ours, theirs, value in pairs:
        theirs = (theirs.movedim(1, -1) if value.channels_first else theirs).detach().numpy()
        gap = np.linalg.norm(ours.ravel() - theirs.ravel()) if ours.size == theirs.size else np.inf
        if not gap <= _TOLERANCE * np.linalg.norm(theirs):
            raise ConversionError(
                "The converted network does not give the module's outputs. Hooks, changes in place, and dropout that "
                "stays on in eval mode are the usual causes."
            )
    return expected
