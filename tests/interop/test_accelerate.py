import copy
import pickle

import pytest

import jitnet as jn

torch = pytest.importorskip("torch")
nn, F = torch.nn, torch.nn.functional

from tests.interop.test_torch import assert_same_tensors, inputs_of  # noqa: E402
from tests.interop.torch_zoo import ZOO, Model  # noqa: E402

leaves = torch.utils._pytree.tree_leaves


def both(module):
    return module.double(), jn.accelerate(copy.deepcopy(module))


def conversions(fast):
    return fast.forward._made


def assert_same(ours, theirs):
    assert [(x.dtype, x.is_contiguous()) for x in leaves(ours)] == [
        (x.dtype, x.is_contiguous()) for x in leaves(theirs)
    ]
    assert_same_tensors(
        dict(zip("abcdefgh", leaves(ours), strict=False)), dict(zip("abcdefgh", leaves(theirs), strict=False))
    )


@pytest.mark.parametrize(
    "name",
    ["tied_gpt_with_attention_by_hand", "mobile_block_with_a_gate", "causal_convolutions_with_weight_norm",
     "cross_attention_with_its_weights", "frozen_parts_and_an_adapter", "another_path_in_training"],
)  # fmt: skip
def test_a_plain_loop_goes_as_without(name):
    torch.manual_seed(0)
    plain, fast = modules = both(ZOO[name].make())
    assert isinstance(fast, type(plain))
    assert list(fast.state_dict()) == list(plain.state_dict())
    optimizers = [torch.optim.AdamW(each.parameters(), 0.01, eps=1e-4) for each in modules]
    for batch, steps in ((4, 7), (2, 7), (9, 5), (3, 11)):
        tensors, results = inputs_of(ZOO[name], batch, steps)[1], []
        for module, optimizer in zip(modules, optimizers, strict=True):
            optimizer.zero_grad()
            results.append(module(*tensors))
            sum(y.sin().sum() for y in leaves(results[-1])).backward()
            optimizer.step()
        assert_same(*results)
    assert conversions(fast) == 1 + any(None in shape for shape in ZOO[name].shapes)
    assert_same(*([x for key, x in each.state_dict().items() if "batches" in key] for each in modules))
    assert_same_tensors(fast.state_dict(), plain.state_dict())
    with torch.no_grad():
        assert_same(fast.eval()(*tensors), plain.eval()(*tensors))


def test_two_forwards_a_retained_graph_and_the_inputs_gradient():
    results = []
    for module in both(nn.Sequential(nn.Conv2d(2, 3, 2), nn.BatchNorm2d(3), nn.Tanh())):
        torch.manual_seed(0)
        a, b = (torch.randn(n, 2, 4, 5, dtype=torch.float64, requires_grad=True) for n in (3, 4))
        first, second = module(a), module(b)
        (first.exp().sum() * second.sin().sum()).backward(retain_graph=True)
        module(b * 2)
        first.square().sum().backward()
        results.append([a.grad, b.grad, module[0].weight.grad, module[1].weight.grad, module[1].running_var])
    assert_same_tensors(*(dict(zip("abcde", each, strict=True)) for each in results))


def test_a_loss_inside_a_mask_and_what_changes_between_calls():
    def forward(m, x, mask, labels, scale):
        logits = m.head(m.layer(x, src_mask=mask)) * scale * m.heat + m.shift
        return m.spare(x), None, F.cross_entropy(logits.view(-1, 3), labels.view(-1), ignore_index=2)

    parts = {"layer": nn.TransformerEncoderLayer(4, 2, 5, 0, batch_first=True), "spare": nn.Linear(4, 1)}
    plain, fast = modules = both(Model(forward, **parts, head=nn.Linear(4, 3), heat=1.0, shift=torch.zeros(3)))
    given = torch.randn(5, 5, 4).double(), torch.ones(5, 5).triu(2).bool(), torch.randint(3, (5, 5))
    changes = [lambda m: m.head.weight.data.mul_(2), lambda m: m.shift[1:].add_(1), lambda m: setattr(m, "heat", 2.0)]
    for change in changes:
        for module in modules:
            module(*given, 3)[2].backward()
            change(module)
        assert fast(*given, 3)[2].item() == pytest.approx(plain(*given, 3)[2].item(), 1e-9)
    assert_same(fast.head.weight.grad, plain.head.weight.grad)
    assert fast.spare.weight.grad is None


def test_noise_follows_pytorchs_seed_and_copies_stand_alone():
    fast, x = jn.accelerate(nn.Sequential(nn.Linear(3, 40), nn.Dropout())), torch.ones(2, 3)
    draws = [(torch.manual_seed(seed), fast(x))[1] for seed in (1, 2, 1)]
    assert torch.equal(draws[0], draws[2])
    assert not torch.equal(draws[0], draws[1])
    for twin in (copy.deepcopy(fast), pickle.loads(pickle.dumps(fast))):
        assert torch.equal(twin.eval()(x), fast.eval()(x))
        nn.init.zeros_(twin[0].weight)
        assert not torch.equal(twin(x), fast(x))


def test_misuse():
    fast, x = jn.accelerate(nn.Linear(3, 1)), torch.ones(2, 3, requires_grad=True)
    with pytest.raises(jn.StateError, match="no second derivatives"):
        torch.autograd.grad(fast(x).sum(), x, create_graph=True)
    with pytest.raises(jn.ConversionError, match="cummax"):
        jn.accelerate(Model(lambda m, x: x.cummax(1)[0]))(x)
    with pytest.raises(jn.ArgumentTypeError, match=r"takes a torch\.nn\.Module"):
        jn.accelerate(len)


def test_a_black_background_on_the_kink_of_relu_is_no_difference():
    """With no bias yet, exact sums are zero there, and Winograd's are a rounding error to either side."""
    torch.manual_seed(0)
    module = nn.Sequential(nn.Conv2d(32, 64, 3, padding=1), nn.ReLU(), nn.Flatten(), nn.Linear(64 * 16 * 16, 3))
    nn.init.zeros_(module[0].bias)
    x = torch.zeros(16, 32, 16, 16)
    x[..., 5:10, 5:10] = torch.rand(16, 32, 5, 5)
    expected = module(x)
    torch.testing.assert_close(jn.accelerate(module)(x), expected, rtol=1e-4, atol=1e-5)
