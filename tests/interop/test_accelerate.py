"""`jn.accelerate` on whole models, inside autograd, and as a change to a module."""

import copy
import inspect
import io
import pickle
import re
import threading
import warnings

import pytest

import jitnet as jn
from tests.support import run_python

torch = pytest.importorskip("torch")
nn, F = torch.nn, torch.nn.functional

from jitnet.interop.pytorch.backend import builder, report  # noqa: E402
from jitnet.products import tiled  # noqa: E402
from tests.interop.accelerated import any_size_pays, assert_same, compare, noise, seed, step  # noqa: E402, F401
from tests.interop.test_torch import inputs_of  # noqa: E402
from tests.interop.torch_zoo import ZOO, Model  # noqa: E402

small = pytest.mark.usefixtures("any_size_pays")


def mlp(*sizes):
    return nn.Sequential(nn.Linear(*sizes[:2]), nn.ReLU(), nn.Linear(*sizes[1:]))


def convolutional():
    return nn.Sequential(
        nn.Conv2d(2, 3, 2), nn.BatchNorm2d(3), nn.Tanh(), nn.Dropout2d(), nn.Flatten(), nn.Linear(36, 2)
    )


@small
@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("name", ZOO)
def test_a_model_trains_as_without(name):
    def script(m):
        optimizer, results = torch.optim.SGD(m.parameters(), 0.01), []
        for batch, steps in ((4, 7), (2, 5), (9, 11)):
            results.append(step(m, *inputs_of(ZOO[name], batch, steps)[1]))
            optimizer.step()
        return results

    compare(ZOO[name].make, script, 0.5, 1e-6)


@small
def test_blocks_that_share_a_plan_each_go_backward_with_their_own_filters():
    """These sizes take Winograd's method, whose forward pass transforms the filters."""

    def make():
        blocks = nn.ModuleList(nn.Sequential(nn.Conv2d(64, 64, 3, padding=1), nn.Tanh()) for _ in range(2))
        return Model(lambda m, x: m.blocks[1](m.blocks[0](x)), blocks=blocks)

    def script(m):
        x = noise(4, 64, 16, 16, requires_grad=True)
        m.blocks[1](m.blocks[0](x)).sum().backward()
        return x.grad, [each.grad for each in m.parameters()]

    compare(make, script)


@small
@pytest.mark.parametrize("is_large", [False, True])
@pytest.mark.parametrize("shape", [(20,), (3, 20), (50, 20), (2, 30, 20)])
def test_dense_weights_are_read_where_they_lie(shape, is_large, monkeypatch):
    def make():
        forward = lambda m, x: (m.a(x).relu() @ m.w).tanh() @ m.b.weight.T  # noqa: E731
        return Model(forward, a=nn.Linear(20, 70), w=nn.Parameter(torch.randn(70, 33)), b=nn.Linear(33, 5))

    def script(m):
        x = noise(*shape, requires_grad=True)
        results = step(m, x), x.grad
        with torch.no_grad():
            before = m(x)
            m.a.weight.data.mul_(2)  # which leaves no trace
            return results, before, m(x)

    if is_large:
        monkeypatch.setattr(tiled, "_SMALL_WEIGHT_BYTES", 0)
        monkeypatch.setattr(tiled, "_LARGE_BORROWED_BYTES", 0)
    compare(make, script)


@small
def test_images_without_a_batch_and_in_either_layout():
    def script(m):
        inputs = noise(17, 6, 5), noise(2, 17, 6, 5), noise(2, 17, 6, 5).to(memory_format=torch.channels_last)
        return [(step(m, x.requires_grad_()), x.grad) for x in inputs]

    compare(lambda: nn.Sequential(nn.Conv2d(17, 18, 3, padding=1), nn.ReLU()), script)


