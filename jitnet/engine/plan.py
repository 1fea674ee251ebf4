"""A plan: the kernel calls of a forward pass or a training step, bound to their memory once and then replayed."""

import contextlib
import enum
import math
from collections.abc import Callable, Collection, Hashable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from jitnet.core.checks import Shape
from jitnet.core.compile import Kernel
from jitnet.core.entry import WHOLE_BATCH
from jitnet.core.ranks import ALONE
from jitnet.core.threads import get_threads
from jitnet.engine.carry import Carry
from jitnet.engine.memory import round_up
from jitnet.engine.operands import HERE, Buffer, PerShard, Scratch, Tensor
from jitnet.engine.parameters import Computed, Parameter, ParameterStore
from jitnet.engine.program import Program
from jitnet.engine.rounding import rounding_tile
from jitnet.engine.schedule import Call, Exchange, HostCall, LoopCall, Stage, group_into_chains
from jitnet.kernels import copies, driver, loops
from jitnet.kernels.tiles.base import Tile
from jitnet.kernels.tiles.float import OrderedTile

_WORK_PER_THREAD = 400_000  # multiply-adds; with fewer, a barrier costs more than another thread saves
# Long stages get more shards than threads, so that cores of unequal speed finish together. Shards of samples must be
# longer, since each has its own sums of gradients to clear and add up.
_WORK_PER_EXTRA_SHARD = 1_000_000
_WORK_PER_EXTRA_SAMPLE_SHARD = 24_000_000
_USES_OF_EACH_WEIGHT = 2000  # in such a shard, to repay fetching them all
_MOST_SHARDS_PER_THREAD = 8


