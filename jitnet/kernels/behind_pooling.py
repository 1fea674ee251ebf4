"""A convolution's backward pass behind max pooling, where at most one gradient in each window is not zero.

Both gradients are sums of a few scaled windows. A window is cut into *pieces*: cells that lie side by side in x, filled
up to whole vectors. One call of a routine keeps the sums of a few pieces in registers. A table of such passes has (the
routine, its first piece, where that begins in a row of the packed weights).
"""

from typing import Any, NamedTuple

from numpy import ndarray

from jitnet.core.compile import kernel
from jitnet.core.entry import Here
from jitnet.kernels import emit
from jitnet.kernels.emit import I64
from jitnet.kernels.routine import Routine, call_routine
from jitnet.kernels.vector import bits_where, lanes, load_first, load_indices, splat_index

MOST_VECTORS, MOST_PIECES = 12, 5  # that fit the registers
WORD_BITS = 64


class _PieceSums(Routine):
    def add_scaled(self, factor: Any, places: list[Any], sums: list[Any]) -> list[Any]:
        factor = emit.splat(self.builder, factor, self.lanes)
        pairs = zip(places, sums, strict=True)
        return [self.multiply_add(factor, emit.load(self.builder, place, self.vector), total) for place, total in pairs]

    def add_into(self, places: list[Any], sums: list[Any]) -> None:
        for place, total in zip(places, sums, strict=True):
            emit.store(self.builder, place, self.builder.fadd(total, emit.load(self.builder, place, self.vector)))

    def vectors_from(self, starts: list[Any], offset: Any, count: int) -> list[Any]:
        return [self.at(self.at(start, offset), j * self.lanes) for start in starts for j in range(count)]


class WeightSums(_PieceSums):
    """For each filter f:  dw[f] += sum over i < counts[f] of  values[f, i] × the pieces at x[origins[f, i]]"""

    pointers, integers = "dtdttd", 3

    def write(self, pieces: int, vectors: int) -> None:  # type: ignore[override]
        builder, size = self.builder, pieces * vectors
        x, offsets, values, origins, counts, dw, filters, stride, row_length = builder.function.args
        starts = [self.at(x, self.look_up(offsets, piece)) for piece in range(pieces)]

        def add_entry(entry: Any, sums: list[Any]) -> list[Any]:
            places = self.vectors_from(starts, self.look_up(origins, entry), vectors)
            return self.add_scaled(self.look_up(values, entry), places, sums)

        def one_filter(f: Any, _: Any) -> None:
            first = builder.mul(f, stride)
            sums = self.loop(
                first, builder.add(first, self.look_up(counts, f)), 1, [self.vector(None)] * size, add_entry
            )
            self.add_into(self.vectors_from([dw], builder.mul(f, row_length), size), sums)

        self.loop(I64(0), filters, 1, [], one_filter)


class InputSums(_PieceSums):
    """For each place (origin, row of dy, row of bits):  the pieces of dx += sum over set bits f of  dy[f] × w[f]"""

    pointers, integers = "dtttdd", 3

    def write(self, pieces: int, vectors: int) -> None:  # type: ignore[override]
        builder = self.builder
        dx, offsets, places, bits, dy, weights, count, words, row_length = builder.function.args

        def one_place(index: Any, _: Any) -> None:
            origin, row, first_word = (self.look_up(self.at(places, builder.mul(index, I64(3))), j) for j in range(3))

            def one_word(word: Any, sums: list[Any]) -> list[Any]:
                mask = self.look_up(bits, builder.add(first_word, word))
                first = builder.mul(word, I64(WORD_BITS))

                def one_filter(_: Any, carried: list[Any]) -> list[Any]:
                    left, *sums = carried
                    f = builder.add(first, builder.cttz(left, emit.TRUE))
                    factors = self.vectors_from([weights], builder.mul(f, row_length), len(sums))
                    sums = self.add_scaled(self.look_up(dy, builder.add(row, f)), factors, sums)
                    return [builder.and_(left, builder.sub(left, I64(1))), *sums]

                return self.loop(I64(0), builder.ctpop(mask), 1, [mask, *sums], one_filter)[1:]

            sums = self.loop(I64(0), words, 1, [self.vector(None)] * pieces * vectors, one_word)
            starts = [self.at(dx, self.look_up(offsets, piece)) for piece in range(pieces)]
            self.add_into(self.vectors_from(starts, origin, vectors), sums)

        self.loop(I64(0), count, 1, [], one_place)


