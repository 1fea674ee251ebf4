import numpy as np
import pytest
import safetensors.numpy

import jitnet as jn
from jitnet.networks.resnet import PUBLISHED
from tests.support import assert_close, run_python

torch = pytest.importorskip("torch")
nn, F = torch.nn, torch.nn.functional


class Model(nn.Module):
    def __init__(self, function, **modules):
        super().__init__()
        self.function = function
        for name, module in modules.items():
            self.add_module(name, module)

    def forward(self, x):
        return self.function(self, x)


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


@pytest.mark.parametrize(
    ("module", "message"),
    [
        (nn.Sequential(nn.Conv2d(3, 3, 1), nn.PReLU()), r"PReLU \(the module '1'\)"),
        (nn.Conv2d(3, 3, 3, padding=1, padding_mode="reflect"), "padding_mode='reflect'"),
        (nn.MaxPool2d(3, ceil_mode=True), "ceil_mode=True"),
        (nn.Conv2d(5, 3, 1), "does not suit the input"),
        (Model(lambda m, x: torch.cumsum(x, 1)), "cumsum"),
        (Model(lambda m, x: x if x.sum() > 0 else -x), "torch.fx cannot follow"),
        (Model(lambda m, x: (x.relu_(), x + 1)[1]), "does not give the module's outputs"),
    ],
)
def test_what_cannot_be_converted_is_named(module, message):
    with pytest.raises(jn.ConversionError, match=message):
        jn.from_torch(module, (4, 4, 3))


def tied():
    module = nn.Sequential(nn.Linear(3, 3), nn.Linear(3, 3))
    module[1].weight = module[0].weight
    return module


def without_gradient(m, x):
    with torch.no_grad():
        x = m.a(x)
    return m.b(x)


class KeptInEval(nn.Sequential):
    def train(self, mode=True):
        return super().train(False)


def both_outputs(m, x):
    steps, last = m.rnn(x)
    return steps, torch.cat([last[0], last[1]], 1)


@pytest.mark.parametrize(
    ("module", "message"),
    [
        (tied(), r"tied weights: 0\.weight and 1\.weight"),
        (Model(both_outputs, rnn=nn.GRU(3, 2, batch_first=True, bidirectional=True)), "tied weights"),
        (nn.Sequential(nn.Linear(3, 3), nn.Linear(3, 3).requires_grad_(False)), r"1\.weight, which is frozen"),
        (Model(without_gradient, a=nn.Linear(3, 3), b=nn.Linear(3, 3)), r"a\.weight, which gets no gradient"),
        (nn.Embedding(5, 2, padding_idx=0), "padding_idx=0"),
        (nn.Embedding(5, 2, scale_grad_by_freq=True), "scale_grad_by_freq"),
        (nn.LayerNorm(3, elementwise_affine=False), "elementwise_affine=False"),
        (nn.LayerNorm(3, bias=False), "bias=False"),
        (nn.BatchNorm1d(3, affine=False), "affine=False"),
        (nn.BatchNorm1d(3, momentum=None), "momentum=None"),
        (KeptInEval(nn.BatchNorm1d(3)), "'0', which stays in eval mode"),
        (Model(lambda m, x: 2 * x if m.training else x + 0), r"self\.training"),
    ],
)
def test_what_would_train_otherwise_is_refused_by_name(module, message):
    with pytest.raises(jn.ConversionError, match=message):
        jn.from_torch(module, (4, 3))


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
        path = hf_hub_download(PUBLISHED, "model.safetensors")
    except OSError as error:
        pytest.skip(f"The weights cannot be downloaded: {error}")
    module = resnet()
    module.load_state_dict({key: torch.tensor(value) for key, value in safetensors.numpy.load_file(path).items()})
    assert_same_logits(module, PUBLISHED, 224)
