"""The error for a step whose loss or gradient is not finite."""

import numpy as np

from jitnet.compiler.watching import Culprit
from jitnet.core.errors import DivergenceError
from jitnet.formulas import arithmetic
from jitnet.formulas import math as own_math
from jitnet.primitives.maps import Map
from jitnet.training.steps.pipeline import Pipeline

_HAVE_A_DOMAIN = [
    Map(each) for each in (own_math.log, own_math.log1p, own_math.sqrt, arithmetic.divide, arithmetic.power)
]
_FOR_OVERFLOW = "Lower the learning rate, scale the inputs and targets, or give the optimizer a clip_norm."
_FOR_DOMAIN = "Keep its operand away from zero and from negative values, with ops.clip or by adding a small number."


def divergence(what: str, culprit: Culprit | None = None) -> DivergenceError:
    if culprit is None:
        return DivergenceError(f"Training diverged: {what}. {_FOR_OVERFLOW}")
    node, is_gradient, is_nan = culprit
    part, fault = "gradient" if is_gradient else "value", "NaN" if is_nan else "infinite"
    cause = f"the {part} of {node.described()}, which is {fault}"
    advice = _FOR_DOMAIN if node.op in _HAVE_A_DOMAIN else _FOR_OVERFLOW
    return DivergenceError(f"Training diverged: {what}. It begins with {cause}. {advice}")


def find_culprit(pipeline: Pipeline) -> Culprit | None:
    """After the replay of a plan that checks its values. None if nothing went wrong this time."""
    compilation = pipeline.compilation
    watch = compilation.plan.watch
    losses = (compilation.compiled(head.weighted) for head in pipeline.heads)
    results = [node for node in losses if watch.has_gone_wrong(node)]
    results += [term for term, each in compilation.terms if each and not np.isfinite(each.gradient).all()]
    culprits = [watch.culprit(result, compilation.forward_nodes) for result in results]
    return next((each for each in culprits if watch.has_gone_wrong(each.node)), culprits[0] if culprits else None)
