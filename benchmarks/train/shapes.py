"""Models of random shape, which nobody has tuned for: odd widths, channels and batches."""

import math

import numpy as np
from jitnet.benchmarks.harness.workloads import FLATTEN, NORM, POOL, RELU, Spec, Workload, conv, dense_layers
from jitnet.benchmarks.written.workloads import gpt

EACH_KIND = 4
_MULTIPLY_ADDS = 5e9  # in an epoch


def _odd(rng: np.random.Generator, low: int, high: int) -> int:
    """Evenly spread on a logarithmic scale."""
    return int(math.exp(rng.uniform(math.log(low), math.log(high)))) | 1


def _mlp(rng: np.random.Generator) -> tuple[list[Spec], tuple[int, ...]]:
    return dense_layers(*(_odd(rng, 20, 500) for _ in range(rng.integers(1, 5)))), (_odd(rng, 5, 800),)


def _cnn(rng: np.random.Generator) -> tuple[list[Spec], tuple[int, ...]]:
    shape = (_odd(rng, 17, 48), _odd(rng, 17, 48), int(rng.integers(1, 5)))
    layers = list[Spec]()
    for block in range(rng.integers(2, 4)):
        size, strides = int(rng.choice([3, 3, 5])), rng.random() < 0.3
        layers.append(conv(_odd(rng, 5 << block, 30 << block), size, size // 2) | {"stride": 1 + strides})
        layers += [*([NORM] if rng.random() < 0.5 else []), RELU, *([POOL] if not strides else [])]
    return [*layers, FLATTEN, *dense_layers(_odd(rng, 20, 200))], shape


def _recurrent(rng: np.random.Generator) -> tuple[list[Spec], tuple[int, ...]]:
    cell = {"type": str(rng.choice(["rnn", "gru", "lstm"])), "units": _odd(rng, 15, 200)}
    return [cell, *dense_layers()], (_odd(rng, 10, 120), _odd(rng, 3, 60))


def _transformer(rng: np.random.Generator) -> Workload:
    tokens, steps, blocks, heads = _odd(rng, 20, 500), _odd(rng, 15, 200), int(rng.integers(1, 5)), _odd(rng, 1, 7)
    return gpt(tokens, steps, blocks, heads * _odd(rng, 11, 60), heads, _odd(rng, 50, 600), _odd(rng, 5, 40))


def random_workloads(seed: int) -> dict[str, Workload]:
    rng, workloads = np.random.default_rng(seed), {}
    for kind, draw in {"mlp": _mlp, "cnn": _cnn, "recurrent": _recurrent}.items():
        for number in range(1, EACH_KIND + 1):
            layers, shape, batch = *draw(rng), _odd(rng, 15, 200)
            batches = np.clip(_MULTIPLY_ADDS // Workload(layers, shape, batch, 1).multiply_adds(), 4, 256)
            workloads[f"{kind}{number}"] = Workload(layers, shape, batch, int(batches))
    return workloads | {f"transformer{number}": _transformer(rng) for number in range(1, EACH_KIND + 1)}
