"""Random step functions, written once for nodes and for PyTorch, whose plain loops are the reference."""

import types

import numpy as np

import jitnet as jn
from jitnet import ops

WIDTH, FEATURES = 6, 3
SHAPES = {"w0": (WIDTH, WIDTH), "w1": (WIDTH, WIDTH), "wide": (WIDTH, 3 * WIDTH), "enter": (FEATURES, WIDTH)}
SHAPES |= {"bias": (WIDTH,), "scale": (), "first": (WIDTH,)}
IN_JITNET = types.SimpleNamespace(**vars(ops))


def in_torch():
    import torch

    def scan(step, state, xs=None, length=None, reverse=False):
        ys = {}
        for t in range(length or xs.shape[1])[:: -1 if reverse else 1]:
            state, ys[t] = step(state, None if xs is None else xs[:, t])
        return state, None if ys[0] is None else torch.stack([ys[t] for t in sorted(ys)], 1)

    def while_loop(condition, body, state, max_steps):
        """For a batch of one."""
        for _ in range(max_steps):
            if not condition(state):
                break
            state = body(state)
        return state

    same = ("tanh", "sigmoid", "sin", "exp", "where", "maximum", "zeros_like", "softmax", "concatenate", "stack")
    return types.SimpleNamespace(
        **{name: getattr(torch, name) for name in same},
        scan=scan,
        while_loop=while_loop,
        gelu=torch.nn.functional.gelu,
        stop_gradient=torch.detach,
        split=torch.chunk,
        flip=lambda x, axis: x.flip(axis),
        grad=lambda y, x: torch.autograd.grad(y.sum(), x, create_graph=True)[0],
    )


def _gates(xp, w, a, b):
    first, second, third = xp.split(xp.sigmoid(a @ w["wide"]), 3, 1)
    return first * b + second * xp.tanh(third)


def _inner_scan(xp, w, a, b):
    last, steps = xp.scan(lambda h, x: (xp.tanh(h @ w["w1"] + x + b), h * x), a, xp.stack([a, b, a * b], 1))
    return last + steps[:, 1]


def _inner_while(xp, w, a, b):
    def body(state):
        return xp.tanh(state[0] @ w["w0"] + b), state[1] + 0.3 + xp.sigmoid(3 * state[0][:, :1])

    return xp.while_loop(lambda state: state[1] < 2, body, (a, xp.zeros_like(a[:, :1])), max_steps=4)[0]


MOVES = {
    "dense": lambda xp, w, a, b: xp.tanh(a @ w["w0"] + w["bias"]),
    "transposed": lambda xp, w, a, b: xp.sin(a @ w["w1"].T) - b,
    "computed weight": lambda xp, w, a, b: a @ (xp.tanh(w["w0"]) * w["scale"]) / 2,
    "product": lambda xp, w, a, b: xp.tanh(a * b),
    "blend": lambda xp, w, a, b: xp.sigmoid(w["bias"]) * a + (1 - xp.sigmoid(w["bias"])) * b,
    "quotient": lambda xp, w, a, b: a / (2 + xp.sin(b)) - w["bias"] / (2 + w["scale"] ** 2),
    "gates": _gates,
    "shift": lambda xp, w, a, b: xp.concatenate([b[:, -2:], a[:, :-2]], 1),
    "flip": lambda xp, w, a, b: xp.flip(a, 1) * 0.5,
    "scalar": lambda xp, w, a, b: xp.tanh(a * b[:, 1:2] + w["scale"]),
    "choice": lambda xp, w, a, b: xp.where(a > 0.1, xp.gelu(b), a * 0.5),
    "spike": lambda xp, w, a, b: xp.stop_gradient((a > 0.1) * 1.0 - xp.sigmoid(a)) + xp.sigmoid(a),
    "softmax": lambda xp, w, a, b: xp.softmax(a + b, 1),
    "centered": lambda xp, w, a, b: a - a.mean(1, keepdims=True),
    "matrices": lambda xp, w, a, b: xp.tanh(a.reshape(-1, 2, 3) @ b.reshape(-1, 3, 2) @ a.reshape(-1, 2, 3)).reshape(
        -1, 6
    ),
    "same": lambda xp, w, a, b: a,
}
NESTED = {"scan": _inner_scan, "while": _inner_while}


def random_model(seed, *, reverse=False, nested=False):
    """A function of (namespace, weights, sequences, a vector for each sample) that gives a last state and the ys."""
    rng = np.random.default_rng(seed)
    moves = [MOVES[name] for name in rng.choice(list(MOVES), rng.integers(3, 9))]
    if nested:
        moves.insert(rng.integers(len(moves)), NESTED[rng.choice(list(NESTED))])
    operands = [rng.integers(4 + index, size=2) for index in range(len(moves))]
    operands[0][:] = 0, 2
    kept = [rng.integers(4 + len(moves)) for _ in range(2)]

    def model(xp, w, x, given):
        def step(state, x):
            values = [*state, x @ w["enter"], given]
            for move, (a, b) in zip(moves, operands, strict=True):
                values.append(move(xp, w, values[a], values[b]))
            return (xp.tanh(sum(values[4:]) / 2 + values[2]), values[kept[0]]), values[kept[1]] + state[1]

        (h, c), ys = xp.scan(step, (given, xp.zeros_like(given) + w["first"]), x, reverse=reverse)
        return h + c, ys

    return model


def random_weights(seed):
    rng = np.random.default_rng(seed)
    return {name: rng.standard_normal(shape, np.float32).astype(float) / 2 for name, shape in SHAPES.items()}


class Weights(jn.Module):
    def __init__(self, model, values):
        self.model, self.w = model, {name: jn.Parameter(np.shape(value), value) for name, value in values.items()}

    def forward(self, *inputs):
        return self.model(IN_JITNET, self.w, *inputs)


def network_of(model, values, steps=None, **options):
    inputs = [jn.Input((steps, FEATURES)), jn.Input((WIDTH,))]
    return jn.Graph(inputs, Weights(model, values)(*inputs), **{"dtype": "float64", "seed": 0, **options})


def random_inputs(seed, lengths):
    rng = np.random.default_rng(seed)
    sequences = [rng.standard_normal((length, FEATURES), np.float32).astype(float) for length in lengths]
    return [sequences, rng.standard_normal((len(lengths), WIDTH), np.float32).astype(float)]
