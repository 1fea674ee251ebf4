import copy

import numpy as np
import pytest
import safetensors.numpy

import jitnet as jn
from jitnet.networks.network import one_or_list
from jitnet.primitives.arrangement import Transpose
from tests.support import assert_close, run_python

torch = pytest.importorskip("torch")
nn, F = torch.nn, torch.nn.functional

from tests.interop.torch_zoo import ZOO, Model  # noqa: E402


def block(before, after, stride):
    def forward(m, x):
        y = m.bn2(m.conv2(F.relu(m.bn1(m.conv1(x)))))
        y += m.downsample(x)
        return y.relu()

    skip = [nn.Conv2d(before, after, 1, stride, bias=False), nn.BatchNorm2d(after)] if stride > 1 else [nn.Identity()]
    convolutions = {
        "conv1": nn.Conv2d(before, after, 3, stride, 1, bias=False),
        "conv2": nn.Conv2d(after, after, 3, 1, 1, bias=False),
    }
    return Model(
        forward, **convolutions, bn1=nn.BatchNorm2d(after), bn2=nn.BatchNorm2d(after), downsample=nn.Sequential(*skip)
    )


def resnet():
    def forward(m, x):
        x = m.layer4(m.layer3(m.layer2(m.layer1(F.max_pool2d(torch.relu(m.bn1(m.conv1(x))), 3, 2, 1)))))
        return m.fc(torch.flatten(F.adaptive_avg_pool2d(x, (1, 1)), 1))

    widths = [64, 64, 128, 256, 512]
    stages = {
        f"layer{i}": nn.Sequential(block(widths[i - 1], widths[i], min(i, 2)), block(widths[i], widths[i], 1))
        for i in range(1, 5)
    }
    return Model(
        forward, conv1=nn.Conv2d(3, 64, 7, 2, 3, bias=False), bn1=nn.BatchNorm2d(64), **stages, fc=nn.Linear(512, 1000)
    )


def last_states(m, x):
    _, (h, _) = m.rnn(m.table(x))
    return torch.cat([h[-2], h[-1]], dim=1)


def unpooled(m, x):
    y, where = m.pool(x)
    return m.unpool(y.tanh(), where)


ACTIVATIONS = [
    nn.ELU(0.5),
    nn.SELU(),
    nn.SiLU(),
    nn.Mish(),
    nn.GELU(),
    nn.LeakyReLU(0.2),
    nn.Softplus(2),
    nn.Softsign(),
    nn.Hardtanh(),
]
# The module, the input's shape in jitnet, and whether PyTorch has the input's and the output's channels first
MODELS = {
    "one layer": (lambda: nn.Linear(3, 2), (3,), False, False),
    "activations": (
        lambda: nn.Sequential(
            nn.Linear(3, 4),
            nn.LayerNorm(4),
            nn.BatchNorm1d(4),
            *ACTIVATIONS,
            nn.Dropout(),
            nn.Softmax(1),
            nn.LogSoftmax(-1),
        ),
        (3,),
        False,
        False,
    ),
    "lenet": (
        lambda: Model(
            lambda m, x: m.fc(F.dropout(F.avg_pool2d(m.conv(x / 255), 2), 0.2, m.training).view(x.size(0), -1)),
            conv=nn.Conv2d(2, 4, 3),
            fc=nn.Linear(24, 5),
        ),
        (6, 8, 2),
        True,
        False,
    ),
    "residual": (lambda: nn.Sequential(block(3, 3, 1), block(3, 5, 2)), (6, 7, 3), True, True),
    "joins": (
        lambda: Model(
            lambda m, x: torch.cat([m.a(x) * x, 1 + m.a(x), x - m.a(x)], 1).mean((2, 3)),
            a=nn.Conv2d(3, 3, 3, padding="same"),
        ),
        (4, 5, 3),
        True,
        False,
    ),
    "decoder": (
        lambda: nn.Sequential(
            nn.Linear(3, 24),
            nn.Unflatten(1, (4, 2, 3)),
            nn.ConvTranspose2d(4, 2, 3, 2, 1, 1),
            nn.Upsample(scale_factor=2),
        ),
        (3,),
        False,
        True,
    ),
    "unpooling": (
        lambda: Model(unpooled, pool=nn.MaxPool2d(2, return_indices=True), unpool=nn.MaxUnpool2d(2)),
        (4, 6, 2),
        True,
        True,
    ),
    "signal": (lambda: nn.Sequential(nn.Conv1d(4, 4, 2), nn.BatchNorm1d(4), nn.Flatten()), (4, 4), True, False),
    "convolution and lstm": (
        lambda: Model(
            lambda m, x: m.rnn(m.conv(x.transpose(1, 2)).permute(0, 2, 1))[0][:, -1, :],
            conv=nn.Conv1d(3, 4, 2),
            rnn=nn.LSTM(4, 5, 2, batch_first=True),
        ),
        (None, 3),
        False,
        False,
    ),
    "gru": (
        lambda: Model(
            lambda m, x: m.rnn(x, torch.zeros(1, x.size(0), 4).to(x.device))[1].squeeze(0),
            rnn=nn.GRU(3, 4, bias=False, batch_first=True),
        ),
        (6, 3),
        False,
        False,
    ),
    "text": (
        lambda: Model(
            last_states,
            table=nn.Embedding(9, 3),
            rnn=nn.LSTM(3, 4, 2, batch_first=True, dropout=0.1, bidirectional=True),
        ),
        (None,),
        False,
        False,
    ),
}