@small
@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU, nn.RNN])
@pytest.mark.parametrize("options", [{}, {"num_layers": 2, "dropout": 0.3, "bidirectional": True, "batch_first": True}])
def test_recurrent_modules_with_carried_state_at_any_length(kind, options):
    def script(m):
        state, results = None, []
        for length in (3, 9, 1):
            x = noise(*((4, length) if options else (length, 4)), 3, requires_grad=True)
            y, state = m(x, state)
            results += [x, y, state]
        sum(y.sin().sum() for y in torch.utils._pytree.tree_leaves(results)).backward()
        return results, results[0].grad, [x.grad for x in m.parameters()], step(m, noise(5, 3))

    compare(lambda: kind(3, 5, bias=bool(options), **options), script)


@small
def test_changing_sizes_cost_no_new_conversion(monkeypatch):
    def make():
        forward = lambda m, x: m.layer(x).mean(1)  # noqa: E731
        return Model(forward, layer=nn.TransformerEncoderLayer(16, 2, 64, batch_first=True))

    def script(m):
        results = [step(m, noise(*size, 16)) for size in ((3, 4), (5, 6))]
        graphs = torch._dynamo.utils.counters["stats"]["unique_graphs"]
        with monkeypatch.context() as patch:
            patch.delattr(builder.Builder, "add")
            results += [step(m, noise(*size, 16)) for size in ((2, 9), (7, 3), (11, 5), (4, 13))]
        assert torch._dynamo.utils.counters["stats"]["unique_graphs"] == graphs
        return results

    compare(make, script, 0.9)


@small
def test_a_seed_repeats_a_run():
    module, x, runs = jn.accelerate(convolutional().double()), noise(3, 2, 4, 5), []
    for number in (1, 2, 1):
        seed(number)
        runs.append(module(x))
    assert torch.equal(runs[0], runs[2])
    assert not torch.equal(runs[0], runs[1])


@small
def test_two_forward_passes_a_retained_graph_and_unused_outputs():
    def script(m):
        a, b = noise(4, 2, 4, 5, requires_grad=True), noise(4, 2, 4, 5, requires_grad=True)
        first, second = m(a)[0], m(b)[0]
        (first.exp().sum() * second.sin().sum()).backward(retain_graph=True)
        m(b * 2)
        first.square().sum().backward()
        return a.grad, b.grad, [x.grad for x in m.parameters()], m.state_dict()

    module = compare(lambda: Model(lambda m, x: (m.a(x), m.spare(x)), a=convolutional(), spare=nn.Linear(5, 1)), script)
    assert module.spare.weight.grad is None


@small
def test_a_backward_pass_uses_the_weights_of_its_forward_pass():
    def script(m):
        x, others = noise(4, 2, 4, 5, requires_grad=True), {key: 2 * x for key, x in m.named_parameters()}
        first, second = m(x), torch.func.functional_call(m, others, x)
        results = [torch.autograd.grad(y.sin().sum(), [x, *m.parameters()]) for y in (first, second)]
        third = m(x)
        m[-1].weight.data = torch.zeros_like(m[-1].weight)
        m(x)
        return results, torch.autograd.grad(third.sum(), x)

    module = compare(convolutional, script)
    y = module(noise(4, 2, 4, 5))
    with torch.no_grad():
        module[-1].weight.add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


@small
@pytest.mark.parametrize(
    "make", [convolutional, lambda: Model(lambda m, x: m.a(x[:, 0])[0], a=nn.GRU(5, 3, 2, dropout=0.5))]
)
def test_second_derivatives_go_to_pytorch(make):
    def script(m):
        for _ in range(2):
            x = noise(4, 2, 4, 5, requires_grad=True)
            (slope,) = torch.autograd.grad(m(x).sin().sum(), x, create_graph=True)
            slope.square().sum().backward()
        return [x.grad for x in m.parameters()], m.state_dict()

    assert "differentiated again" in str(jn.explain(compare(make, script, 0.5)))


@small
def test_heads_that_share_no_gradient_have_a_backward_pass_each():
    def forward(m, ids):
        hidden = m.actor(m.first(ids))
        return hidden * 2, m.critic(m.second(ids)), m.probe(hidden.detach())

    def make():
        tables = {"first": nn.Embedding(9, 3), "second": nn.Embedding(9, 3)}
        return Model(forward, **tables, actor=mlp(3, 5, 2), critic=mlp(3, 5, 1), probe=nn.Linear(2, 2))

    def script(m):
        for y in m(torch.randint(9, (4,))):
            y.sin().sum().backward()
        return [x.grad for x in m.parameters()]

    compare(make, script)


