"""PyTorch's side of `jitnet bench train`: fused Adam, each memory layout, and no reading of the loss."""

import time

import numpy as np
import torch
from jitnet.benchmarks import torch_models
from jitnet.benchmarks.workloads import LEARNING_RATE, Workload
from torch import nn

from jitnet.layers.specs import as_layer


def _build(workload: Workload) -> nn.Module:
    modules, shape = [], workload.input_shape
    for layer in map(as_layer, workload.layers):
        module = torch_models.equivalent(layer, shape, after_channels_first=True)
        modules.append(nn.ReLU(inplace=True) if isinstance(module, nn.ReLU) else module)
        shape = layer.output_shape(shape)
    return nn.Sequential(*modules)


class Engine:
    def load(self, workload: Workload, weights: dict[str, np.ndarray], x: np.ndarray, y: np.ndarray) -> list[str]:
        torch.set_flush_denormal(True)
        self.batch, self.weights, self.y = workload.batch, weights, torch.from_numpy(y)
        inputs = torch.from_numpy(x).movedim(-1, 1) if x.ndim == 4 else torch.from_numpy(x)
        self.variants = {}
        for name, layout in torch_models.layouts(x.ndim).items():
            model = _build(workload).to(memory_format=layout)
            optimizer = torch.optim.Adam(model.parameters(), LEARNING_RATE, fused=True)
            self.variants[name] = model, optimizer, torch_models.in_layout(inputs, layout)
        return list(self.variants)

    def first_losses(self, variant: str, steps: int) -> list[float]:
        model, optimizer, _ = self.variants[variant]
        torch_models.load_weights(model, self.weights)
        optimizer.state.clear()
        return [self._step(variant, rows).item() for rows in torch.arange(steps * self.batch).split(self.batch)]

    def time_epochs(self, variant: str, epochs: int) -> float:
        torch_models.load_weights(self.variants[variant][0], self.weights)
        began = time.perf_counter()
        for _ in range(epochs):
            for rows in torch.randperm(len(self.y)).split(self.batch):
                self._step(variant, rows)
        return time.perf_counter() - began

    def _step(self, variant: str, rows: torch.Tensor) -> torch.Tensor:
        model, optimizer, x = self.variants[variant]
        optimizer.zero_grad()
        loss = nn.functional.cross_entropy(model(x[rows]), self.y[rows])
        loss.backward()
        optimizer.step()
        return loss
