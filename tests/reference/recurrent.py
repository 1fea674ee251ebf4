"""Recurrent layers in plain NumPy. Gradients come from complex steps, which are exact and need no backward pass."""

import numpy as np


def _sigmoid(x):
    return (1 + np.tanh(x / 2)) / 2


def _step(kind, a, b, h, c):
    """`a` and `b` are the gates' sums from the input and from the state."""
    if kind == "gru":
        (ar, az, an), (br, bz, bn) = np.split(a, 3, -1), np.split(b, 3, -1)
        z = _sigmoid(az + bz)
        return (1 - z) * np.tanh(an + _sigmoid(ar + br) * bn) + z * h, c
    if kind == "lstm":
        i, f, g, o = np.split(a + b, 4, -1)
        c = _sigmoid(f) * c + _sigmoid(i) * np.tanh(g)
        return _sigmoid(o) * np.tanh(c), c
    return np.tanh(a + b) if kind == "tanh" else (a + b) * ((a + b).real > 0), c


def _step_gradients(kind, values, dh, dc):
    """A unit depends only on its own gates and state, so one complex step for each gate gives all their slopes."""
    units, gradients = dh.shape[1], []
    for position, value in enumerate(values):
        parts = []
        for gate in range(value.shape[1] // units):
            nudged = list(values)
            nudged[position] = value + 1e-30j * (np.arange(value.shape[1]) // units == gate)
            h, c = _step(kind, *nudged)
            parts.append((dh * h.imag + dc * c.imag) * 1e30)
        gradients.append(np.hstack(parts))
    return gradients


def recurrent(layer, weights, x, training):
    kind = getattr(layer, "nonlinearity", type(layer).__name__.lower())
    h = c = np.zeros((len(x), layer.units))
    seen, outputs = [], []
    for step in range(x.shape[1]):
        a, b = x[:, step] @ weights["weight_ih"].T + weights["bias_ih"], h @ weights["weight_hh"].T + weights["bias_hh"]
        seen.append((a, b, h, c))
        h, c = _step(kind, a, b, h, c)
        outputs.append(h)

    def backward(dy):
        dx, gradients = np.zeros_like(x), {key: 0 * value for key, value in weights.items()}
        dh, dc = 0 * h if layer.return_sequences else dy, 0 * c
        for step in reversed(range(x.shape[1])):
            da, db, dh, dc = _step_gradients(kind, seen[step], dh + (dy[:, step] if layer.return_sequences else 0), dc)
            dx[:, step], dh = da @ weights["weight_ih"], dh + db @ weights["weight_hh"]
            for side, d, factor in [("ih", da, x[:, step]), ("hh", db, seen[step][2])]:
                gradients[f"weight_{side}"] += d.T @ factor
                gradients[f"bias_{side}"] += d.sum(0)
        return dx, gradients

    return np.stack(outputs, 1) if layer.return_sequences else h, backward


def lru(layer, weights, x, training):
    """In complex numbers, as a sum over all earlier steps rather than a recurrence."""
    n, steps = layer.units, np.arange(x.shape[1])
    decay, phase, gain = (np.exp(weights[key]) for key in ("nu_log", "theta_log", "gamma_log"))
    lag = (steps[:, None] - steps)[..., None]
    powers = np.where(lag >= 0, np.exp((-decay + 1j * phase) * np.maximum(lag, 0)), 0)  # (to, from, mode)
    driven = gain * (x @ (weights["weight_ih"][:n] + 1j * weights["weight_ih"][n:]).T)
    states = np.einsum("tsj,bsj->btj", powers, driven)
    parts = np.concatenate([states.real, states.imag], -1)
    y = parts @ weights["weight_ho"].T + weights["bias_ho"]

    def backward(dy):
        dy = dy if layer.return_sequences else dy[:, None] * (steps == steps[-1])[:, None]
        d_parts = dy @ weights["weight_ho"]
        pull = d_parts[..., :n] - 1j * d_parts[..., n:]  # the loss changes by Re(pull × change of the states)
        by_driven = np.einsum("btj,tsj->bsj", pull, powers)
        by_exponent = np.einsum("btj,tsj,bsj->j", pull, powers * lag, driven)
        d_given = np.concatenate([gain * by_driven.real, -gain * by_driven.imag], -1)
        return d_given @ weights["weight_ih"], {
            "weight_ih": np.einsum("bto,bti->oi", d_given, x),
            "nu_log": -decay * by_exponent.real,
            "theta_log": -phase * by_exponent.imag,
            "gamma_log": (by_driven * driven).real.sum((0, 1)),
            "weight_ho": np.einsum("bto,bti->oi", dy, parts),
            "bias_ho": dy.sum((0, 1)),
        }

    return y if layer.return_sequences else y[:, -1], backward


def bidirectional(layer, weights, x, training):
    def flip(values):
        return values[:, ::-1] if values.ndim == 3 else values

    one_way = lru if "nu_log" in weights else recurrent
    keys = [key for key in weights if not key.endswith("_reverse")]
    onward, onward_backward = one_way(layer.layer, {key: weights[key] for key in keys}, x, training)
    reverse, reverse_backward = one_way(
        layer.layer, {key: weights[f"{key}_reverse"] for key in keys}, flip(x), training
    )

    def backward(dy):
        first, second = np.split(dy, 2, -1)
        (dx, gradients), (flipped, others) = onward_backward(first), reverse_backward(flip(second))
        return dx + flip(flipped), gradients | {f"{key}_reverse": value for key, value in others.items()}

    return np.concatenate([onward, flip(reverse)], -1), backward
