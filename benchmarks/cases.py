"""What `jitnet bench gpu` and `jitnet warmup` run. A case takes a device and returns the arrays to compare.

The small ones have awkward shapes, and suit the simulator. Together they reach every GPU kernel.
"""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
from jitnet.benchmarks.layers.catalogue import PIECES, Piece

import jitnet as jn
from jitnet import ops
from jitnet.layers.activations import Activation
from jitnet.layers.base import LAYERS
from jitnet.training.losses.base import LOSSES
from jitnet.training.optim.base import OPTIMIZERS

Case = Callable[[str], list[np.ndarray]]
OWN_FORMULAS = "fit with your own formulas"


def _small(kind: str, shape: tuple[int, ...], inputs: int = 1, /, **options: Any) -> Piece:
    return Piece([{"type": kind, **options}], (3, *shape), inputs)


def _small_pieces() -> dict[str, Piece]:
    maps = {1: (7, 3), 2: (5, 4, 3), 3: (3, 4, 3, 2)}
    pieces = [
        _small("dense", (11,), units=9, activation="relu"),
        _small("dense", (23, 3), units=2, bias=False),
        _small("conv2d", (5, 4, 4), filters=6, kernel_size=2, dilation=2, groups=2),
        _small("conv2d", maps[2], filters=3, kernel_size=3, padding=1, groups=3, activation="relu"),
        _small("embedding", (4,), vocabulary=5, size=3),
        _small("bidirectional", (4, 3), layer={"type": "lru", "units": 2}),
        _small("bidirectional", (4, 3), layer={"type": "lstm", "units": 2, "return_sequences": True}),
        _small("rnn", (4, 3), units=5, nonlinearity="relu"),
        _small("flatten", maps[2], channels_first=True),
        _small("dropout", (13,), rate=0.4),
        *(_small(kind, (2,)) for kind in ("softmax", "layer_norm")),  # several rows for each block of threads
        _small("standardize", maps[1], mean=[1, 2, 3], std=2),
        _small("one_hot", (4,), sizes=[2, 3]),
        _small("augment", maps[2], flip=True, shift=1, cutout=2),
        *(_small(kind, (4, 3), units=5, return_sequences=kind != "gru") for kind in ("rnn", "gru", "lstm", "lru")),
        *(_small(kind, maps[1]) for kind in ("batch_norm", "layer_norm", "global_avg_pool", "upsample", "last_step")),
        *(_small(kind, maps[1]) for kind in ("global_max_pool", "instance_norm", "rms_norm", "prelu")),
        *(_small(f"adaptive_{kind}_pool", maps[2], size=3) for kind in ("avg", "max")),
        _small("group_norm", (3, 4), groups=2),
        _small("position_embedding", (3, 4), length=5),
        _small("multi_head_attention", (3, 4), 2, heads=2, rotary=True),
        _small("transformer_block", (5, 4), heads=2, hidden=3, causal=True, dropout=0.3),
        _small("channel_dropout", maps[1], rate=0.4),
        Piece([{"type": "dense", "units": 4}, {"type": "batch_norm"}, {"type": "relu"}], (3, 3, 2)),  # which are fused
        _small("pad", maps[1], padding=2, mode="reflect"),
        *(_small(kind, maps[1], 2) for kind in ("add", "multiply", "concat")),
        *(_small(name, (7,)) for name in LAYERS.built_in_names() if issubclass(LAYERS[name], Activation)),
    ]
    for n, shape in maps.items():
        window = {"size": 3, "stride": 2, "padding": 1}
        pieces += [
            _small(f"{kind}{n}d", shape, filters=5, kernel_size=3 - n // 3, stride=2, padding=1)
            for kind in ("conv", "conv_transpose")
        ]
        pieces += [_small(f"{kind}{n}d", shape, **window) for kind in ("max_pool", "avg_pool", "avg_unpool")]
        pieces.append(Piece([{"type": f"max_pool{n}d", **window}, {"type": f"max_unpool{n}d"}], (3, *shape)))
    return {f"{piece.layers[-1]['type']} {number}": piece for number, piece in enumerate(pieces)}


def _passes(piece: Piece, device: str) -> list[np.ndarray]:
    net = piece.network().to(device)
    rng, (inputs, dy) = np.random.default_rng(1), piece.arrays(net)
    net.load_state_dict(
        {key: value + rng.uniform(0, 0.2, value.shape) / value[0].size for key, value in net.state_dict().items()}
    )
    x = inputs if piece.inputs > 1 else inputs[0]
    results = [net.predict(x), net.forward(x, training=True), np.array(net.backward(dy))]
    return [*results, *net.gradients().values(), *net.state_dict().values()]


def _fit(
    layers: list[Any], x: Any, y: Any, device: str, *, fit: Any = None, shape: Any = None, **trainer: Any
) -> list[np.ndarray]:
    """Two epochs, each with a short last batch."""
    net = jn.Sequential(layers, shape or x.shape[1:], seed=0, device=device)
    options: dict[str, Any] = {"epochs": 2, "batch_size": 2 * len(x) // 5, "progress": False} | (fit or {})
    trainer.setdefault("optimizer", {"type": "sgd", "lr": 0.05, "momentum": 0.5})
    history = jn.Trainer(net, **trainer).fit(x, y, **options)
    return [np.array(history["loss"]), *net.state_dict().values(), *net.gradients().values()]


def _online(layers: list[Any], x: np.ndarray, y: np.ndarray, lr: float, device: str) -> list[np.ndarray]:
    """It starts on the CPU and ends there, so that all it carries must move both ways."""
    net = jn.Sequential(layers, (None, x.shape[1]), seed=0)
    learner = jn.OnlineLearner(net, "mse", jn.SGD(lr, 0.5), update_every=2)
    results = []
    for place, rows in zip(("cpu", device, "cpu"), np.split(np.arange(len(x)), [3, len(x) - 3]), strict=True):
        net.to(place)
        results.append(learner.run(x[rows], y[rows]))
    return [*results, *net.state_dict().values()]


@functools.cache
def _own_formulas() -> dict[str, Any]:
    @jn.formula
    def root(x: Any, width: Any) -> Any:
        return jn.math.sqrt(x * x + width)

    def gpu_check_activation(x: Any, width: Any = 4.0) -> Any:
        return 0.5 * (x + root(x, width))

    def gpu_check_loss(output: Any, target: Any) -> Any:
        return jn.math.log1p((output - target) * (output - target))

    def gpu_check_rule(w: Any, g: Any, velocity: Any, lr: Any, step: Any) -> Any:
        velocity = 0.9 * velocity + lr * g / step
        return w - velocity, velocity

    jn.activation(lambda x, width: 0.5 + 0.5 * x / root(x, width))(gpu_check_activation)
    jn.loss(lambda output, target: 2 * (output - target) / (1 + (output - target) * (output - target)))(gpu_check_loss)
    jn.update_rule(gpu_check_rule)
    return {"loss": "gpu_check_loss", "optimizer": {"type": "gpu_check_rule", "lr": 0.1}}


def _every_operation(x: np.ndarray, device: str) -> list[np.ndarray]:
    given = jn.Input(x.shape[1:])
    h = jn.Dense(4, activation="tanh")(given)
    size, grid = 1.5 + ops.sin(h), ops.reshape(h, (-1, 2, 2))
    unary = ["asinh", "cos", "erf", "erfc", "exp", "expm1", "floor", "log", "log1p", "sign", "sqrt", "isnan"]
    binary = ["divide", "maximum", "minimum", "less_equal", "power"]
    terms = [getattr(ops, name)(size) for name in unary] + [getattr(ops, name)(size, 2 - h) for name in binary]
    terms += [ops.cumsum(h, 1), ops.log_softmax(h), h[:, [3, 0, 0, 1]], h * ops.random_normal_like(h)]
    terms += [ops.reshape(grid @ ops.swapaxes(grid, 1, 2), (-1, 4)), ops.grad(h, given)[:, :1] * jn.Parameter(4, 0.5)]
    terms += [
        ops.sort(h),
        ops.top_k(h[:, :1] * np.arange(20), 1)[0] / 20,
        ops.segment_max(h, ops.argsort(h) // 2, 4, axis=1),
    ]
    terms += [ops.max(ops.astype(9 * size, "int64"), 1, True) % 3 * h / 9]
    net = jn.Graph(given, sum(terms[1:], terms[0]) / len(terms), seed=0, device=device)
    trainer = jn.Trainer(net, lambda y: ops.logsumexp(y @ y.T / 9, axis=1) + ops.var(y), jn.SGD(0.05))
    history = trainer.fit(x, batch_size=3 * len(x) // 5, progress=False)
    return [np.array(history["loss"]), *net.state_dict().values(), *net.gradients().values()]


def _loops(tokens: np.ndarray, device: str) -> list[np.ndarray]:
    """A cell on padded sequences, followed by a loop that each sample ends by itself."""
    x, cell = jn.Input((None,)), jn.Dense(2)
    last, steps = ops.scan(lambda h, x: (ops.tanh(cell(h) + x),) * 2, np.ones(2), jn.Embedding(3, 2)(x), reverse=True)
    y = ops.while_loop(lambda y: ops.norm(y, axis=1) < 2, lambda y: y + y, last + steps.mean(1), max_steps=3)
    net = jn.Graph(x, y, seed=0, device=device)
    trainer = jn.Trainer(net, lambda y: ops.log(9 - ops.norm(y, axis=1)), jn.SGD(0.1))
    trainer.step([tokens[0, :3], tokens[1, :2]])
    trainer = jn.Trainer(net, lambda y: ops.log(-ops.norm(y, axis=1)), jn.SGD(0.1))
    try:
        trainer.step([tokens[0, :1]])
    except jn.DivergenceError as error:
        return [*net.state_dict().values(), np.array([float("ops.log" in str(error))])]
    return []


def _attend(tokens: np.ndarray, device: str) -> list[np.ndarray]:
    """It trains with padding and a bias that learns."""
    x = jn.Input((None,))
    h = jn.Embedding(3, 2)(x)
    y = jn.Unembedding()(ops.attention(h, h, h, causal=True))
    biased = ops.attention(h, h, h, bias=ops.swapaxes(h[..., :1], 1, 2), dropout=0.3)
    net = jn.Graph(x, [y, biased], seed=0, device=device)
    jn.Trainer(net, lambda outputs: ops.mean(outputs[0] ** 2 + outputs[1][..., :1]), jn.SGD(0.1)).step(
        [tokens[0], tokens[1, :2]]
    )
    return [*net.state_dict().values()]


def _generate(tokens: np.ndarray, device: str) -> list[np.ndarray]:
    layers = [jn.Embedding(3, 2), jn.PositionEmbedding(4), jn.MultiHeadAttention(1, causal=True)]
    stream = jn.Sequential(layers, (None,), seed=0, device=device).stream()
    return [*map(stream.step, tokens[0, :3])]


def _dense(units: int, activation: str | None = None) -> dict[str, Any]:
    return {"type": "dense", "units": units, "activation": activation}


def _training_cases(count: int, width: int, steps: int) -> dict[str, Case]:
    layers: list[Any]
    rng, cases = np.random.default_rng(0), dict[str, Case]()
    x = rng.normal(size=(count, width))
    labels = np.arange(count) % 3
    shares = rng.dirichlet(np.ones(3), count)
    cases["loss ctc"] = functools.partial(
        _fit, [_dense(12), {"type": "reshape", "shape": (4, 3)}], x, 1 + labels[:, None] // [1, 2] % 2, loss="ctc"
    )
    for name in (name for name in LOSSES.built_in_names() if name != "ctc"):
        y = labels if name in ("cross_entropy", "hinge", "focal") else shares
        layers, y = (
            ([_dense(3), {"type": "reshape", "shape": (3, 1)}], y[..., None]) if name == "dice" else ([_dense(3)], y)
        )
        cases[f"loss {name}"] = functools.partial(
            _fit, layers, x, y, loss=name, fit={"sample_weight": rng.integers(3, size=count) + labels}
        )
    shared = {
        "weight_decay": 0.1,
        "l1": 0.01,
        "decoupled_decay": 0.1,
        "clip_norm": 0.3,
        "clip_value": 0.1,
        "accumulate": 2,
        "ema": 0.5,
    }
    optimizers = {name: {"type": name} for name in OPTIMIZERS.built_in_names()} | {
        "amsgrad": {"type": "adam", "amsgrad": True},
        "centered rmsprop": {"type": "rmsprop", "centered": True, "momentum": 0.5},
        "with all options": {"type": "sgd", "lr": 0.1, "decay_biases": False, **shared},
    }
    cases |= {
        f"optimizer {name}": functools.partial(_fit, [_dense(3)], x, labels, optimizer=spec)
        for name, spec in optimizers.items()
    }
    cases[OWN_FORMULAS] = lambda device: _fit([_dense(3), "gpu_check_activation"], x, shares, device, **_own_formulas())

    images = rng.integers(256, size=(count, width + 1, width, 2), dtype=np.uint8)
    conv = {"type": "conv2d", "filters": width, "kernel_size": 3, "padding": 1, "bias": False}
    layers = [
        {"type": "rescale", "scale": 1 / 255},
        conv,
        "batch_norm",
        "tanh",
        {"type": "avg_pool2d", "size": 2},
        "flatten",
    ]
    layers += [{"type": "dropout", "rate": 0.2}, _dense(3)]
    cases["fit convolutional"] = functools.partial(
        _fit,
        layers,
        images,
        labels,
        loss={"type": "cross_entropy", "label_smoothing": 0.1},
        fit={"validation": (images, labels)},
    )

    tokens = rng.integers(3, size=(count, steps))
    lengths = np.r_[steps, rng.integers(2, steps, count - 1)]
    table = {"type": "embedding", "vocabulary": 3, "size": 2}
    sequences: dict[str, Any] = {"shape": (None,), "fit": {"lengths": lengths, "epochs": 1}}

    def cell(kind: str, returns_sequences: bool = True) -> dict[str, Any]:
        return {"type": kind, "units": width - 1, "return_sequences": returns_sequences}

    padded = [
        table,
        {"type": "conv1d", "filters": 2, "kernel_size": 2},
        cell("lstm"),
        "batch_norm",
        "global_avg_pool",
        _dense(3),
    ]
    cases["fit recurrent"] = functools.partial(_fit, padded, tokens, labels, **sequences)
    cases["fit truncated"] = functools.partial(
        _fit, [table, cell("gru"), _dense(3)], tokens, tokens[::-1], truncate=4, **sequences
    )
    stack = [table, cell("lstm"), "layer_norm", {"type": "dropout", "rate": 0.2}, cell("gru", False), _dense(3)]
    cases["fit with RTRL"] = functools.partial(_fit, stack, tokens, labels, algorithm="rtrl", **sequences)
    sparse = [{"type": "embedding", "vocabulary": 9, "size": 2, "sparse": True, "padding_idx": 0}, "flatten", _dense(3)]
    cases["fit sparse"] = functools.partial(
        _fit, sparse, rng.integers(9, size=(count, 2)), labels, optimizer={"type": "adam", "clip_norm": 1.0}
    )
    cases["fit loops"] = functools.partial(_loops, tokens)
    cases["attention"] = functools.partial(_attend, tokens)
    cases["attention in a stream"] = functools.partial(_generate, tokens)
    cases["fit every operation"] = functools.partial(_every_operation, x)
    signal = rng.normal(size=(steps + 6, 3))
    for kind in ("rnn", "lru"):
        cases[f"online {kind}"] = functools.partial(
            _online, [cell(kind), _dense(1)], signal[:, 1:], signal[:, 0], 0.8 / width**2
        )
    return cases


def cases(*, small: bool) -> dict[str, Case]:
    pieces = _small_pieces() | ({} if small else {name: piece for name, piece in PIECES.items() if not piece.optimizer})
    for_layers: dict[str, Case] = {f"layer {name}": functools.partial(_passes, piece) for name, piece in pieces.items()}
    return for_layers | (_training_cases(5, 4, 10) if small else _training_cases(333, 33, 41))