@pytest.mark.parametrize("name", MODELS)
def test_conversion(name):
    torch.manual_seed(0)
    make, shape, takes_first, gives_first = MODELS[name]
    module, size = make(), (5, *(size or 7 for size in shape))
    x = (
        np.random.default_rng(1).integers(9, size=size)
        if name == "text"
        else np.random.default_rng(1).standard_normal(size, np.float32)
    )
    given = torch.tensor(x).movedim(-1, 1).contiguous() if takes_first else torch.tensor(x)
    module(given)  # in training mode, which moves the running statistics
    net = jn.from_torch(module, shape)
    assert module.training
    expected = module.eval()(given).detach()
    assert_close(net.copy().predict(x), (expected.movedim(1, -1) if gives_first else expected).numpy())


def inputs_of(entry, batch=5, steps=7):
    """For jitnet, and for PyTorch."""
    rng = np.random.default_rng(batch)
    arrays = [rng.normal(size=(batch, *(size or steps for size in shape))) for shape in entry.shapes]
    arrays[0] = rng.integers(entry.vocabulary, size=arrays[0].shape) if entry.vocabulary else arrays[0]
    tensors = [torch.tensor(np.moveaxis(x, -1, 1) if entry.takes_first else x).contiguous() for x in arrays]
    return [x if x.ndim > 1 else x[:, None] for x in arrays], tensors


def outputs_of(entry, module, tensors):
    outputs = torch.utils._pytree.tree_leaves(module(*tensors))
    return [y.movedim(1, -1) if entry.gives_first else y if y.ndim > 1 else y[:, None] for y in outputs]


