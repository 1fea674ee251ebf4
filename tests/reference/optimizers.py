"""Update rules in float64, as the papers write them. Each returns the change of w; `s` is its state, at first 0."""

import numpy as np


def sgd(g, s, t, lr, momentum, nesterov, dampening):
    s["v"] = g if t == 1 else momentum * s["v"] + (1 - dampening) * g
    return -lr * (g + momentum * s["v"] if nesterov else s["v"])


def adagrad(g, s, t, lr, lr_decay, initial_accumulator_value, eps):
    s["sum"] = (initial_accumulator_value if t == 1 else s["sum"]) + g**2
    return -lr / (1 + (t - 1) * lr_decay) * g / (np.sqrt(s["sum"]) + eps)


def adadelta(g, s, t, lr, rho, eps):
    s["v"] = rho * s["v"] + (1 - rho) * g**2
    move = np.sqrt(s["u"] + eps) / np.sqrt(s["v"] + eps) * g
    s["u"] = rho * s["u"] + (1 - rho) * move**2
    return -lr * move


def rmsprop(g, s, t, lr, alpha, eps, momentum, centered):
    s["v"], s["m"] = alpha * s["v"] + (1 - alpha) * g**2, alpha * s["m"] + (1 - alpha) * g
    s["b"] = momentum * s["b"] + g / (np.sqrt(s["v"] - centered * s["m"] ** 2) + eps)
    return -lr * s["b"]


def _moments(g, s, betas):
    s["m"], s["v"] = betas[0] * s["m"] + (1 - betas[0]) * g, betas[1] * s["v"] + (1 - betas[1]) * g**2


def adam(g, s, t, lr, betas, eps, amsgrad):
    _moments(g, s, betas)
    s["used"] = np.maximum(s["used"], s["v"]) if amsgrad else s["v"]
    return -lr * s["m"] / (1 - betas[0] ** t) / (np.sqrt(s["used"] / (1 - betas[1] ** t)) + eps)


def adamax(g, s, t, lr, betas, eps):
    _moments(g, s, betas)
    s["u"] = np.maximum(betas[1] * s["u"], np.abs(g) + eps)
    return -lr * s["m"] / (1 - betas[0] ** t) / s["u"]


def nadam(g, s, t, lr, betas, eps, momentum_decay):
    _moments(g, s, betas)
    mu = betas[0] * (1 - 0.96 ** (np.arange(1, t + 2) * momentum_decay) / 2)
    ahead = mu[-1] * s["m"] / (1 - mu.prod()) + (1 - mu[-2]) * g / (1 - mu[:-1].prod())
    return -lr * ahead / (np.sqrt(s["v"] / (1 - betas[1] ** t)) + eps)


def rprop(g, s, t, lr, etas, step_sizes):
    agreement = g * s["previous"]
    factor = np.select([agreement > 0, agreement < 0], [etas[1], etas[0]], 1.0)
    s["size"] = np.clip((lr if t == 1 else s["size"]) * factor, *step_sizes)
    s["previous"] = np.where(agreement < 0, 0, g)
    return -s["size"] * np.sign(s["previous"])


def muon(g, s, t, lr, momentum, nesterov, ns_coefficients, eps, ns_steps, adjust_lr_fn, betas, adam_eps):
    """The iteration acts on each singular value by itself."""
    if g.ndim != 2:
        return adam(g, s, t, lr, betas, adam_eps, amsgrad=False)
    s["m"] = momentum * s["m"] + (1 - momentum) * g
    u, values, v = np.linalg.svd(momentum * s["m"] + (1 - momentum) * g if nesterov else s["m"], full_matrices=False)
    values, (a, b, c), (rows, columns) = values / max(np.linalg.norm(values), eps), ns_coefficients, g.shape
    for _ in range(ns_steps):
        values = a * values + b * values**3 + c * values**5
    gain = np.sqrt(max(1, rows / columns)) if adjust_lr_fn == "original" else 0.2 * np.sqrt(max(rows, columns))
    return -lr * gain * (u * values) @ v


RULES = {rule.__name__: rule for rule in (sgd, adagrad, adadelta, rmsprop, adam, adamax, nadam, rprop, muon)} | {
    "adamw": adam
}


def step(
    name,
    weights,
    gradients,
    states,
    t,
    *,
    is_weight,
    lr,
    weight_decay,
    l1,
    decoupled_decay,
    decay_biases,
    clip_norm,
    clip_value,
    ema,
    **own,
):
    if name in ("adamw", "muon"):
        weight_decay, decoupled_decay = 0, weight_decay + decoupled_decay
    norm = np.sqrt(sum((g**2).sum() for g in gradients.values()))
    for key, w in weights.items():
        g = gradients[key] * (min(1, clip_norm / (norm + 1e-6)) if clip_norm else 1)
        g = np.clip(g, -clip_value, clip_value) if clip_value else g
        if decay_biases or is_weight(key):
            g, w = g + weight_decay * w + l1 * np.sign(w), w * (1 - lr * decoupled_decay)
        weights[key] = w + RULES[name](g, states[key], t, lr, **own)
