"""What a forward pass does in Python, and what changes between calls, must have the same effect as without jitnet."""

import random
import types

import numpy as np
import pytest

import jitnet as jn

torch = pytest.importorskip("torch")
nn, F = torch.nn, torch.nn.functional

from torch.utils.checkpoint import checkpoint  # noqa: E402

from tests.interop.accelerated import any_size_pays, compare, noise, step  # noqa: E402, F401
from tests.interop.test_torch import Reversed  # noqa: E402
from tests.interop.torch_zoo import Model  # noqa: E402

pytestmark = pytest.mark.usefixtures("any_size_pays")


def dense(forward, **members):
    return lambda: Model(forward, a=nn.Linear(3, 5), b=nn.Linear(5, 3), **{k: make() for k, make in members.items()})


def plain(m, x):
    return m.b(m.a(x).tanh())


def steps(count=3):
    return lambda m: [step(m, noise(4, 3)) for _ in range(count)]


def test_a_loss_that_is_kept_on_the_module():
    def forward(m, x):
        mean = m.a(x)
        m.kl = mean.square().mean()
        return m.b(mean + torch.randn_like(mean))

    def script(m):
        for _ in range(2):
            (m(noise(4, 3)).sum() + m.kl).backward()
        return m.kl, m.a.weight.grad

    compare(dense(forward, kl=int), script)


def test_carried_state_counters_and_assigned_buffers():
    def forward(m, x):
        m.calls += 1
        m.history.append(m.calls)
        m.h = (m.a(x) + m.h.detach()).tanh()
        m.mean = 0.9 * m.mean + 0.1 * x.mean()
        return m.b(m.h) / m.calls - m.mean

    def script(m):
        results = steps(20)(m)
        return results, m.calls, m.history, m.h

    module = compare(
        dense(forward, calls=int, history=list, h=lambda: noise(4, 5), mean=lambda: torch.zeros(())),
        script,
        0.9,
    )
    assert module.calls == 20


def test_writes_to_an_argument_and_through_views():
    def forward(m, x, same):
        y = m.a(x)
        x.mul_(2)
        y[:, :2] = m.a(same)[:, 2:4]
        first = y[0]
        y += 1
        return m.b(y), first, y

    def script(m):
        m.requires_grad_(False)
        x = noise(4, 3)
        outputs = m(x, x[:])
        outputs[2].mul_(3)  # which the view must show
        return outputs, x

    compare(dense(forward), script)


def test_an_output_may_be_changed_in_place():
    def script(m):
        y = m(noise(4, 3))
        y *= 2
        y.sum().backward()
        return m.a.weight.grad

    compare(dense(lambda m, x: F.silu(m.a(x))), script)


@pytest.mark.parametrize("draw", [random.random, np.random.rand], ids=["random", "numpy"])
def test_pythons_randomness(draw):
    compare(dense(lambda m, x: plain(m, x) if draw() < 0.5 else -plain(m, x)), steps(8))


@pytest.mark.parametrize("place", ["float", "numpy", "list", "config", "tensor"])
def test_a_temperature_that_changes(place):
    read = {"list": lambda m: m.heat[0], "config": lambda m: m.heat.value}.get(place, lambda m: m.heat)
    hold = {
        "float": float,
        "numpy": np.float64,
        "list": lambda value: [value],
        "config": lambda value: types.SimpleNamespace(value=value),
        "tensor": torch.tensor,
    }[place]

    def script(m):
        results, m.heat = [], hold(1.0)
        for value in (1.0, 0.5, 3.0, 0.25):
            if place == "list":
                m.heat[0] = value
            elif place == "config":
                m.heat.value = value
            else:
                m.heat = m.heat.fill_(value) if place == "tensor" else hold(value)
            results.append(step(m, noise(4, 3)))
        return results

    compare(dense(lambda m, x: m.b((m.a(x) / read(m)).softmax(-1))), script)


def test_a_rate_of_dropout_that_keeps_changing_is_explained():
    def script(m):
        results = []
        for rate in np.linspace(0.1, 0.6, 19):
            m.name = f"rate {rate}"
            results.append(step(m, noise(4, 3)))
        return results

    module = compare(dense(lambda m, x: m.b(F.dropout(m.a(x), float(m.name[5:])))), script)
    assert "recompile limit" in str(jn.explain(module))


