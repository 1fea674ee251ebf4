"""What runs when an accelerated module or function is called: TorchDynamo, or plain PyTorch if that gains nothing."""

import functools
import itertools
import types
import warnings
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling

from jitnet.core.errors import ArgumentError
from jitnet.interop.pytorch.backend import dynamo, recurrent
from jitnet.interop.pytorch.backend.compiler import USAGE_BY_PARAMETER, compile_graph
from jitnet.interop.pytorch.backend.nodes import tensors_in
from jitnet.interop.pytorch.backend.report import CURRENT, JITNET, PYTORCH, ReportRow, Run, Usage, note
from jitnet.interop.pytorch.backend.runner import has_saved_tensor_hooks

_MOST_SIGNATURES = 256
_entry_numbers = itertools.count()


@dataclass
class _Model:
    """What a module shares with its submodules."""

    name: str
    has_been_called: bool = False


@dataclass
class _Untraced:
    """A kind of call whose own graphs gained nothing. Further such calls are spared TorchDynamo's overhead."""

    runs: list[Run]
    gaining: set["Accelerated"]  # the submodules that ran in jitnet by themselves, after a graph break
    calls: int = 1
    uncounted: int = 0  # calls that are not yet in the usage


def _entry(function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return function(*args, **kwargs)


class Accelerated:
    """Stands in for a function, or for a module's `_call_impl`."""

    def __init__(self, function: Callable[..., Any], model: _Model, module: nn.Module | None = None) -> None:
        self._function, self._model, self._module = function, model, module
        self._usage = Usage()
        self._signatures: dict[Hashable, _Untraced | None] = {}  # None once such a call has gained
        self._recurrence = recurrent.InJitnet() if isinstance(module, nn.RNNBase) else None
        modules = module.modules() if module is not None else ()
        self._encoders = [each for each in modules if isinstance(each, nn.TransformerEncoder)]

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy that is made from a module's attributes, as of one with parametrizations, gets None instead."""
        return type(None), ()

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if is_dynamo_compiling():
            return self._function(*args, **kwargs)
        allowed = CURRENT.allowed
        if allowed is not None and self not in allowed:
            return self._function(*args, **kwargs)
        tensors = [x for x in (*args, *kwargs.values()) if isinstance(x, Tensor)] or tensors_in((args, kwargs))
        shapes = [None if x.is_nested else x.shape for x in tensors]
        signature = torch.is_grad_enabled(), torch._C._is_any_autocast_enabled(), has_saved_tensor_hooks(), *shapes
        if known := self._signatures.get(signature):
            known.calls += 1
            # Python's state may lead the same arguments down another path, so calls 2, 4, 8 and so on look again.
            if known.calls & (known.calls - 1):
                if CURRENT.runs is None:
                    known.uncounted += 1
                else:
                    CURRENT.runs += known.runs
                if CURRENT.gaining is not None:
                    CURRENT.gaining |= known.gaining
                CURRENT.allowed = known.gaining
                try:
                    return self._function(*args, **kwargs)
                finally:
                    CURRENT.allowed = allowed
        if dynamo.is_transforming():
            return self._function(*args, **kwargs)
        outer = CURRENT.runs, CURRENT.gaining, allowed
        runs, gaining = list[Run](), set[Accelerated]()
        CURRENT.runs, CURRENT.gaining, CURRENT.allowed = runs, gaining, None
        try:
            result = self._run(args, kwargs)
        finally:
            CURRENT.runs, CURRENT.gaining, CURRENT.allowed = outer
        self._record(signature, runs, gaining)
        return result

    def _run(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if self._recurrence:
            with self._recurrence:
                return self._function(*args, **kwargs)
        if any(map(_may_skip_padding, self._encoders)):
            note(ReportRow(PYTORCH, "TransformerEncoder", "in inference it skips padding, which tracing would not"))
            return self._function(*args, **kwargs)
        compiled, restore_settings = self._compiled, dynamo.apply_settings()
        try:
            return compiled(self._function, args, kwargs)
        finally:
            restore_settings()

    @functools.cached_property
    def _compiled(self) -> Callable[..., Any]:
        # TorchDynamo keeps graphs, counts recompilations and learns which sizes vary for each code object and name.
        code = _entry.__code__.replace(co_name=f"accelerated_{next(_entry_numbers)}")
        return torch.compile(types.FunctionType(code, globals()), backend=compile_graph, isolate_recompiles=True)

    def _record(self, signature: Hashable, runs: list[Run], gaining: set["Accelerated"]) -> None:
        """An entry that gained keeps its own record. Any other leaves its runs to its caller, which may replay them."""
        has_gained, known = any(part.engine == JITNET for part, _ in runs), self._signatures.get(signature)
        if known or len(self._signatures) > _MOST_SIGNATURES:
            self._count_untraced_calls()
        if len(self._signatures) > _MOST_SIGNATURES:
            self._signatures.clear()
        if has_gained:
            self._signatures[signature] = None
        elif known:
            known.runs, known.gaining = runs, known.gaining | gaining
        else:
            self._signatures.setdefault(signature, _Untraced(runs, gaining))
        if has_gained or CURRENT.runs is None:
            self._usage.add(runs)
        else:
            CURRENT.runs += runs
        if CURRENT.gaining is not None:
            CURRENT.gaining |= {self} if has_gained else gaining
            return
        is_first, self._model.has_been_called = not self._model.has_been_called, True
        if is_first and not (has_gained or gaining):
            reason = max(runs, key=lambda run: run[1])[0].reason if runs else "TorchDynamo found no product to trace"
            warnings.warn(
                f"Nothing of {self._model.name} was accelerated in its first call: {reason}. It runs in PyTorch as "
                "before, and jn.explain tells more.",
                stacklevel=3 if self._module is None else 4,
            )

    def _count_untraced_calls(self) -> None:
        for known in filter(None, list(self._signatures.values())):
            if known.uncounted:
                self._usage.add(known.runs, known.uncounted)
                known.uncounted = 0

    def usage(self) -> Usage:
        self._count_untraced_calls()
        return self._usage


# After a graph break, TorchDynamo would take this for the next piece of the user's code.
dynamo.keep_out_of(Accelerated.__call__)


def _may_skip_padding(encoder: nn.TransformerEncoder) -> bool:
    """In that case PyTorch gives zeros at the padded positions, but not while it is being traced."""
    layer = encoder.layers[0]
    is_learning = layer.training or (torch.is_grad_enabled() and any(x.requires_grad for x in layer.parameters()))
    return getattr(encoder, "use_nested_tensor", False) and not is_learning


def _has_products(module: nn.Module) -> bool:
    tensors = itertools.chain(module.parameters(), module.buffers())
    is_lookup = isinstance(module, nn.Embedding | nn.EmbeddingBag)
    return not is_lookup and any(nn.parameter.is_lazy(x) or x.ndim > 1 for x in tensors)


def accelerate_module(root: nn.Module) -> None:
    """Submodules get their own entry too, for when they are called from a method that TorchDynamo is not tracing."""
    model = _Model(type(root).__name__)
    for module in root.modules():
        if (module is root or _has_products(module)) and not isinstance(module._compiled_call_impl, Accelerated):
            module._compiled_call_impl = Accelerated(module._call_impl, model, module)
            if type(module).__getstate__ is not nn.Module.__getstate__:
                module.__getstate__ = functools.partial(_state_without_jitnet, module)


def _state_without_jitnet(module: Any) -> Any:
    """`nn.Module` leaves its compiled entry out of pickles and copies, but its recurrent subclasses do not."""
    state = type(module).__getstate__(module)  # type: ignore[call-arg]
    if not isinstance(state, dict):
        return state
    return {key: value for key, value in state.items() if key not in ("_compiled_call_impl", "__getstate__")}


def accelerate_function(function: Callable[..., Any]) -> Any:
    accelerated = Accelerated(function, _Model(getattr(function, "__name__", "the function")))

    @functools.wraps(function)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        return accelerated(*args, **kwargs)

    dynamo.keep_out_of(wrapper)
    wrapper._compiled_call_impl = accelerated  # type: ignore[attr-defined]
    return wrapper


def usage_of(model: Any) -> Usage:
    is_module = isinstance(model, nn.Module)
    entries = [getattr(each, "_compiled_call_impl", None) for each in (model.modules() if is_module else [model])]
    usages = [entry.usage() for entry in entries if isinstance(entry, Accelerated)]
    usages += [USAGE_BY_PARAMETER[x] for x in (model.parameters() if is_module else ()) if x in USAGE_BY_PARAMETER]
    if not (usages or is_module):
        raise ArgumentError(f"explain takes a torch.nn.Module, or a function from jn.accelerate, got {model!r}.")
    total = Usage()
    for usage in usages:
        total.merge(usage)
    return total
