"""PyTorch's side of `jitnet bench train`: fused Adam, each memory layout, and no reading of the loss."""

import time
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from jitnet.benchmarks.harness import torch_models
from jitnet.benchmarks.harness.workloads import LEARNING_RATE, Workload
from jitnet.benchmarks.written import in_torch
from jitnet.benchmarks.written.workloads import Written
from torch import nn

import jitnet as jn
from jitnet.layers.specs import as_layer


def build(workload: Workload) -> nn.Module:
    if isinstance(workload, Written):
        return getattr(in_torch, workload.model)(*workload.options)
    modules, shape = [], workload.input_shape
    for layer in map(as_layer, workload.layers):
        module = torch_models.equivalent(layer, shape, after_channels_first=True)
        modules.append(nn.ReLU(inplace=True) if isinstance(module, nn.ReLU) else module)
        shape = layer(jn.Input(shape)).shape
    return nn.Sequential(*modules)


def _optimizers(model: nn.Module, decay: float, graphed: bool) -> list[torch.optim.Optimizer]:
    tables = [each.weight for each in model.modules() if isinstance(each, nn.Embedding) and each.sparse]
    others = [each for each in model.parameters() if not any(each is table for table in tables)]
    dense = (torch.optim.AdamW if decay else torch.optim.Adam)(
        others, LEARNING_RATE, weight_decay=decay, fused=True, capturable=graphed
    )
    return [dense, torch.optim.SparseAdam(tables, LEARNING_RATE)] if tables else [dense]


def _channels_first(x: np.ndarray) -> torch.Tensor:
    return torch.from_numpy(x).movedim(-1, 1) if x.ndim == 4 else torch.from_numpy(x)


class Engine:
    device = "cpu"

    def load(
        self, workload: Workload, weights: dict[str, np.ndarray], x: np.ndarray, y: np.ndarray, also: Sequence[str] = ()
    ) -> list[str]:
        is_gpu = self.device == "cuda"
        if is_gpu and not torch.cuda.is_available():
            return []
        torch.set_flush_denormal(True)
        torch.backends.cudnn.benchmark = True
        self.batch = workload.batch
        self.weights = weights
        self.y = torch.from_numpy(y).to(self.device)
        self.variants = {}
        self.graphs = dict[str, Any]()
        self.losses = dict[str, Any]()
        if "compile" in also and getattr(workload, "model", "") in ("Pinn", "Sparse"):
            return []  # torch.compile has no second derivatives and no sparse gradients
        eager = {"": True, "CUDA graph": is_gpu, "bf16": "bf16" in also}
        manners = ["compile"] if "compile" in also else [name for name, is_wanted in eager.items() if is_wanted]
        layouts = list(torch_models.layouts(x.ndim).items())
        for name, layout in layouts[:1] if "accelerate" in also else layouts:  # as a script that was never tuned has it
            inputs = torch_models.in_layout(_channels_first(x), layout).to(self.device)
            for manner in manners:
                model = build(workload).to(self.device, memory_format=layout)
                model = jn.accelerate(model) if "accelerate" in also else model
                variant = f"{name}, {manner}".rstrip(", ")
                torch_models.load_weights(model, weights)
                graphed = manner == "CUDA graph"
                optimizers = _optimizers(model, workload.decay, graphed)
                self.variants[variant], self.losses[variant] = (model, optimizers, inputs), self._loss(model, manner)
                if graphed:
                    self._record(variant)
        return list(self.variants)

    def _loss(self, model: nn.Module, manner: str) -> Callable[..., torch.Tensor]:
        def loss(x: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
            if own := getattr(model, "loss", None):
                return own(x, y)
            return nn.functional.cross_entropy(model(x).flatten(0, -2), y.flatten())

        if manner == "bf16":
            return torch.autocast(self.device, torch.bfloat16)(loss)
        return torch.compile(loss, dynamic=False) if manner == "compile" else loss

    def _record(self, variant: str) -> None:
        rows = torch.arange(self.batch, device=self.device)
        graph = torch.cuda.CUDAGraph()
        side = torch.cuda.Stream()
        torch.cuda.synchronize()
        with torch.cuda.stream(side):
            for _ in range(3):
                self._step(variant, rows)
        torch.cuda.synchronize()
        self.variants[variant][0].zero_grad()
        with torch.cuda.graph(graph):
            loss = self._step(variant, rows)
        self.graphs[variant] = graph, rows, loss

    def first_losses(self, variant: str, steps: int) -> list[float]:
        model, optimizers, _ = self.variants[variant]
        torch_models.load_weights(model, self.weights)
        for state in (each for optimizer in optimizers for each in optimizer.state.values()):
            for key, value in state.items():
                state[key] = value.zero_() if torch.is_tensor(value) else 0  # in place, since a graph has the address
        return [
            self._step(variant, rows).item()
            for rows in torch.arange(steps * self.batch, device=self.device).split(self.batch)
        ]

    def time_epochs(self, variant: str, epochs: int) -> float:
        torch_models.load_weights(self.variants[variant][0], self.weights)
        torch_models.wait(self.device)
        began = time.perf_counter()
        for _ in range(epochs):
            self.train_on(variant)
        torch_models.wait(self.device)
        return time.perf_counter() - began

    def train_on(self, variant: str) -> None:
        for rows in torch.randperm(len(self.y), device=self.device).split(self.batch):
            self._step(variant, rows)

    def accuracy(self, variant: str, x: np.ndarray, y: np.ndarray) -> float:
        model = self.variants[variant][0].eval()
        with torch.inference_mode():
            classes = torch.cat([model(batch).argmax(1) for batch in _channels_first(x).split(self.batch)])
        model.train()
        return float(np.mean(classes.numpy() == y))

    def _step(self, variant: str, rows: torch.Tensor) -> torch.Tensor:
        if variant in self.graphs:
            graph, recorded_rows, loss = self.graphs[variant]
            recorded_rows.copy_(rows)
            graph.replay()
            return loss
        _, optimizers, x = self.variants[variant]
        for optimizer in optimizers:
            optimizer.zero_grad()
        loss = self.losses[variant](x[rows], self.y[rows])
        loss.backward()
        for optimizer in optimizers:
            optimizer.step()
        return loss
