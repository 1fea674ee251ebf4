"""A 3 × 3 convolution as a grouped one on Winograd's terms (see `kernels.winograd`)."""

import math
from typing import Any

import numpy as np

from jitnet.core.checks import Shape
from jitnet.engine.memory import aligned_zeros
from jitnet.engine.operands import HERE, Tensor
from jitnet.engine.parameters import Parameter
from jitnet.engine.plan import Plan
from jitnet.engine.products import Convolution
from jitnet.engine.windows import Window, grid_offsets
from jitnet.kernels import copies, winograd

_FEWEST_CHANNELS = 32  # with fewer, making the terms costs what the products save
_FEWEST_PATCHES = 64  # in a batch, to pay for the filters' terms, which are 16 / 9 times as many
_SPARE = 16  # cells after each row of terms, whose length is often a power of two that the cache copes with badly


class _FilterTerms(Parameter):
    """Equal for one weight, so that all its plans share the packed copies."""

    def __init__(self, plan: Plan, weight: Parameter) -> None:
        channels, filters = weight.value.shape[2:]
        super().__init__((channels, 16 * filters), weight.initializer)
        self.source = weight
        self.value = plan.store.packed((weight, "terms"), self.shape)
        self.gradient = aligned_zeros(self.shape, plan.dtype)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _FilterTerms) and other.source is self.source

    def __hash__(self) -> int:
        return hash(self.source)


class Winograd(Convolution):
    @staticmethod
    def pays(plan: Plan, weight: Parameter, shape: Shape, window: Window, groups: int) -> bool:
        positions = window.positions(shape[:-1])
        is_plain = window.kernel == window.span == (3, 3) and window.stride == (1, 1) and groups == 1
        is_large = (
            min(weight.shape[:2]) >= _FEWEST_CHANNELS and plan.capacity * math.prod(positions) >= 4 * _FEWEST_PATCHES
        )
        return is_plain and is_large and not any(count % 2 for count in positions) and weight not in plan.shared

    def __init__(self, plan: Plan, weight: Parameter, shape: Shape, window: Window, groups: int) -> None:
        super().__init__(plan, weight, shape, window, groups)
        counts = [count // 2 for count in self.positions]
        self._in_input, self._in_output = (
            (grid_offsets(counts, (2, 2), size, width), size[1] * width, width)
            for size, width in [(self.padded_shape[:-1], self.channels), (self.positions, self.filters)]
        )
        terms = _FilterTerms(plan, weight)
        plan.prepare(winograd.filter_to_terms, self.channels, HERE, weight.value, terms.value, before_others=True)
        terms_shape = (math.prod(counts), 16 * self.channels + _SPARE)
        self._product = Convolution(plan, terms, terms_shape, Window.pointwise(1), 16, spare=_SPARE)
        self._output_terms: dict[Tensor, Tensor] = {}

    def gather(self, x: Tensor, bias: Parameter | None = None, rectify: bool = False) -> Tensor:
        sums, y = self._product.gather(self._terms_of_input(x)), self.plan.tensor(self.output_shape)
        offsets = bias.value if bias else np.zeros(0, self.plan.dtype)
        self._each(winograd.terms_to_output, sums, *self._in_output, offsets, 0.0 if rectify else -math.inf, y)
        return y

    def scatter(self, y: Tensor) -> Tensor:
        terms, x = self._product.scatter(self._terms_of_output(y)), self.plan.tensor(self.padded_shape)
        self._each(copies.clear, x)
        self._each(winograd.add_terms_to_input, terms, *self._in_input, x)
        return self.crop(x)

    def weight_gradient(self, x: Tensor, dy: Tensor) -> None:
        # The input's terms are made again: they are four times its size.
        self._product.weight_gradient(self._terms_of_input(x), self._terms_of_output(dy))
        gradients = self._product.weight.gradient, self.weight.gradient
        self.plan.defer(winograd.terms_to_filter, self.channels, HERE, *gradients, after_others=True)

    def _each(self, *call: Any) -> None:
        """In the product's own run, so that terms need memory for only a chunk of samples."""
        self.plan.each(*call, fewest_samples=self._product.fewest_samples)

    def _terms_of_input(self, x: Tensor) -> Tensor:
        terms = self.plan.tensor(self._product.shape)
        self._each(winograd.input_to_terms, self.pad(x), *self._in_input, terms)
        return terms

    def _terms_of_output(self, y: Tensor) -> Tensor:
        if y not in self._output_terms:
            self._output_terms[y] = self.plan.tensor(self._product.output_shape)
            self._each(winograd.output_to_terms, y, *self._in_output, self._output_terms[y])
        return self._output_terms[y]
