"""The calls of a plan, and how they are grouped into chains and stages (see `kernels.driver`)."""

import itertools
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from jitnet.core.compile import Kernel
from jitnet.core.entry import WHOLE_BATCH
from jitnet.engine.memory import equal_parts
from jitnet.engine.operands import Buffer, Scratch, Tensor

# What one call may read and write for a chunk of samples, so that the next finds it in the core's own cache
_CHUNK_BYTES = 96 * 1024
_MOST_CHUNK_BYTES = 2048 * 1024  # if a neighbouring call needs more samples


@dataclass(eq=False)
class Call:
    kernel: Kernel
    arguments: tuple[Any, ...]
    items: int = WHOLE_BATCH
    fewest_samples: int = 1  # in a chunk, for the kernel to be efficient
    work: int = 0  # other than in products, as the multiply-adds that take as long; it decides a stage's shards
    multiply_adds: int = 0  # of its products at full capacity, which profiles count too
    layer: str = ""  # whose call it is, for profiles
    turn: int = 0  # moves its items on by this many shards
    fewest_items: int = 1  # in a shard, for the kernel to be efficient, unless a thread would then have none

    def operands(self) -> Iterator[Any]:
        pending = list(self.arguments)
        while pending:
            operand = pending.pop()
            if isinstance(operand, tuple):
                pending.extend(operand)
            else:
                yield operand


@dataclass(eq=False, kw_only=True)
class LoopCall(Call):
    """Per-sample calls that are repeated. Its arguments are the most steps, and the tensor of who takes this one.

    In each step the first `head` calls fill that tensor, and the loop ends if it is zero for every sample at hand.
    """

    calls: list[Call]
    head: int
    has_condition: bool  # so that it may end long before the most steps

    def operands(self) -> Iterator[Any]:
        yield from super().operands()
        for call in self.calls:
            yield from call.operands()


def flattened(calls: Iterable[Call]) -> Iterator[Call]:
    """With each loop's calls after it."""
    for call in calls:
        yield call
        if isinstance(call, LoopCall):
            yield from flattened(call.calls)


def spans_of_use(calls: Iterable[Call]) -> dict[Buffer | Scratch, tuple[int, int]]:
    """The first and the last of the `flattened` calls during which each must keep its memory.

    What a loop shares with the calls around it must last through the whole loop.
    """
    spans: dict[Buffer | Scratch, tuple[int, int]] = {}
    loops: list[tuple[int, int]] = []
    for position, call in enumerate(flattened(calls)):
        if isinstance(call, LoopCall):
            loops.append((position, position + sum(1 for _ in flattened(call.calls))))
        for operand in Call.operands(call):
            if isinstance(operand, Scratch) or (isinstance(operand, Tensor) and operand.buffer.array is None):
                owner = operand if isinstance(operand, Scratch) else operand.buffer
                spans[owner] = spans.get(owner, (position,))[0], position
    for (begin, end), owner in itertools.product(loops, spans):
        first, last = spans[owner]
        if first <= begin <= last or first <= end < last:
            spans[owner] = min(first, begin), max(last, end)
    return spans


@dataclass(eq=False)
class HostCall:
    """A Python function of whole batches. The compiled driver stops for it."""

    function: Callable[..., None]
    tensors: tuple[Tensor, ...]

    def __call__(self, batch: int) -> None:
        if not batch:  # a rank's share of a batch may be empty
            return
        pairs = ((tensor.buffer.array, tensor.shape) for tensor in self.tensors)
        self.function(*(array[:batch].reshape(batch, *shape) for array, shape in pairs if array is not None))


@dataclass(eq=False)
class Exchange(HostCall):
    """A meeting with the other ranks. Its function takes the batch and the step, and returns False to halt."""

    function: Callable[..., Any]


@dataclass
class Chain:
    calls: list[Call]
    items: int
    chunk: int


@dataclass
class Stage:
    chains: list[Chain]
    shards: int


def group_into_chains(calls: list[Call], share: int) -> list[Chain]:
    """Join neighbouring per-sample calls that agree on a chunk size. `share` is the most samples a shard gets."""
    chains: list[Chain] = []
    fewest = most = 1
    for call in calls:
        if call.items != WHOLE_BATCH:
            chains.append(Chain([call], call.items, call.items))
            continue
        touched = sum(each.size * each.buffer.dtype.itemsize for each in call.operands() if isinstance(each, Tensor))
        low = min(call.fewest_samples, share)
        best, high = (min(max(low, size // max(touched, 1)), share) for size in (_CHUNK_BYTES, _MOST_CHUNK_BYTES))
        if chains and chains[-1].items == WHOLE_BATCH and max(low, fewest) <= min(high, most):
            fewest, most = max(low, fewest), min(high, most)
            chains[-1].calls.append(call)
            chains[-1].chunk = max(fewest, min(best, chains[-1].chunk))
        else:
            chains.append(Chain([call], WHOLE_BATCH, best))
            fewest, most = low, high
    for chain in chains:
        if chain.items == WHOLE_BATCH:
            chain.chunk = equal_parts(share, chain.chunk)  # so that no small chunk is left over
    return chains
