"""`from_torch` knows only the inputs' shapes. This finds the layouts and the types in which the module takes them."""

import functools
import itertools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from jitnet.core.checks import Shape
from jitnet.core.errors import ConversionError
from jitnet.interop.pytorch.checking import Probe
from jitnet.interop.pytorch.conversion import Conversion, Layout, best_of, may_take_time_first
from jitnet.interop.pytorch.ranges import excluded_sizes
from jitnet.interop.pytorch.reading import Reading, Subject, read
from jitnet.interop.pytorch.side_effects import refuse_side_effects
from jitnet.networks.internals import internals_of

_READ_BATCH, _CHECKED_BATCH = 3, 4
_LENGTHS = (16, 64, 4, 512)  # of sequences of any length, tried in turn
_MOST_GUESSES = 200


def _examples(
    layouts: Sequence[Layout],
    types: Sequence[Any],
    batch: int,
    steps: int,
    limits: Sequence[int | None] = (),
    seed: int = 0,
) -> list[Tensor]:
    generator, tensors = torch.Generator().manual_seed(seed), []
    for layout, kind, limit in itertools.zip_longest(layouts, types, limits):
        size = [(batch, *layout.shape)[own] or steps for own in layout.order]
        if kind.is_floating_point:
            tensors.append(torch.randn(size, generator=generator).to(kind))
        else:
            tensors.append(torch.randint(limit or 2, size, generator=generator).to(kind))
    return tensors


def _failure(subject: Subject, inputs: Sequence[Tensor]) -> Exception | None:
    try:
        with torch.no_grad(), torch.random.fork_rng([]):
            subject(*inputs)
    except Exception as error:  # whatever the module's own code raises
        return error
    return None


def _layouts(subject: Subject, shapes: Sequence[Shape]) -> list[tuple[Layout, ...]]:
    """Those in which all inputs are alike come first."""
    kinds = [Layout.plain, Layout.channels_first, *[Layout.time_first] * may_take_time_first(subject)]
    choices = [[Layout.channels_first, *kinds] if len(shape) > 2 else kinds for shape in shapes]
    mixed = itertools.islice(itertools.product(*choices), _MOST_GUESSES)
    ways = [[own[0] for own in choices], *([kind] * len(shapes) for kind in kinds), *mixed]
    return list(dict.fromkeys(tuple(kind(shape) for kind, shape in zip(way, shapes, strict=True)) for way in ways))


def _guesses(subject: Subject, shapes: Sequence[Shape], types: Sequence[Any]) -> list[tuple[Any, ...]]:
    """The layouts that the module runs on, each with its types and a length."""
    real = next((each.dtype for each in subject.parameters() if each.is_floating_point()), torch.float32)
    choices = [[kind] if kind else [real, torch.int64, torch.bool] for kind in types]
    found, errors = [], []
    for steps in _LENGTHS[: None if any(None in shape for shape in shapes) else 1]:
        for layouts in _layouts(subject, shapes):
            for kinds in itertools.islice(itertools.product(*choices), _MOST_GUESSES):
                if not (error := _failure(subject, _examples(layouts, kinds, _READ_BATCH, steps))):
                    found.append((layouts, kinds, steps))
                    break
                errors.append(error)
        if found:  # what can be an image is taken as one
            is_image = [
                len(shape) > 2 and Layout.channels_first(shape) == each
                for shape, each in zip(shapes, found[0][0], strict=True)
            ]
            return [
                each
                for each in found
                if all(each[0][place] == found[0][0][place] for place in range(len(shapes)) if is_image[place])
            ]
    raise ConversionError(
        f"The module fails on inputs of that shape: {str(errors[0]).rstrip('.')}. Is input_shape that of one sample, "
        "channels last?"
    ) from errors[0]


def convert(subject: Subject, shapes: Sequence[Shape], types: Sequence[Any], options: dict[str, Any]) -> Conversion:
    flags = {each: each.training for each in subject.module.modules()}

    every_reading: dict[tuple[Layout, ...], list[Reading]] = {}

    def train() -> None:
        """A part that was set to evaluation in a module that trains stays so."""
        subject.module.train()
        for each, flag in flags.items() if flags[subject.module] else ():
            each.training = flag

    def attempt(layouts: tuple[Layout, ...], kinds: Sequence[Any], steps: int) -> Conversion:
        examples, readings = _examples(layouts, kinds, _READ_BATCH, steps), []
        for enter in (train, subject.module.eval):
            enter()
            readings.append(read(subject, examples, [each.free_axes for each in layouts]))
        every_reading[layouts] = readings
        is_same = readings[0].outline(in_training=True) == readings[1].outline(in_training=False)
        return Conversion(subject, layouts, readings[: 2 - is_same], (subject.module.eval, train), options)

    subject.module.eval()
    guesses = _guesses(subject, shapes, types)
    for enter in (subject.module.eval, train):
        enter()
        layouts, kinds, steps = guesses[0]
        refuse_side_effects(subject, [_examples(layouts, kinds, _READ_BATCH, steps, seed=seed) for seed in (0, 1)])
    best = best_of([functools.partial(attempt, *guess) for guess in guesses])
    if unused := sorted(set(range(len(shapes))) - set(best.used_inputs)):
        raise ConversionError(f"No output of the module depends on input {unused[0]}. Leave it out.")
    layouts, kinds, steps = next(guess for guess in guesses if guess[0] == best.layouts)
    subject.module.eval()
    inputs = functools.partial(_examples, layouts, kinds, limits=internals_of(best.net).index_limits)
    checked_steps = steps if _failure(subject, inputs(_CHECKED_BATCH, steps - 1)) else steps - 1
    batches, lengths = excluded_sizes(every_reading[layouts], [each.free_axes for each in layouts], _READ_BATCH, steps)
    probes = [Probe(f"a batch of {batch:,}", inputs(batch, steps)) for batch in batches]
    probes += [Probe(f"a length of {length:,}", inputs(2, length)) for length in lengths]
    best.check(subject, inputs(_CHECKED_BATCH, checked_steps), probes)
    return best
