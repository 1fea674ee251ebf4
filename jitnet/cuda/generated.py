"""Generated element-wise kernels, as Python source. A block takes a sample, and its threads the values."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from jitnet.cuda import runtime
from jitnet.cuda.formulas import on_gpu
from jitnet.kernels.generated import Apply, Argument, Generated, Load, Sweep


@runtime.twin_of(Generated)
def elementwise(dtype: np.dtype, arguments: Sequence[Argument], sweeps: Sequence[Sweep]) -> Callable[..., None]:
    """A cell that the kernel overwrites is read only by the thread that writes it, so the sweeps need no barrier."""
    names: dict[str, Any] = {"__name__": __name__, "runtime": runtime, "real": dtype.type}

    def named(value: Any) -> str:
        names[name := f"given{len(names)}"] = value
        return name

    def cell(argument: int, offset: int, is_scalar: bool = False) -> str:
        return f"matrix{argument}.flat[row{argument} + {offset}{'' if is_scalar else ' + i'}]"

    def lines_of(sweep: Sweep) -> Iterator[str]:
        for index, each in enumerate(sweep.instructions):
            if isinstance(each, Apply):
                operands = [*(f"value{k}" for k in each.operands), *map(named, map(dtype.type, each.options))]
                yield f"value{index} = real({named(on_gpu(each.formula, dtype))}({', '.join(operands)}))"
            else:
                yield f"value{index} = {cell(*each) if isinstance(each, Load) else named(dtype.type(each))}"
        yield from (f"{cell(argument, offset)} = value{value}" for argument, offset, value in sweep.stores)

    source = [
        f"def elementwise(clocks, {', '.join(f'matrix{index}' for index in range(len(arguments)))}):",
        " for sample in range(runtime.block(), len(clocks), runtime.all_blocks()):",
    ]
    for index, (is_shared, step_width) in enumerate(arguments):
        start = f"sample * matrix{index}.shape[1] + clocks.flat[sample] * {step_width}"
        source.append(f"  row{index} = {0 if is_shared else start}")
    for sweep in sweeps:
        source.append(f"  for i in range(runtime.thread(), {sweep.width}, runtime.THREADS):")
        source += [f"   {line}" for line in lines_of(sweep)]
    exec("\n".join(source), names)
    return names["elementwise"]
