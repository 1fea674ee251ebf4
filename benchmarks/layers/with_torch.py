"""PyTorch's side of `jitnet bench layers`: each memory layout, and each implementation of an optimizer."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from jitnet.benchmarks.harness import torch_models
from jitnet.benchmarks.harness.turns import microseconds
from jitnet.benchmarks.layers.catalogue import Piece

from jitnet.networks.internals import internals_of
from jitnet.networks.network import Network
from jitnet.training.optim.base import OPTIMIZERS

Parts = dict[str, Callable[[], object]]


class Engine:
    device = "cpu"

    def load(self, piece: Piece) -> dict[str, list[np.ndarray]]:
        if self.device == "cuda" and not torch.cuda.is_available():
            return {}
        torch.set_flush_denormal(True)
        torch.backends.cudnn.allow_tf32 = False  # only for the results that are compared
        self.variants: dict[str, Parts] = {}
        net = piece.network()
        return self._load_optimizer(piece, net) if piece.optimizer else self._load_layer(piece, net)

    def _load_optimizer(self, piece: Piece, net: Network) -> dict[str, list[np.ndarray]]:
        options = dict(piece.optimizer or {})
        before = list(net.state_dict().values())
        results = {}
        cls = getattr(torch.optim, OPTIMIZERS[options.pop("type")].__name__)
        if cls is torch.optim.Muon:  # it takes only matrices, and rounds them to bfloat16, so the results would differ
            return {}
        variants = {"loop": {"foreach": False}, "foreach": {"foreach": True}, "fused": {"fused": True}}
        for variant, choice in variants.items():
            if choice.keys() <= inspect.signature(cls).parameters.keys():
                parameters = [torch.tensor(value, device=self.device, requires_grad=True) for value in before]
                for parameter in parameters:
                    parameter.grad = parameter.detach().clone()
                optimizer = cls(parameters, **options, **choice)
                optimizer.step()
                self.variants[variant] = {"forward_us": optimizer.step}
                results[variant] = [
                    new.detach().cpu().numpy() - old for new, old in zip(parameters, before, strict=True)
                ]
        return results

    def _load_layer(self, piece: Piece, net: Network) -> dict[str, list[np.ndarray]]:
        shape, results = piece.shape[1:], {}
        moves = torch_models.is_channels_first(net[0], shape)
        inputs, dy = piece.arrays(net)
        for variant, layout in torch_models.layouts(len(piece.shape) if moves else 0).items():
            module = torch_models.equivalent(net[-1], shape)
            if module is None:
                return {}
            torch_models.load_weights(module, {key[2:]: value for key, value in net.state_dict().items()})
            module = module.to(self.device, memory_format=layout)
            forward = (lambda *xs, join=module: join(*map(torch.relu, xs))) if piece.rectifies_inputs else module

            def convert(array: np.ndarray, layout: Any = layout) -> torch.Tensor:
                tensor = torch.from_numpy(array)
                tensor = torch_models.in_layout(tensor.movedim(-1, 1), layout) if moves and array.ndim > 2 else tensor
                return tensor.to(self.device)

            given = [
                convert(x).long() if internals_of(net).index_limits[0] else convert(x).requires_grad_() for x in inputs
            ]
            y = forward(*given)
            wanted = [x for x in (*given, *module.parameters()) if x.requires_grad]
            backward = functools.partial(torch.autograd.grad, y, wanted, convert(dy), retain_graph=True)
            self.variants[variant] = {"forward_us": functools.partial(forward, *given), "backward_us": backward}
            gradients = list(backward())
            arrays = [
                y,
                *(torch.zeros(x.shape) if internals_of(net).index_limits[0] else gradients.pop(0) for x in given),
            ]
            arrays = [each.movedim(1, -1) if moves else each for each in arrays]
            results[variant] = [each.detach().cpu().numpy() for each in (*arrays, *gradients)]
        return results

    def time(self, variant: str) -> dict[str, float]:
        torch.backends.cudnn.allow_tf32 = True

        def finished(part: Callable[[], object]) -> Callable[[], object]:
            return part if self.device == "cpu" else lambda: (part(), torch.cuda.synchronize())

        return {name: microseconds(finished(part)) for name, part in self.variants[variant].items()}
