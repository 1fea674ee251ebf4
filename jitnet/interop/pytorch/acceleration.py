"""`accelerate`"""

import copy
from typing import Any

from jitnet.interop.pytorch.transfer import require_module


def accelerate(module: Any) -> Any:
    """The same module, with the same parameters and parts, whose forward and backward passes run in jitnet."""
    require_module(module, "accelerate")
    from jitnet.interop.pytorch.passes import Forward

    twin = copy.copy(module)  # which shares the dictionaries of parameters, buffers and parts
    vars(twin)["forward"] = Forward(twin, vars(module).get("forward"))
    return twin