class Pieces(NamedTuple):
    offsets: ndarray  # in a window
    passes: ndarray


class Lists(NamedTuple):
    """Scratch for `WeightSums`."""

    values: ndarray
    origins: ndarray
    counts: ndarray


@kernel
def add_weight_gradient(
    x: ndarray,
    dy: ndarray,
    winners: ndarray,
    origins: ndarray,
    taps: ndarray,
    pieces: Pieces,
    lists: Lists,
    dw: ndarray,
) -> None:
    """`origins` has the first cell of each pooling window, in all the samples, and `taps` the others from there."""
    (filters, stride), total = lists.values.shape, dy.size // len(dw)
    for first in range(0, total, stride):
        for f in range(filters):
            entry = f * stride
            for window in range(first, min(first + stride, total)):
                # Written in any case and kept only if it counts: a branch here would be mispredicted half the time.
                lists.values.flat[entry] = value = dy.flat[window * filters + f]
                lists.origins.flat[entry] = origins.flat[window] + taps.flat[winners.flat[window * filters + f]]
                entry += value != 0
            lists.counts[f] = entry - f * stride
        for routine, piece, column in pieces.passes:
            listed = (lists.values, 0), (lists.origins, 0), (lists.counts, 0)
            places = ((x, 0), (pieces.offsets, piece), listed[0], listed[1], listed[2], (dw, column))
            call_routine(routine, places, (filters, stride, dw.shape[1]))


@kernel
def add_input_gradient(
    dy: ndarray, winners: ndarray, bits: ndarray, places: ndarray, pieces: Pieces, packed: ndarray, dx: ndarray
) -> None:
    """`bits` (windows, cells, words) is scratch: for each cell of a pooling window, the filters for which it counts."""
    (windows, cells, words), (filters, row_length) = bits.shape, packed.shape
    for sample in range(len(dy)):
        for w in range(windows):
            row = (sample * windows + w) * filters
            for cell in range(cells):
                for word in range(words):
                    mask = 0
                    for f in range(word * WORD_BITS, min((word + 1) * WORD_BITS, filters), lanes(dy)):
                        values = load_first(dy, row + f, filters - f)
                        won = load_indices(dy, winners, row + f, filters - f)
                        mask |= bits_where(won, splat_index(dy, cell), values) << (f & (WORD_BITS - 1))
                    bits.flat[(w * cells + cell) * words + word] = mask
        for routine, piece, column in pieces.passes:
            own = (dx, sample * dx.shape[1]), (dy, sample * dy.shape[1])
            given = (own[0], (pieces.offsets, piece), (places, 0), (bits, 0), own[1], (packed, column))
            call_routine(routine, given, (len(places), words, row_length))


@kernel
def pack(here: Here, weight: ndarray, places: ndarray, packed: ndarray) -> None:
    """Rows `start` to `stop` of weight (depth, filters) become the columns `places` of packed (filters, pieces)."""
    for k in range(here.start, here.stop):
        for f in range(len(packed)):
            packed.flat[f * packed.shape[1] + places[k]] = weight[k, f]


@kernel
def unpack_sums(here: Here, shard_sums: ndarray, places: ndarray, row_length: int, dw: ndarray) -> None:
    """Columns `start` to `stop` of dw (depth, filters), from the shards' sums in the packed layout."""
    for f in range(here.start, here.stop):
        total = shard_sums[0, f * row_length : (f + 1) * row_length]
        for shard in range(1, len(shard_sums)):
            for i in range(row_length):
                total[i] += shard_sums.flat[shard * shard_sums.shape[1] + f * row_length + i]
        for k in range(len(dw)):
            dw[k, f] = total.flat[places[k]]