def _threads_for(work: int) -> int:
    return max(1, min(get_threads(), work // _WORK_PER_THREAD))


def _shards_within(threads: int, most: int) -> int:
    return threads * max(1, min(most // threads, _MOST_SHARDS_PER_THREAD if threads > 1 else 1))


class Preparation(enum.IntEnum):
    """The stages that work on parameters alone, in their order."""

    DERIVE = 0  # values that follow from them
    PACK = 1
    REPACK = 2  # what has been packed, as for a transposed product


@dataclass
class _Section:
    work: int
    preparing: list[list[Call]] = field(default_factory=lambda: [[] for _ in Preparation])
    clearing: list[Call] = field(default_factory=list)
    steps: list[list[Call] | HostCall] = field(default_factory=lambda: [[]])


class Plan:
    """Collects calls, then links them into programs.

    Args:
        store: The parameters' buffers.
        capacity: The most samples in one replay.
        work: A rough count of the multiply-adds in one full replay, which decides how many threads share it.
        training: Whether dropout drops and batch norm uses the batch's statistics.
        with_backward: Whether a backward pass will be traced.
        precision: "full", or what products may round their factors to.
        fewest_samples: In a shard, for its kernels to be efficient.
        shared: The parameters whose gradient has more than one term.
        side_work: Multiply-adds in a few large `across` calls, which alone are worth the threads that they bring.
        weights: How many values of parameters each shard reads.
        borrows_weights: Whether the weights lie in a caller's memory, where they may change before any replay.
    """

    def __init__(
        self,
        store: ParameterStore,
        capacity: int,
        work: int,
        *,
        training: bool,
        with_backward: bool = False,
        precision: str = "full",
        fewest_samples: int = 1,
        shared: Collection[Parameter] = (),
        side_work: int = 0,
        weights: int = 0,
        borrows_weights: bool = False,
    ) -> None:
        self.store, self.device, self.can_run = store, store.device, store.device.can_run
        self.dtype = store.dtype
        self.capacity = capacity
        self.training, self.with_backward, self.borrows_weights = training, with_backward, borrows_weights
        # A last bit that depended on the batch could change a code in int8, and so become an error of half a percent.
        self.ignores_batch_size, self.shared = precision == "int8", shared
        self.float_tile = OrderedTile(self.dtype) if self.ignores_batch_size else self.device.float_tile(self.dtype)
        rounding = rounding_tile() if precision == "bf16" else None
        self.tiles: list[Tile] = [rounding, self.float_tile] if rounding else [self.float_tile]
        self.work = work + side_work
        self.threads, self._usual_threads = (
            _threads_for(each) if self.device.has_shards else 1 for each in (self.work, work)
        )
        each_shard = max(_WORK_PER_EXTRA_SAMPLE_SHARD, _USES_OF_EACH_WEIGHT * weights)
        shards = _shards_within(self._usual_threads, min(work // each_shard, capacity // fewest_samples))
        self.shards = min(shards, capacity)
        self.share = -(-capacity // self.shards)
        self.arrays: list[np.ndarray] = []
        self.nbytes = 0  # of its own arrays and, once it is linked, its workspace
        self.counters = self.array(
            driver.FIRST_SHARD + self.threads * _MOST_SHARDS_PER_THREAD * driver.SPACING, np.int64
        )
        self.random_state = self.array(1, np.int64)  # of the replay's first step; each step counts one on
        self.layer = ""  # the origin of the primitive that is being lowered
        self.carry: Carry | None = None  # set before tracing, for sequences that are taken in parts
        self.unlisted: Collection[Parameter] = ()  # the sparse tables whose gradient has a dense term, as from a loop
        self.watch: Any = None  # set before tracing, to find the first value that is not finite
        self.ranks = ALONE  # set before tracing, if each replay has only this process's share of a batch
        self.faults: list[Callable[[], Exception]] = []  # for kernels to halt with (see `driver.FIRST_FAULT`)
        self._random_streams: dict[Hashable, int] = {}
        self._sections = [_Section(self.work)]
        self._open_loops: list[list[Call]] = []
        self._deferred: list[Call] = []
        self._serial_stage: list[Call] = []
        self._gradient_sums: dict[Parameter, PerShard] = {}
        self._summing: list[Call] = []  # into the parameters' gradients, after their last terms
        self._packed: set[Hashable] = set()
        self._packed_computed: dict[Hashable, np.ndarray] = {}
        self._done_once: set[Hashable] = set()
        self._recipes: dict[Buffer, Call] = {}
        self._latest: dict[Buffer, tuple[list[Call], Buffer]] = {}  # the stage that last made it, and where

    def threads_for(self, work: int) -> int:
        """Of a stage without per-sample calls."""
        return max(self._usual_threads, min(self.threads, _threads_for(work)))

    def shards_for(self, work: int) -> int:
        return _shards_within(self.threads_for(work), work // _WORK_PER_EXTRA_SHARD)

    def lacks_samples_for(self, work: int) -> bool:
        """Whether a call that divides the samples would leave idle half of the threads that it is worth."""
        return 2 * self.capacity <= min(self.threads, _threads_for(work))

    def can_divide(self, kernel: object) -> bool:
        """Whether a kernel that divides the whole batch's work can be used here. In a loop, threads never meet."""
        return self.can_run(kernel) and not self._open_loops

    def best_tile(self, neighbours: np.ndarray, count: int, columns: int) -> Tile:
        """See `Tile.suits`."""
        return next(tile for tile in self.tiles if tile.suits(neighbours, count, columns))

    def random_stream(self, key: Hashable) -> int:
        """A number that selects random bits. Kernels draw the same bits only for equal keys."""
        return self._random_streams.setdefault(key, len(self._random_streams) + 1)

    @property
    def is_random(self) -> bool:
        return bool(self._random_streams)

    def is_first(self, key: Hashable) -> bool:
        """True only the first time that it is asked with this key."""
        is_first = key not in self._done_once
        self._done_once.add(key)
        return is_first

    # Memory

    def array(self, shape: int | Shape, dtype: DTypeLike | None = None, *, resident: bool = False) -> np.ndarray:
        """Zeros that last as long as the plan (see `Device.zeros`)."""
        array = self.device.zeros(shape, dtype or self.dtype, resident=resident)
        self.arrays.append(array)
        self.nbytes += array.nbytes
        return array

    def tensor(self, shape: Shape, dtype: DTypeLike | None = None) -> Tensor:
        return Tensor(Buffer(math.prod(shape), np.dtype(dtype or self.dtype)), shape)

    def zeros(self, shape: Shape) -> Tensor:
        tensor = self.tensor(shape)
        if tensor.size:
            self.each(copies.clear, tensor)
        return tensor

    def copy(self, tensor: Tensor) -> Tensor:
        twin = self.tensor(tensor.shape)
        self.each(copies.copy, tensor, twin)
        return twin

    def expose(self, tensor: Tensor, *, resident: bool = False) -> np.ndarray:
        """The tensor as an array of (capacity, *shape) that Python may read and write between replays."""
        buffer = tensor.buffer
        if buffer.array is None:
            buffer.array = self.array((self.capacity, buffer.size), buffer.dtype, resident=resident)
        buffer.exposures += 1
        return buffer.array.reshape(self.capacity, *tensor.shape)

    def scratch(self, *shape: int, dtype: DTypeLike | None = None) -> Scratch:
        return Scratch(shape, np.dtype(dtype or self.dtype))

    def shard_sums(self, shape: Shape, dtype: DTypeLike | None = None) -> PerShard:
        """An array for each shard to add into, which is zero when a replay begins."""
        rows = self.array((self.shards, round_up(math.prod(shape), 32)), dtype, resident=True)
        self._sections[-1].clearing.append(Call(copies.clear_rows, (HERE, rows), self.shards))
        return PerShard(rows, shape)

    def gradient_sums(
        self, parameter: Parameter, shape: Shape | None = None, twins: Sequence[Parameter] = ()
    ) -> PerShard:
        """Like `shard_sums`; `run_deferred` adds them up into the parameter's gradient, and into those of its twins."""
        if parameter not in self._gradient_sums:
            sums = self._gradient_sums[parameter] = self.shard_sums((parameter.size,))
            blocks = -(-parameter.size // copies.SUM_BLOCK)
            for each in (parameter, *twins):
                given = (HERE, sums.rows, each.gradient.reshape(-1))
                calls = self._deferred if isinstance(each, Computed) else self._summing
                calls.append(Call(copies.sum_rows, given, blocks, 1, 8 * sums.rows.size, layer=self.layer))
        return PerShard(self._gradient_sums[parameter].rows, shape or parameter.value.shape)

    def room_for(self, weight: Parameter, key: Hashable, shape: Shape, dtype: DTypeLike | None = None) -> np.ndarray:
        """Memory for a rearranged copy of a weight. All plans share that of a real parameter."""
        if not isinstance(weight, Computed):
            return self.store.packed((weight, key), shape, dtype)
        if (weight, key) not in self._packed_computed:
            self._packed_computed[weight, key] = self.array(shape, dtype, resident=True)
        return self._packed_computed[weight, key]

    def packed(
        self, weight: Parameter, key: Hashable, shape: Shape, kernel: Kernel, items: int, *arguments: Any,
        dtype: DTypeLike | None = None,
    ) -> np.ndarray:  # fmt: skip
        """A weight as a kernel wants it. `kernel(HERE, *arguments, packed)` makes that before it is needed."""
        packed = self.room_for(weight, key, shape, dtype)
        if (weight, key) not in self._packed:
            self._packed.add((weight, key))
            self.prepare(kernel, items, HERE, *arguments, packed, weight=weight)
        return packed

    # Calls

    def prepare(
        self, kernel: Kernel, items: int, *arguments: Any, stage: Preparation = Preparation.PACK,
        weight: Parameter | None = None,
    ) -> None:  # fmt: skip
        """Call a kernel that reads only parameters. It runs first, and in prediction only after they have changed.

        If it reads a `weight` that depends on more than parameters, it runs at this point of the plan instead.
        """
        if isinstance(weight, Computed) and not weight.is_fixed:
            self.across(kernel, items, *arguments)
        else:
            self._sections[-1].preparing[stage].append(Call(kernel, arguments, items, layer=self.layer))

    def each(self, kernel: Kernel, *arguments: Any, fewest_samples: int = 1, multiply_adds: int = 0) -> None:
        """Call a kernel that treats each sample by itself. Its tensors hold just the samples that are its to do."""
        arguments = tuple(map(self._at_hand, arguments))
        self._open_stage.append(Call(kernel, arguments, WHOLE_BATCH, fewest_samples, 0, multiply_adds, self.layer))

    def cheaply(self, kernel: Kernel, *arguments: Any) -> None:
        """Like `each`, for a quick kernel that fills its last argument from others that will stay as they are.

        After a barrier, that tensor is made again where it is needed, so it takes no memory for the whole batch.
        """
        self.each(kernel, *arguments)
        if self.device.has_shards and not self._open_loops:  # where the others change with each step
            buffer = arguments[-1].buffer
            self._recipes[buffer], self._latest[buffer] = Call(kernel, arguments), (self._open_stage, buffer)

    @property
    def _open_stage(self) -> list[Call]:
        stage = self._open_loops[-1] if self._open_loops else self._sections[-1].steps[-1]
        assert isinstance(stage, list)
        return stage

    def _at_hand(self, operand: Any) -> Any:
        if not (isinstance(operand, Tensor) and (recipe := self._recipes.get(operand.buffer))):
            return operand
        inside, self._open_loops = self._open_loops, []  # it is made before a loop that reads it, and not in each step
        if self._latest[operand.buffer][0] is not self._open_stage:
            again = self.tensor(operand.shape)
            self.each(recipe.kernel, *recipe.arguments[:-1], again)
            self._latest[operand.buffer] = self._open_stage, again.buffer
        self._open_loops = inside
        return replace(operand, buffer=self._latest[operand.buffer][1])

    @contextlib.contextmanager
    def loop(
        self, steps: int, active: Tensor, fewest_samples: int, has_condition: bool
    ) -> Iterator[Callable[[], None]]:
        """Repeat the calls of `each` within the block (see `LoopCall`). Yields the function that ends the head.

        Calls of `across` and `serially` must not depend on the step, and go before the loop.
        """
        call = LoopCall(
            loops.repeat, (steps, active), fewest_samples=fewest_samples, layer=self.layer, calls=[], head=0,
            has_condition=has_condition,
        )  # fmt: skip
        self._open_loops.append(call.calls)
        yield lambda: setattr(call, "head", len(call.calls))
        self._open_loops.pop()
        call.multiply_adds = steps * sum(each.multiply_adds for each in call.calls)
        self._open_stage.append(call)

    def across(
        self, kernel: Kernel, items: int, *arguments: Any, work: int = 0, multiply_adds: int = 0, fewest_items: int = 1
    ) -> None:
        """Call a kernel on the whole batch, between barriers, with `items` divided among the shards."""
        call = Call(kernel, arguments, items, 1, work, multiply_adds, self.layer, fewest_items=fewest_items)
        self._sections[-1].steps += [[call], []]

    def serially(self, kernel: Kernel, *arguments: Any) -> None:
        """Call a kernel on one thread, after a barrier. Such calls in a row share theirs."""
        steps = self._sections[-1].steps
        if steps[-1] or len(steps) < 2 or steps[-2] is not self._serial_stage:
            self._serial_stage = []
            steps += [self._serial_stage, []]
        self._serial_stage.append(Call(kernel, arguments, 1, layer=self.layer))

    def barrier(self) -> None:
        if self._open_stage:
            self._sections[-1].steps.append([])

    def on_host(self, function: Callable[..., None], *tensors: Tensor) -> None:
        """Call a Python function with the tensors as arrays of (batch, *shape)."""
        for tensor in tensors:
            self.expose(tensor)
        self._sections[-1].steps += [HostCall(function, tensors), []]

    def exchange(self, function: Callable[[int, int], bool | None]) -> None:
        """Where there are other ranks, call a Python function that meets them (see `Exchange`)."""
        if self.ranks.size > 1:
            self._sections[-1].steps += [Exchange(function, ()), []]

    def defer(
        self, kernel: Kernel, items: int, *arguments: Any, work: int = 0, multiply_adds: int = 0, turn: int = 0
    ) -> None:
        """Like `across`, but left until `run_deferred`, where all such calls share one barrier.

        Calls of one item with the same `turn` go to the same shard, in order.
        """
        self._deferred.append(Call(kernel, arguments, items, 1, work, multiply_adds, self.layer, turn))

    def run_deferred(self, *, is_final: bool = True) -> None:
        """Unless it `is_final`, the parameters' gradients may get more terms, and are not added up yet."""
        if is_final:
            self._deferred, self._summing = self._deferred + self._summing, []
        if self._deferred or is_final:
            self._sections[-1].steps += [self._deferred, []]
        self._deferred = []

    def new_section(self, work: int) -> None:
        """Put the calls that follow into another program, which may use the tensors of this one."""
        self._sections.append(_Section(work))
        if self.borrows_weights:  # another plan may have packed other weights in the meantime
            self._packed.clear()

    # Linking

    def link(self, *, packs_separately: bool = False, joins: Sequence[Sequence[int]] | None = None) -> list[Program]:
        """One program for each section. With `packs_separately`, one that packs the weights comes before each.

        With `joins`, each program is instead those that one entry lists, in a row.
        """
        scripts: list[tuple[int, list[Stage | HostCall]]] = []
        for section in self._sections:
            if packs_separately:
                scripts.append((section.work, self._schedule([*section.preparing])))
            *early, last = [calls for calls in section.preparing if calls and not packs_separately] or [[]]
            opening = [*early, last + section.clearing]
            scripts.append((section.work, self._schedule([*opening, *section.steps])))
        stages = [step for _, steps in scripts for step in steps if isinstance(step, Stage)]
        if joins is not None:
            scripts = [
                (max(scripts[i][0] for i in join), [step for i in join for step in scripts[i][1]]) for join in joins
            ]
        programs, workspace_bytes = self.device.link(stages, scripts, self)
        self.nbytes += workspace_bytes
        return programs

    def _schedule(self, steps: list[list[Call] | HostCall]) -> list[Stage | HostCall]:
        return [self._stage(step) if isinstance(step, list) else step for step in steps if step]

    def _stage(self, calls: list[Call]) -> Stage:
        chains, shards = group_into_chains(calls, self.share), self.shards
        if chains[0].items != WHOLE_BATCH:
            work = sum(call.work + call.multiply_adds for call in calls)
            shards = self.shards_for(work)
            for call in calls:
                if call.fewest_items > 1:
                    shards = min(shards, _shards_within(self.threads_for(work), call.items // call.fewest_items))
            if any(isinstance(operand, PerShard) for call in calls for operand in call.operands()):
                shards = min(shards, self.shards)
            if not any(call.turn for call in calls):  # an empty shard would still be claimed and counted
                shards = min(shards, max(1, *(call.items for call in calls)))
        return Stage(chains, shards)