def test_crops_and_branches_on_sizes():
    def forward(m, x):
        y = plain(m, x[:, :32])
        return y if len(x) > 32 else -y

    compare(
        dense(forward), lambda m: [step(m, noise(*size, 3)) for size in ((40, 8), (4, 20), (3, 100), (33, 50), (1, 1))]
    )


@pytest.mark.parametrize("normalized", [nn.utils.spectral_norm, nn.utils.parametrizations.spectral_norm])
def test_spectral_norm(normalized):
    def script(m):
        optimizer = torch.optim.SGD(m.parameters(), 0.5)
        for _ in range(4):
            (m(noise(2, 2, 4, 4)).sum() - m(noise(2, 2, 4, 4)).square().sum()).backward()
            optimizer.step()
        return m.state_dict()

    compare(
        lambda: nn.Sequential(normalized(nn.Conv2d(2, 3, 2)), nn.Tanh(), normalized(nn.Conv2d(3, 2, 2))), script, 0.85
    )


def test_gradient_reversal_at_the_input_and_inside():
    def script(m):
        x = noise(4, 3, requires_grad=True)
        return step(m, x), x.grad

    compare(dense(lambda m, x: m.b(Reversed.apply(m.a(Reversed.apply(x))))), script)


def test_large_integers_and_bits():
    def make():
        return Model(
            lambda m, x: m.a(m.table(x % 1000) + m.table(x & 7)), table=nn.Embedding(1000, 3), a=nn.Linear(3, 2)
        )

    compare(make, lambda m: step(m, torch.randint(2**60, (4, 6))))


def test_hooks_run_at_each_call_also_if_added_later():
    def script(m):
        features, results = [], [step(m, noise(4, 3))]
        handle = m.a.register_forward_hook(lambda _, given, y: features.append(y))
        m.register_forward_pre_hook(lambda _, given: given[0] * 2)
        for _ in range(2):
            results.append(torch.autograd.grad(m(noise(4, 3)).square().sum(), features[-1]))  # as Grad-CAM does
        handle.remove()
        m.b.register_full_backward_hook(lambda _, given, __: (given[0] * 3,))
        return results, step(m, noise(4, 3)), features

    compare(dense(plain), script)


def test_modes_and_contexts_do_not_stick():
    def script(m):
        m.float()
        x, results = torch.randn(4, 3), []
        with torch.inference_mode():
            results.append(m(x).clone())
        results.append(step(m, x))
        with torch.autocast("cpu"):
            results.append(m(x))
        results.append(step(m.eval(), x))
        m[1].train()
        m[0].requires_grad_(False)
        return results, step(m, x)

    make = lambda: nn.Sequential(nn.Linear(3, 8), nn.BatchNorm1d(8), nn.Dropout(), nn.Linear(8, 2))  # noqa: E731
    assert "autocast" in str(jn.explain(compare(make, script, 0.8, 1e-4)))


def test_no_grad_and_detach_inside():
    def forward(m, x):
        with torch.no_grad():
            target = m.a(x)
        y = m.a(x.flip(1))
        return m.b(y - target), m.b(y.detach()), y.detach() * 2

    compare(dense(forward), lambda m: (step(m, noise(4, 3)), m(noise(4, 3))))


def test_checkpoints_keep_their_dropout_masks():
    def forward(m, x):
        return checkpoint(lambda y: m.b(F.dropout(m.a(y))), x, use_reentrant=False)

    compare(dense(forward), steps(2))


def test_a_branch_on_values_and_an_unknown_operation():
    def forward(m, x):
        y = m.a(x).cummax(1)[0]
        return m.b(y) if y.sum().item() > 12 else -m.b(y)

    compare(dense(forward), steps(6))


def test_a_long_loop_is_not_unrolled():
    def forward(m, x):
        for _ in range(400):
            x = plain(m, x)
        return x

    assert "a long loop" in str(jn.explain(compare(dense(forward), steps(1))))


def test_the_users_error_is_pytorchs_own(capfd):
    module = jn.accelerate(dense(plain)())
    with pytest.raises(RuntimeError, match="mat1 and mat2 shapes cannot be multiplied") as caught:
        module(torch.ones(2, 4))
    assert type(caught.value) is RuntimeError
    assert not capfd.readouterr().err
    module(torch.ones(2, 3))
    assert jn.explain(module).share == 1
