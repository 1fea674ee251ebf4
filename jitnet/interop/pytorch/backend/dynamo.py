"""All that jitnet asks of TorchDynamo beyond `torch.compile`. It takes effect only within accelerated calls."""

import functools
import logging
import re
from collections.abc import Callable
from typing import Any

import torch
from torch._dynamo import config, eval_frame, exc, output_graph
from torch._dynamo.types import FrameAction, FrameExecStrategy
from torch.autograd import forward_ad

from jitnet.interop.pytorch.backend.report import CURRENT, PYTORCH, ReportRow, note

# Returns the function that undoes it. The public `config.patch` would take as long as a small model's forward pass.
apply_settings = config._make_closure_patcher(
    suppress_errors=True,  # what cannot be traced runs in PyTorch, which also raises the user's errors as usual
    skip_nnmodule_hook_guards=False,  # a hook may be added after the first call
    allow_rnn=False,  # tracing would go through every step, and start again for each length; see `recurrent`
    allow_unspec_int_on_nn_module=True,  # a counter on a module need not be traced again for each value
    use_numpy_random_stream=True,  # otherwise PyTorch's generator would stand in for NumPy's
    recompile_limit=16,  # training and evaluation each need a few graphs until their sizes are known to vary
    optimize_ddp=False,  # which would cut the graph into pieces that have lost their examples
    record_runtime_overhead=False,
    run_gc_after_compile=False,
)

# A graph may have this many operations, and so many more for each of its inputs, which are mostly weights.
_MOST_OPERATIONS, _MORE_FOR_EACH_INPUT = 400, 30


def is_transforming() -> bool:
    """Whether another of PyTorch's tracers or transforms is at work, which must see the model's own operations."""
    return bool(
        torch.compiler.is_compiling()
        or torch._C._are_functorch_transforms_active()
        or torch._C._len_torch_dispatch_stack()
        or torch._C._is_tracing()
        or forward_ad._current_level >= 0
        or torch.fx._symbolic_trace.is_fx_symbolic_tracing()
    )


def keep_out_of(function: Callable[..., Any]) -> None:
    """Unlike `torch.compiler.disable`, this still lets a caller's trace go through the function, and costs nothing."""
    eval_frame.set_code_exec_strategy(function.__code__, FrameExecStrategy(FrameAction.SKIP, FrameAction.SKIP))


def _with_size_limit(create_proxy: Callable[..., Any]) -> Callable[..., Any]:
    """TorchDynamo unrolls a loop over 1,000 steps for minutes. It has no setting to give up, and no hook for that."""

    @functools.wraps(create_proxy)
    def limited(tracer: Any, *args: Any, **kwargs: Any) -> Any:
        most = _MOST_OPERATIONS + _MORE_FOR_EACH_INPUT * len(tracer.input_name_to_proxy)
        if CURRENT.runs is not None and len(tracer.graph.nodes) > most:
            note(
                ReportRow(
                    PYTORCH, "a long loop in Python", "tracing it would take too long; its modules run one by one"
                )
            )
            raise exc.SkipFrame("jitnet does not unroll long loops")
        return create_proxy(tracer, *args, **kwargs)

    return limited


def _into_report(record: logging.LogRecord) -> bool:
    """TorchDynamo's warnings about code that it leaves to PyTorch belong in `jn.explain`, not on the user's screen."""
    if CURRENT.runs is None or record.levelno < logging.WARNING:
        return True
    message = record.getMessage()
    if "recompile_limit" in message:
        cause = re.search(r"last reason: (?:\S+: )?([^#\n]*)", message)
        reason = "it kept changing, and TorchDynamo reached its recompile limit"
        note(ReportRow(PYTORCH, "a function", f"{reason} ({cause[1].strip()})" if cause else reason))
    elif "WON'T CONVERT" in message:
        note(ReportRow(PYTORCH, "a function", "TorchDynamo could not trace it"))
    return False


output_graph.SubgraphTracer.create_proxy = _with_size_limit(output_graph.SubgraphTracer.create_proxy)
for _logger in ("_dynamo.convert_frame", "_dynamo.variables.tensor", "_subclasses.fake_tensor"):
    logging.getLogger(f"torch.{_logger}").addFilter(_into_report)
