"""The processes that train one network together over MPI. `ALONE` stands for a process by itself."""

import atexit
import contextlib
import functools
import os
import sys
import time
import traceback
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import numpy as np

from jitnet.core import threads
from jitnet.core.errors import ArgumentError, ArgumentTypeError, DataError, JitnetError, StateError
from jitnet.core.extras import require

T = TypeVar("T")
_PATIENCE_SECONDS = 3.0  # for the other ranks to meet the same error


class Ranks:
    """All ranks must call the same methods in the same order."""

    rank, size = 0, 1
    comm: Any = None

    def gather(self, value: T) -> list[T]:
        """Every rank's value, in the order of the ranks."""
        return [value]

    def add_up(self, array: np.ndarray) -> None:
        """Replace the array with the sum of all the ranks' own."""

    def take_from_first(self, array: np.ndarray) -> None:
        """Replace the array with that of rank 0."""

    def on_first(self, function: Callable[[], T]) -> T:
        """Call it on rank 0 only. Every rank gets its result, or its error."""
        return function()

    def vouch_for(self, array: np.ndarray, check: Callable[[np.ndarray], None]) -> bool:
        """Whether each rank's share of the rows passes. If not, check the whole, so that all raise the same error."""
        return False

    def ending_together(self) -> contextlib.AbstractContextManager[None]:
        """An error in the block is raised if all ranks have one. Otherwise it ends the job, lest that hang."""
        return contextlib.nullcontext()

    def share(self, count: int) -> slice:
        """This rank's part of `count` things. Rank 0 is the last to go without."""
        return slice(-(-count * self.rank // self.size), -(-count * (self.rank + 1) // self.size))

    def require_same(self, facts: dict[str, Any]) -> None:
        for rank, other in enumerate(everyone := self.gather(facts)):
            for what, first in everyone[0].items():
                if other.get(what) != first:
                    raise ArgumentError(
                        f"Every rank must be given the same network, data and options, but {what} is {first} on rank 0 "
                        f"and {other.get(what)} on rank {rank}."
                    )


ALONE = Ranks()


class _OverMpi(Ranks):
    def __init__(self, comm: Any, mpi: Any) -> None:
        self.comm = comm
        self.rank = comm.Get_rank()
        self.size = comm.Get_size()
        self._mpi = mpi
        # Apart from the sums in which other ranks may be waiting
        self._for_errors, self._for_roll_calls = comm.Dup(), comm.Dup()
        self._first_gone = np.zeros(1, np.int64)
        host = comm.Split_type(mpi.COMM_TYPE_SHARED)
        cores = threads.usable_cores()
        threads.share_cores(sum(bool(cores & others) for others in host.allgather(cores)))
        host.Free()
        if not isinstance(sys.excepthook, _Aborting):
            sys.excepthook = _Aborting(sys.excepthook, mpi.COMM_WORLD)  # the program may free `comm`

    def gather(self, value: T) -> list[T]:
        return self.comm.allgather(value)

    def add_up(self, array: np.ndarray) -> None:
        self.comm.Allreduce(self._mpi.IN_PLACE, array)

    def take_from_first(self, array: np.ndarray) -> None:
        self.comm.Bcast(array)

    def on_first(self, function: Callable[[], T]) -> T:
        try:
            outcome = function() if self.rank == 0 else None
        except JitnetError as error:
            outcome = error  # type: ignore[assignment]
        if isinstance(outcome := self.comm.bcast(outcome), JitnetError):
            raise outcome
        return outcome

    def vouch_for(self, array: np.ndarray, check: Callable[[np.ndarray], None]) -> bool:
        is_sound = True
        try:
            if len(share := array[self.share(len(array))]):
                check(share)
        except DataError:
            is_sound = False
        return all(self.gather(is_sound))

    def answer_roll_call(self, is_leaving: bool) -> Any:
        """Returns MPI's request. Each rank answers at the start of each call, and when its process ends."""
        self._first_gone[0] = self.rank if is_leaving else self.size
        return self._for_roll_calls.Iallreduce(self._mpi.IN_PLACE, self._first_gone, self._mpi.MIN)

    def close(self) -> None:
        self._for_errors.free()
        self._for_roll_calls.free()

    @contextlib.contextmanager
    def ending_together(self) -> Iterator[None]:
        try:
            # Also so that a mistake in the arguments reaches all at about the same time
            self.answer_roll_call(is_leaving=False).Wait()
            if (gone := self._first_gone[0]) < self.size:
                _abort(self.comm, f"Rank {gone} of {self.size} has ended while others train, which ends them all.")
            yield
        except BaseException as error:
            everyone = self._for_errors.Ibarrier()
            deadline = time.monotonic() + _PATIENCE_SECONDS
            while not everyone.Test():
                if time.monotonic() > deadline:
                    reason = str(error) if isinstance(error, JitnetError) else traceback.format_exc()
                    _abort(self.comm, f"Rank {self.rank} of {self.size} failed, which ends them all: {reason}")
                time.sleep(0.001)
            raise


def _abort(comm: Any, message: str) -> None:
    print(message, file=sys.stderr, flush=True)
    time.sleep(0.2)  # for mpiexec to pass that on
    comm.Abort(1)


class _Aborting:
    """For an error that nothing catches. Python would wait in MPI_Finalize for ranks that wait for this one."""

    def __init__(self, report: Callable[..., Any], comm: Any) -> None:
        self._report, self._comm = report, comm

    def __call__(self, *error: Any) -> None:
        self._report(*error)
        _abort(self._comm, f"Rank {self._comm.Get_rank()} failed, which ends them all.")


class _InUse:
    """One `Ranks` for each communicator, kept as its attribute, so that MPI tells when that is freed."""

    def __init__(self, mpi: Any) -> None:
        self._mpi, self._open = mpi, list[_OverMpi]()
        self._key = mpi.Comm.Create_keyval(delete_fn=self._close)
        # `python -m mpi4py` ends the job after a failed exit by itself, and a wait here could keep it from that.
        if "mpi4py.run" not in sys.modules:
            # MPI.Finalize deletes this attribute first. At exit, Python has gone before MPI is finalized.
            self._end_key = mpi.Comm.Create_keyval(delete_fn=self._leave)
            mpi.COMM_SELF.Set_attr(self._end_key, True)
            atexit.register(self._at_exit)

    def ranks_of(self, comm: Any) -> Ranks:
        if comm.Get_attr(self._key) is None:
            self._open.append(_OverMpi(comm, self._mpi))
            comm.Set_attr(self._key, self._open[-1])
        return comm.Get_attr(self._key)

    def _close(self, _comm: Any, _key: int, ranks: _OverMpi) -> None:
        self._open.remove(ranks)
        ranks.close()

    def _at_exit(self) -> None:
        if not self._mpi.Is_finalized():
            self._mpi.COMM_SELF.Delete_attr(self._end_key)

    def _leave(self, *_: Any) -> None:
        self._mpi.Request.Waitall([ranks.answer_roll_call(is_leaving=True) for ranks in self._open])


_in_use = functools.cache(_InUse)


def ranks_of(comm: Any) -> Ranks:
    if comm is None:
        return ALONE
    require("mpi4py", "mpi", "Training over MPI")
    from mpi4py import MPI

    if not isinstance(comm, MPI.Intracomm):
        raise ArgumentTypeError(f"comm must be a communicator of mpi4py, such as MPI.COMM_WORLD, got {comm!r}.")
    return _in_use(MPI).ranks_of(comm) if comm.Get_size() > 1 else ALONE


def launched_ranks() -> Ranks:
    """Those that mpiexec or srun started with this process."""
    names = ("PMI_SIZE", "OMPI_COMM_WORLD_SIZE", *(["SLURM_STEP_NUM_TASKS"] if "PMIX_RANK" in os.environ else []))
    launched = max(int(os.environ.get(name, 1)) for name in names)
    if launched == 1:
        return ALONE
    require("mpi4py", "mpi", f"Training on {launched} ranks")
    from mpi4py import MPI

    if MPI.COMM_WORLD.Get_size() != launched:
        raise StateError(
            f"{launched} ranks were started, but MPI sees {MPI.COMM_WORLD.Get_size()}. Use the mpiexec of the MPI "
            "library that mpi4py loads."
        )
    return ranks_of(MPI.COMM_WORLD)