@small
def test_gradients_that_pytorch_has_not_written_out():
    def script(m):
        m(noise(4, 3)).sgn().sum().backward()  # whose gradient has no memory
        m(noise(4, 3)).backward(torch._neg_view(noise(4, 2)))
        return [x.grad for x in m.parameters()]

    compare(lambda: mlp(3, 5, 2), script)


@small
def test_a_checkpoint_and_other_hooks_around_the_call():
    def script(m):
        outputs = [torch.utils.checkpoint.checkpoint(m, noise(size, 3), use_reentrant=False) for size in (9, 13, 37)]
        with torch.autograd.graph.saved_tensors_hooks(lambda x: x.to(torch.complex128), lambda x: x.real.clone()):
            outputs.append(m(noise(9, 3)))
        sum(y.sin().sum() for y in (*outputs, m(noise(9, 3)))).backward()
        return [x.grad for x in m.parameters()]

    assert report.SAVED_TENSOR_HOOKS in str(jn.explain(compare(lambda: mlp(3, 5, 2), script, 0.05)))


EDGES = {
    "no differentiable output": lambda y: y.sigmoid() > 0.5,
    "a root after ReLU": lambda y: y.relu().sqrt(),
    "sign": lambda y: y.sign(),
    "ties in dilated pooling": lambda y: F.max_pool2d(y, 2, 1, 0, 2),
    "a norm below one": lambda y: y.relu().norm(0.5, -1),
}


@small
@pytest.mark.parametrize("name", EDGES)
def test_edge_cases_of_gradients(name):
    def script(m):
        x = noise(2, 1, 4, 4).sign().requires_grad_()
        y = m(x)
        return y, y.requires_grad and torch.autograd.grad(y.sum(), [x, *m.parameters()])

    compare(lambda: Model(lambda m, x: EDGES[name](m.a(x)), a=nn.Conv2d(1, 3, 1)), script)


@small
def test_pytorchs_own_transforms_and_tracers():
    def script(m):
        x = noise(4, 3)
        jacobian = torch.autograd.functional.jacobian(m, x, vectorize=True)
        by_func = torch.func.vmap(torch.func.jacrev(m))(x), torch.func.jvp(m, (x,), (x,))
        return jacobian, by_func, torch.fx.symbolic_trace(m)(x), torch.export.export(m, (x,)).module()(x)

    compare(lambda: mlp(3, 5, 2), script)


@small
def test_sparse_gradients_and_sparse_tensors():
    def forward(m, ids, links):
        return m.a(torch.sparse.mm(links, m.a(m.table(ids))))

    def make():
        return Model(forward, table=nn.Embedding(9, 3, sparse=True), a=nn.Linear(3, 3))

    module = compare(make, lambda m: step(m, torch.randint(9, (4,)), noise(4, 4).relu().to_sparse()))
    assert module.table.weight.grad.is_sparse


@small
@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
def test_an_encoder_gives_zeros_at_padding_in_inference():
    def script(m):
        x, mask = noise(3, 6, 4), torch.arange(6) >= torch.tensor([[6], [2], [4]])
        trained = step(m, x, src_key_padding_mask=mask)
        with torch.no_grad():
            return trained, m.eval()(x, src_key_padding_mask=mask), m(x)

    compare(lambda: nn.TransformerEncoder(nn.TransformerEncoderLayer(4, 2, 5, batch_first=True), 2), script, 0.3)


@small
def test_threads_may_share_a_module():
    module, inputs, results = jn.accelerate(mlp(3, 50, 2).double()), noise(4, 30, 3), {}
    expected = [module(x) for x in inputs]
    threads = [
        threading.Thread(target=lambda i=i: results.update({i: [module(inputs[i]) for _ in range(50)]}))
        for i in range(4)
    ]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert_same([results[i] for i in range(4)], [[y] * 50 for y in expected], 0)