def assert_same_tensors(ours, theirs, tolerance=1e-8):
    for key, tensor in theirs.items():
        if "num_batches" not in key:
            assert_close(ours[key].detach().numpy(), tensor.detach().numpy(), tolerance, 1, key)


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("name", ZOO)
def test_a_model_converts_trains_as_in_pytorch_and_goes_back(name, tmp_path):
    torch.manual_seed(0)
    entry = ZOO[name]
    module, (arrays, tensors) = entry.make().double(), inputs_of(entry)
    jn.from_torch(module, entry.shapes, dtype="float64").save(tmp_path / "net")
    net, returned, x = jn.load(tmp_path / "net"), copy.deepcopy(module), one_or_list(arrays)

    def loss(sin, outputs):
        return sum(sin(y + 1).mean() for y in (outputs if isinstance(outputs, list) else [outputs]))

    trainer = jn.Trainer(net, lambda outputs: loss(jn.ops.sin, outputs), jn.SGD(0.1, 0.5, weight_decay=0.1))
    optimizer = torch.optim.SGD(module.parameters(), 0.1, 0.5, weight_decay=0.1)
    for _ in range(3):
        optimizer.zero_grad()
        (value := loss(torch.sin, outputs_of(entry, module, tensors))).backward()
        optimizer.step()
        assert trainer.step(x) == pytest.approx(value.item(), 1e-7)
    assert_same_tensors(jn.to_torch(net, returned).state_dict(), module.state_dict(), 1e-7)
    arrays, tensors = inputs_of(entry, batch=2, steps=10)
    expected, outputs = outputs_of(entry, module.eval(), tensors), net.predict(one_or_list(arrays))
    for ours, theirs in zip(outputs if len(expected) > 1 else [outputs], expected, strict=True):
        assert_close(ours, theirs.detach().numpy(), 1e-7)


def test_images_are_not_moved_between_convolutions():
    nodes = jn.from_torch(ZOO["u_net"].make(), (6, 6, 1))._internals.timeline.nodes
    assert sum(isinstance(node.layer, Transpose) for node in nodes) <= 6  # for the two resamplings
    nodes = jn.from_torch(MODELS["joins"][0](), (4, 5, 3))._internals.timeline.nodes
    assert not any(isinstance(node.layer, Transpose) for node in nodes)


def test_noise_comes_only_where_pytorch_has_it():
    def forward(m, x):
        kept = x.new_empty(x.shape[0], 1, 1).bernoulli_(0.5) / 0.5 if m.training else 1
        return m.channels(x), x * kept, x + 2 * torch.randn_like(x), F.dropout(x, 0.75)

    net, x = jn.from_torch(Model(forward, channels=nn.Dropout1d(0.5)), (3, 4)), np.ones((2000, 3, 4))
    for outputs, spreads in ((net.forward(x, training=True), [1, 1, 2, 3**0.5]), (net.predict(x), [0, 0, 2, 3**0.5])):
        assert np.mean(outputs, (1, 2, 3)) == pytest.approx([1] * 4, abs=0.07)
        assert np.std(outputs, (1, 2, 3)) == pytest.approx(spreads, abs=0.05)
    by_channel, by_sample, *_ = net.forward(x, training=True)
    assert not np.ptp(by_channel, 2).any()
    assert not np.ptp(by_sample, (1, 2)).any()


def test_a_time_first_module_and_named_inputs():
    module, x = nn.TransformerEncoderLayer(4, 2, 5).eval(), torch.randn(3, 6, 4)
    hidden = torch.arange(6) >= torch.tensor([[6], [2], [4]])
    shapes = {"src": (None, 4), "src_key_padding_mask": (None,)}
    net = jn.from_torch(module, shapes, input_dtype=[None, torch.bool])
    expected = module(x.transpose(0, 1), src_key_padding_mask=hidden).transpose(0, 1)
    assert_close(net.predict([x.numpy(), hidden.numpy()]), expected.detach().numpy())


def test_recurrent_weights_load_both_ways():
    module = Model(None, rnn=nn.LSTM(3, 2, bidirectional=True))
    net = jn.Sequential([jn.Bidirectional(jn.LSTM(2), name="rnn")], (None, 3))
    net.load_state_dict(module.state_dict())
    other = jn.to_torch(net, Model(None, rnn=nn.LSTM(3, 2, bidirectional=True)))
    assert_same_tensors(other.state_dict(), module.state_dict())
    with pytest.raises(jn.UnknownNameError, match=r"no place for \['rnn\.weight_ih_reverse"):
        jn.to_torch(net, Model(None, rnn=nn.LSTM(3, 2)))
    with pytest.raises(jn.ShapeError, match=r"is \(12, 3\) in the module, but \(8, 3\)"):
        jn.to_torch(net, Model(None, rnn=nn.LSTM(3, 3)))


