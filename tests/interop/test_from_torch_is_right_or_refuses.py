"""`from_torch` has no PyTorch to fall back on."""

import random

import numpy as np
import pytest

import jitnet as jn
from tests.support import assert_close

torch = pytest.importorskip("torch")
nn, F = torch.nn, torch.nn.functional

from tests.interop.test_torch import Reversed  # noqa: E402
from tests.interop.torch_zoo import Model  # noqa: E402


def keeping_a_loss(m, x):
    m.kl = m.a(x).square().mean()
    return m.a(x)


def carrying(m, x):
    m.h = m.a(x) + m.h.detach()
    return m.h


def counting(m, x):
    m.settings["calls"] += 1
    return m.a(x)


def assigning_a_buffer(m, x):
    if m.training:
        m.mean = 0.9 * m.mean + 0.1 * x.mean()
    return m.a(x - m.mean)


def dense(forward, **members):
    return Model(forward, a=nn.Linear(3, 3), **members)


REFUSED = {
    "a loss on self": (lambda: dense(keeping_a_loss), "changes kl"),
    "carried state": (lambda: dense(carrying, h=torch.zeros(())), "changes h"),
    "a counter": (lambda: dense(counting, settings={"calls": 0}), "changes settings"),
    "an assigned buffer": (lambda: dense(assigning_a_buffer, mean=torch.zeros(())), "changes mean"),
    "a write to the input": (lambda: dense(lambda m, x: m.a(x.mul_(2))), "writes to its input"),
    "spectral norm": (lambda: nn.utils.parametrizations.spectral_norm(nn.Linear(3, 3)), r"changes .*\._u"),
    "the older spectral norm": (lambda: nn.utils.spectral_norm(nn.Linear(3, 3)), "changes .*weight_u"),
    "random": (lambda: dense(lambda m, x: m.a(x) if random.random() < 2 else x), "random numbers"),
    "np.random": (lambda: dense(lambda m, x: m.a(x) if np.random.rand() < 2 else x), "random numbers"),
    "a generator": (
        lambda: dense(lambda m, x: m.a(x) if m.rng.random() < 2 else x, rng=np.random.default_rng(0)),
        "random numbers",
    ),
    "a crop": (lambda: dense(lambda m, x: m.a(x[:, :32]).mean(1)), "something else for a length of"),
    "a far crop": (lambda: dense(lambda m, x: m.a(x[:, :16000]).sum(1)), "for a length of"),
    "a branch on the batch": (lambda: dense(lambda m, x: m.a(x) if x.size(0) > 32 else -m.a(x)), "a batch of 33"),
    "a branch on parity": (lambda: dense(lambda m, x: m.a(x) if x.size(1) % 2 else -m.a(x)), "something else|differs"),
    "a branch on one length": (lambda: dense(lambda m, x: m.a(x) if x.size(1) != 50 else x), "a length of 50"),
    "squeeze": (
        lambda: dense(lambda m, x: m.a(x).sum(2, True)[:, :1].repeat(1, 2, 1).squeeze().softmax(0)),
        "batch of 1",
    ),
    "a reversed gradient": (lambda: dense(lambda m, x: m.a(Reversed.apply(x))), "the gradient of the input"),
    "bits": (lambda: dense(lambda m, x: m.a((x.long() & 7).float())), "bits of integers"),
    "half precision": (lambda: dense(lambda m, x: m.a(x.half().float())), "cannot round to torch.float16"),
}


@pytest.mark.parametrize("name", REFUSED)
def test_it_refuses_by_name(name):
    make, message = REFUSED[name]
    with pytest.raises(jn.ConversionError, match=message):
        jn.from_torch(make(), (None, 3))


def test_large_ids_are_refused_in_float32_and_right_in_float64():
    module, ids = Model(lambda m, x: m.table(x % 1000), table=nn.Embedding(1000, 2)), np.array([[123456789, 2**40 + 1]])
    with pytest.raises(jn.ConversionError, match="lose their last digits in float32"):
        jn.from_torch(module, (2,))
    expected = module(torch.tensor(ids)).detach().numpy()
    assert_close(jn.from_torch(module, (2,), dtype="float64").predict(ids), expected)


EXACT = {
    "softplus with a threshold": lambda x: F.softplus(x, 2, 1),
    "remainder": lambda x: x % 0.1,
    "floor division": lambda x: x // 0.1,
    "rounded division": lambda x: torch.div(x, -0.1, rounding_mode="floor"),
    "uint8": lambda x: (x * 100).long().to(torch.uint8).float(),
    "int8 arithmetic": lambda x: (x.to(torch.int8) * 50).float(),
    "squeeze": lambda x: x.sum(1, keepdim=True).squeeze()[..., None],
}


@pytest.mark.parametrize("name", EXACT)
def test_edge_cases_are_as_in_pytorch(name):
    x = torch.arange(-40, 40).view(-1, 4) / 10
    net = jn.from_torch(Model(lambda m, x: EXACT[name](x)), (4,))
    np.testing.assert_allclose(net.predict(x.numpy()), EXACT[name](x), 1e-5, 1e-6)
    np.testing.assert_allclose(net.predict(x[-1:].numpy()).ravel(), EXACT[name](x[-1:]).ravel(), 1e-5, 1e-6)


def test_a_cache_and_a_table_of_positions_are_no_obstacle():
    def forward(m, x):
        if m.cache is None:
            m.cache = torch.arange(40.0)[:, None]
        return m.a(x + m.cache[: x.size(1)])

    module, x = dense(forward, cache=None), torch.randn(2, 40, 3)
    net = jn.from_torch(module, (None, 3))
    assert_close(net.predict(x.numpy()), module(x).detach().numpy())
    with pytest.raises(jn.DataError):
        net.predict(np.zeros((1, 41, 3)))


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
def test_an_encoder_gives_zeros_at_padding_in_inference_only():
    encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(4, 2, 5, 0.0, batch_first=True), 2, nn.LayerNorm(4))
    module = Model(lambda m, x, mask: m.encoder(x, src_key_padding_mask=mask).mean(1), encoder=encoder)
    net = jn.from_torch(module, [(6, 4), (6,)], input_dtype=[None, torch.bool])
    x, mask = torch.randn(3, 6, 4), torch.arange(6) >= torch.tensor([[6], [2], [4]])
    assert_close(net.forward([x.numpy(), mask.numpy()], training=True), module(x, mask).detach().numpy())
    with torch.no_grad():
        for own in (mask, mask.flip(1)):
            assert_close(net.predict([x.numpy(), own.numpy()]), module.eval()(x, own).numpy())