@small
def test_a_wrong_translation_is_caught_by_its_first_result(monkeypatch):
    monkeypatch.setitem(builder.Builder.handlers, "relu", builder.Builder.handlers["tanh"])
    plain, x = mlp(3, 5, 2), torch.randn(4, 3)
    fast = jn.accelerate(copy.deepcopy(plain))
    with pytest.warns(UserWarning, match="differed from PyTorch's"):
        assert_same(fast(x), plain(x))


def test_the_module_is_changed_in_place_and_its_copies_are_plain(tmp_path):
    module = nn.ModuleDict({"a": mlp(3, 5, 2), "b": nn.GRU(2, 2)})
    before = type(module), list(module.state_dict()), inspect.signature(module.a.forward), pickle.dumps(module)
    assert jn.accelerate(module) is module
    assert jn.accelerate(module) is module
    assert before[:3] == (type(module), list(module.state_dict()), inspect.signature(module.a.forward))
    assert len(pickle.dumps(module)) == len(before[3])
    assert all(each._compiled_call_impl is None for each in copy.deepcopy(module).modules())
    torch.save(module, tmp_path / "module")
    code = "import sys; sys.modules['jitnet'] = None; import torch; m = torch.load('module', weights_only=False); "
    assert run_python(code + "print(m.b(m.a(torch.ones(4, 3)))[0].shape)", cwd=tmp_path) == "torch.Size([4, 2])"
    normalized = jn.accelerate(nn.utils.parametrizations.weight_norm(nn.Linear(2, 2)))
    assert copy.deepcopy(normalized)._compiled_call_impl is None


def test_sizes_decide_and_a_model_that_gains_nothing_says_so_once():
    module = jn.accelerate(Model(None, actor=mlp(8, 256, 4), critic=mlp(8, 8, 1)))
    assert str(jn.explain(module)) == "Nothing has run yet."
    with warnings.catch_warnings(record=True, action="always") as caught:
        for _ in range(11):
            module.actor(torch.ones(8))
            module.critic(torch.ones(8))
    (warning,) = (each for each in caught if "accelerated" in str(each.message))
    assert "Nothing of Model was accelerated" in str(warning.message)
    assert warning.filename == __file__
    assert jn.explain(module).share == 0
    assert " 11 " in str(jn.explain(module.critic))
    module.actor(torch.ones(4096, 8))
    assert jn.explain(module).share == pytest.approx(4096 * 3072 / (4107 * 3072 + 11 * 72))
    assert report.TOO_SMALL in str(jn.explain(module))


def test_a_function_and_the_named_back_end():
    module, x = mlp(64, 512, 64), torch.randn(512, 64)
    function = jn.accelerate(lambda x, scale=1: module(x).sum() * scale)
    assert_same(function(x, scale=2), module(x).sum() * 2, 1e-4)
    assert jn.explain(function).share == 1
    compiled = torch.compile(module, backend="jitnet")
    assert_same(compiled(x), module(x), 1e-4)
    assert jn.explain(compiled).share == 1
    assert not torch._dynamo.config.suppress_errors


def test_tensors_on_another_device_stay_in_pytorch():
    module = jn.accelerate(mlp(64, 512, 64).to("meta"))
    with pytest.warns(UserWarning, match="tensors on meta"):
        assert module(torch.empty(512, 64, device="meta")).is_meta


def test_misuse():
    with pytest.raises(jn.ArgumentTypeError, match=r"takes a torch\.nn\.Module or a function"):
        jn.accelerate(io.BytesIO())
    with pytest.raises(jn.ArgumentError, match=r"a function from jn\.accelerate"):
        jn.explain(len)


@pytest.mark.parametrize("name", ["message_passing", "best_two_experts"])
def test_operations_on_indices_join_the_region(name, any_size_pays):  # noqa: F811
    module = compare(ZOO[name].make, lambda module: step(module, noise(6, 5, ZOO[name].shapes[0][-1])))
    assert not re.search("index_add|scatter|topk|sort", str(jn.explain(module))), jn.explain(module)