class Reversed(torch.autograd.Function):
    forward, backward = staticmethod(lambda _, x: x * 1), staticmethod(lambda _, dy: -dy)


def counting(m, x):
    m.count += 1
    return x


@pytest.mark.parametrize(
    ("module", "message"),
    [
        (nn.Conv2d(5, 3, 1), "fails on inputs of that shape.*channels last"),
        (
            Model(lambda m, x: m.part(x).median(1, True)[0] + x.lgamma(), part=Model(lambda m, x: x.cummax(1)[0])),
            r"cummax in Model \(the module 'part'\) at torch_zoo.py:\d+: jitnet has no such.*\n- median.*\n- lgamma",
        ),
        (Model(lambda m, x: x if x.sum() > 0 else -x), r"at test_torch.py:\d+: Python decides by a tensor's values"),
        (Model(lambda m, x: torch.stack(list(x))), "needs a fixed batch size"),
        (Model(lambda m, x: Reversed.apply(m.a(x)), a=nn.Conv2d(3, 1, 1)), r"in the gradient of a\.weight"),
        (Model(counting, count=torch.zeros(())), "changes count in place"),
        (nn.Embedding(5, 2, scale_grad_by_freq=True), "scale_grad_by_freq"),
        (nn.BatchNorm2d(3, momentum=None), "momentum"),
    ],
)
def test_what_cannot_be_converted_is_named(module, message):
    with pytest.raises(jn.ConversionError, match=message):
        jn.from_torch(module, (4, 4, 3))


def test_absent_biases_stay_zero_and_dropout_that_is_off_stays_off():
    module = Model(lambda m, x: F.dropout(m.rnn(x)[0], 0.5, False), rnn=nn.GRU(3, 2, bias=False, batch_first=True))
    net, x = jn.from_torch(module, (4, 3)), np.ones((2, 4, 3))
    jn.Trainer(net, "mse").step(x, x[..., :2])
    assert [key for key, value in net.state_dict().items() if not value.any()] == ["rnn.0.bias_ih", "rnn.0.bias_hh"]
    assert_close(net.forward(x, training=True), net.predict(x))


def assert_same_logits(module, path, side):
    x = np.random.default_rng(0).standard_normal((2, side, side, 3), np.float32)
    expected = module.eval()(torch.tensor(x).movedim(-1, 1)).detach().numpy()
    assert_close(jn.resnet18(path, input_shape=x.shape[1:]).predict(x), expected, 1e-4)
    assert_close(jn.from_torch(module, x.shape[1:]).predict(x), expected, 1e-4)


def test_resnet18_with_random_weights(tmp_path):
    module = resnet()
    safetensors.numpy.save_file(
        {key: value.numpy() for key, value in module.state_dict().items()}, tmp_path / "weights"
    )
    assert_same_logits(module, tmp_path / "weights", 40)
    code = "import sys; sys.modules['torch'] = None; import jitnet as jn; "
    code += "print(jn.resnet18('weights', classes=3)._internals.output_shapes)"
    assert run_python(code, cwd=tmp_path) == "[(3,)]"


def test_resnet18_with_the_published_weights():
    from huggingface_hub import hf_hub_download

    try:
        path = hf_hub_download(published := "timm/resnet18.a1_in1k", "model.safetensors")
    except OSError as error:
        pytest.skip(f"The weights cannot be downloaded: {error}")
    module = resnet()
    module.load_state_dict({key: torch.tensor(value) for key, value in safetensors.numpy.load_file(path).items()})
    assert_same_logits(module, published, 224)
