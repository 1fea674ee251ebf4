"""`accelerate` and `explain`."""

from collections.abc import Callable
from typing import Any, TypeVar

from jitnet.core.errors import ArgumentTypeError
from jitnet.interop.pytorch.backend.report import Explanation
from jitnet.interop.pytorch.transfer import require_pytorch

Model = TypeVar("Model", bound=Callable[..., Any])


def accelerate(module: Model) -> Model:
    """Make a PyTorch module, or a function of tensors, run in jitnet wherever that is exact and faster.

    A module is changed in place, as by `module.compile()`, and returned. For a function, a new one is returned.
    """
    torch = require_pytorch("accelerate")
    from jitnet.interop.pytorch.backend import calls

    if isinstance(module, torch.nn.Module):
        calls.accelerate_module(module)
        return module
    if not callable(module) or isinstance(module, type):
        raise ArgumentTypeError(f"accelerate takes a torch.nn.Module or a function, got {type(module).__name__}.")
    return calls.accelerate_function(module)


def explain(module: Any) -> Explanation:
    """What has run in jitnet so far, what in PyTorch, and why. The result prints as a table.

    It takes what `accelerate` or `torch.compile(..., backend="jitnet")` returned.
    """
    require_pytorch("explain")
    from jitnet.interop.pytorch.backend import calls

    return Explanation(calls.usage_of(module))
