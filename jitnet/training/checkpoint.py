"""The file from which an interrupted `fit` goes on."""

import contextlib
import hashlib
import os
import signal
import threading
import time
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from jitnet.core import checks
from jitnet.core.errors import ArgumentError, FileFormatError
from jitnet.core.ranks import Ranks
from jitnet.networks.loading import damage_explained, take_weights
from jitnet.networks.network import Network
from jitnet.storage.archive import read_archive, write_archive
from jitnet.storage.files import PathLike, remove_drafts
from jitnet.training.optim import saving
from jitnet.training.optim.base import Optimizer
from jitnet.training.sources import Arrays, Source

_LEAST_SECONDS = 1.0
_SECONDS_FOR_EACH_SAVING = 50
_ROWS_COMPARED = 64
_VALUES_AT_A_TIME = 1 << 16


def fingerprint(training: Source) -> dict[str, Any]:
    """What ranks must share, and a run needs to go on. It is quick, as it looks at only some of the values."""
    if not isinstance(training, Arrays):
        return {"the number of batches": training.batch_count}
    samples = training.samples
    digest = hashlib.sha256(training.samples.rows.astype("<i8").tobytes())
    for matrix in (*samples.inputs, *(targets.values for targets in samples.every_target)):
        digest.update(matrix[:: max(1, len(matrix) // _ROWS_COMPARED)].astype("<f4").tobytes())
    return {
        "the batch size": training.batch,
        "the number of samples": training.sample_count,
        "the data or its split": digest.hexdigest()[:16],
    }


def checksums(training: Source, validation: Source | None, dtype: np.dtype) -> dict[str, str]:
    """Of all the values, as the network takes them. An iterable's batches cannot be known beforehand."""
    found: dict[str, str] = {}
    for part, source in (("training", training), ("validation", validation)):
        if isinstance(source, Arrays):
            samples = source.samples
            if source is not training and isinstance(training, Arrays) and samples.inputs is training.samples.inputs:
                continue  # rows that are held out of the same arrays
            kinds = {
                "inputs": [*samples.inputs, *(spans.lengths for spans in samples.spans if spans)],
                "targets": [targets.values for targets in samples.every_target if targets.values.size],
                "weights": [targets.weights for targets in samples.targets if targets.weights is not None],
            }
            found |= {f"the {part} {kind}": _checksum(arrays, dtype) for kind, arrays in kinds.items()}
    return found


def _checksum(arrays: Sequence[np.ndarray], dtype: np.dtype) -> str:
    checksum = 0
    for array in arrays:
        rows = max(1, _VALUES_AT_A_TIME * len(array) // array.size)
        for start in range(0, len(array), rows):
            with np.errstate(over="ignore"):  # padding may hold anything
                checksum = zlib.crc32(np.ascontiguousarray(array[start : start + rows], dtype).data, checksum)
    return f"{checksum:08x}"


def _packed(value: Any, arrays: dict[str, np.ndarray]) -> Any:
    """Nested values as JSON can hold them, with their arrays moved out."""
    if isinstance(value, np.ndarray):
        arrays[key := f"@progress/{len(arrays)}"] = value
        return {"@array": key}
    if isinstance(value, Mapping):
        return {key: _packed(member, arrays) for key, member in value.items()}
    if isinstance(value, list | tuple):
        return [_packed(member, arrays) for member in value]
    return value.item() if isinstance(value, np.generic) else value


def _unpacked(value: Any, arrays: Mapping[str, np.ndarray]) -> Any:
    if isinstance(value, dict):
        return (
            arrays[value["@array"]]
            if "@array" in value
            else {key: _unpacked(each, arrays) for key, each in value.items()}
        )
    return [_unpacked(member, arrays) for member in value] if isinstance(value, list) else value


class Checkpoint:
    """Saves at most once a second, and spends at most a fiftieth of the time on it."""

    def __init__(self, path: PathLike, resume: bool, ranks: Ranks) -> None:
        self.path, self._next_time, self.signal, self._ranks = path, 0.0, 0, ranks
        self._saved = ranks.on_first(lambda: read_archive(path) if resume and Path(path).exists() else None)
        if self._saved and "progress" not in self._saved[1]:
            raise FileFormatError(f"{path} holds a network, but is not a checkpoint.")
        self.identity: dict[str, Any] = {}
        self.checksums: dict[str, str] = {}
        if ranks.rank == 0:
            remove_drafts(path)

    def saved_seed(self, otherwise: int) -> int:
        with damage_explained(self.path):
            return checks.integer("seed", self._saved[1]["identity"]["seed"], 0) if self._saved else otherwise

    def restore(self, net: Network, optimizer: Optimizer) -> dict[str, Any] | None:
        """Returns the progress that was saved, or None if there is nothing to resume."""
        if self._saved is None:
            return None
        (arrays, contents), self._saved = self._saved, None
        for what, now in self.identity.items():
            if now != (then := contents["identity"].get(what)):
                raise ArgumentError(f"Cannot resume from {self.path}: {what} has changed, from {then} to {now}.")
        with damage_explained(self.path):
            shared = self.checksums.keys() & contents["checksums"].keys()  # batches from an iterable have none
        for what, now in self.checksums.items():
            if what in shared and now != contents["checksums"][what]:
                raise ArgumentError(f"Cannot resume from {self.path}: {what} have changed.")
        with damage_explained(self.path):
            take_weights(net, arrays, contents)
            saving.restore_optimizer(optimizer, net, arrays, contents["optimizer"])
            return {**_unpacked(contents["progress"], arrays)}

    def save_if_due(self, net: Network, optimizer: Optimizer, progress: Callable[[], Any], *, is_last: bool) -> None:
        """And then act on a signal that has been held back, on any rank."""
        heard, is_due = zip(*self._ranks.gather((self.signal, time.monotonic() >= self._next_time)), strict=True)
        if is_last or any(heard) or is_due[0]:
            self._ranks.on_first(lambda: self._save(net, optimizer, progress()))
        if any(heard):
            self.signal = max(heard)
            self._act_on_signal()

    def _save(self, net: Network, optimizer: Optimizer, progress: Mapping[str, Any]) -> None:
        began = time.monotonic()
        arrays, state = saving.optimizer_state(optimizer, net)
        contents = {
            "identity": self.identity,
            "checksums": self.checksums,
            "optimizer": state,
            "progress": _packed(progress, arrays),
        }
        write_archive(self.path, net.state_dict() | arrays, net._description() | contents)
        self._next_time = time.monotonic() + max(_LEAST_SECONDS, _SECONDS_FOR_EACH_SAVING * (time.monotonic() - began))

    def _act_on_signal(self) -> None:
        if self.signal:
            raise KeyboardInterrupt if self.signal == signal.SIGINT else SystemExit(128 + self.signal)

    @contextlib.contextmanager
    def holding_signals(self, *, says: bool) -> Iterator[None]:
        """Ctrl-C, SIGTERM and SIGHUP wait for the next save, unless they come twice or the program handles them."""

        def hold(number: int, _: object) -> None:
            self._act_on_signal()
            self.signal = number
            # Not through sys.stderr, which the signal may have interrupted. Ctrl-C also ends a `tee` that reads it.
            with contextlib.suppress(OSError):
                if says:
                    os.write(2, b"\nStopping once this step is done and saved. Press Ctrl-C again to stop at once.\n")

        usual = {signal.SIGINT: signal.default_int_handler, signal.SIGTERM: signal.SIG_DFL}
        usual |= {signal.SIGHUP: signal.SIG_DFL} if hasattr(signal, "SIGHUP") else {}
        with contextlib.ExitStack() as stack:
            for number, handler in usual.items():
                if threading.current_thread() is threading.main_thread() and signal.getsignal(number) is handler:
                    stack.callback(signal.signal, number, signal.signal(number, hold))
            yield
        self._act_on_signal()
