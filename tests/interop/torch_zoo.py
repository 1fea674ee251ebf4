"""PyTorch models that are as unlike each other as may be, written as people write them."""

import math
from typing import NamedTuple

import torch
from torch import nn
from torch.nn import functional as F
from torch.nn.utils import parametrizations


class Entry(NamedTuple):
    make: type
    shapes: list  # of one sample of each input, in jitnet
    takes_first: bool  # whether PyTorch has the inputs' channels first
    gives_first: bool
    vocabulary: int  # of the first input, if that holds tokens


ZOO = {}


def entry(*shapes, takes_first=False, gives_first=False, vocabulary=0):
    def register(make):
        ZOO[make.__name__] = Entry(make, list(shapes), takes_first, gives_first, vocabulary)
        return make

    return register


class Model(nn.Module):
    def __init__(self, function, **members):
        super().__init__()
        self.function = function
        for name, member in members.items():
            is_buffer = torch.is_tensor(member) and not isinstance(member, nn.Parameter)
            self.register_buffer(name, member) if is_buffer else setattr(self, name, member)

    def forward(self, *inputs):
        return self.function(self, *inputs)


def learned(*shape):
    return nn.Parameter(torch.randn(shape))


@entry((None,), vocabulary=11)
def tied_gpt_with_attention_by_hand():
    def forward(m, ids):
        batch, steps = ids.size()
        x = m.tokens(ids) + m.places(torch.arange(steps, device=ids.device))
        q, k, v = (each.view(batch, steps, 2, 4).transpose(1, 2) for each in m.qkv(m.norm(x)).split(8, dim=2))
        scores = (q @ k.transpose(-2, -1)) * (1 / math.sqrt(k.size(-1)))
        weights = F.softmax(scores.masked_fill(m.past[:, :, :steps, :steps] == 0, float("-inf")), dim=-1)
        return m.head(F.gelu(x + (weights @ v).transpose(1, 2).contiguous().view(batch, steps, 8), approximate="tanh"))

    layers = {"tokens": nn.Embedding(11, 8), "places": nn.Embedding(20, 8), "qkv": nn.Linear(8, 24)}
    past = torch.tril(torch.ones(20, 20)).view(1, 1, 20, 20)
    model = Model(forward, **layers, norm=nn.LayerNorm(8, bias=False), head=nn.Linear(8, 11, bias=False), past=past)
    model.head.weight = model.tokens.weight
    return model


@entry((None,), vocabulary=7)
def padded_text_encoder():
    def forward(m, ids):
        is_padding = ids == 0
        is_padding = is_padding & (torch.arange(ids.shape[1]) > 0)
        x = m.encoder(m.table(ids) * math.sqrt(8) + m.waves[: ids.size(1)], src_key_padding_mask=is_padding)
        return (x * (~is_padding).unsqueeze(-1)).sum(1) / ids.size(1)

    encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 12, 0, batch_first=True), 2, None, False)
    waves = torch.sin(torch.arange(30 * 8.0)).view(30, 8)
    return Model(forward, table=nn.Embedding(7, 8, padding_idx=0), encoder=encoder, waves=waves)


@entry((5, 8), (3, 8))
def encoder_and_decoder():
    def forward(m, source, target):
        mask = nn.Transformer.generate_square_subsequent_mask(target.size(1), dtype=target.dtype)
        return m.both(source.transpose(0, 1), target.transpose(0, 1), tgt_mask=mask).permute(1, 0, 2)

    return Model(forward, both=nn.Transformer(8, 2, 1, 1, 6, 0, norm_first=True))


@entry((4, 6), (None, 3))
def cross_attention_with_its_weights():
    attention = nn.MultiheadAttention(6, 3, kdim=3, vdim=3, batch_first=True)

    def forward(m, x, context):
        y, weights = m.attention(x, context, context)
        return {"y": y, "focus": weights.amax(-1)}

    return Model(forward, attention=attention)


@entry((8, 8, 3), takes_first=True)
def vision_transformer():
    def forward(m, x):
        x = m.patches(x).flatten(2).transpose(1, 2)
        x = torch.cat([m.token.expand(len(x), -1, -1), x], 1) + m.places
        q, k, v = m.qkv(x).reshape(len(x), 5, 3, 2, 3).permute(2, 0, 3, 1, 4).unbind(0)
        y = F.scaled_dot_product_attention(q, k, v, attn_mask=m.table[m.offsets].permute(2, 0, 1))
        return (x + m.gamma * y.transpose(1, 2).flatten(2))[:, 0]

    offsets = torch.arange(5)[:, None] - torch.arange(5) + 4
    bare = {"token": learned(1, 1, 6), "places": learned(1, 5, 6), "gamma": learned(6), "table": learned(9, 2)}
    return Model(forward, patches=nn.Conv2d(3, 6, 4, 4), qkv=nn.Linear(6, 18), offsets=offsets, **bare)


@entry((6, 8))
def llama_block():
    def turned(x):
        angles = torch.outer(torch.arange(x.shape[-2]).to(x.dtype), torch.tensor([1.0, 0.125])).repeat(1, 2)
        first, second = x.chunk(2, -1)
        return x * angles.cos() + torch.cat([-second, first], -1) * angles.sin()

    def forward(m, x):
        h = m.norm(x)
        q, (k, v) = m.q(h).unflatten(-1, (4, 4)).transpose(1, 2), m.kv(h).view(-1, 6, 4, 4).transpose(1, 2).chunk(2, 1)
        y = F.scaled_dot_product_attention(turned(q), turned(k), v, is_causal=True, enable_gqa=True)
        gate, value = y.transpose(1, 2).reshape(-1, 6, 16).chunk(2, -1)
        return x + F.silu(gate) * value

    return Model(forward, norm=nn.RMSNorm(8, 1e-6), q=nn.Linear(8, 16, False), kv=nn.Linear(8, 16, False))


@entry((4, 4, 4), takes_first=True)
def shifted_windows():
    def forward(m, x):
        x = torch.roll(x.permute(0, 2, 3, 1), (-1, -1), (1, 2))
        windows = x.view(-1, 2, 2, 2, 2, 4).permute(0, 1, 3, 2, 4, 5).reshape(-1, 4, 4)
        windows = m.attention(windows, windows, windows, need_weights=False)[0]
        return windows.reshape(x.shape[0], -1)

    return Model(forward, attention=nn.MultiheadAttention(4, 2, batch_first=True))


@entry((7, 7, 4), takes_first=True)
def mobile_block_with_a_gate():
    def forward(m, x):
        y = m.body(x)
        y = y * F.hardsigmoid(m.gate(F.adaptive_avg_pool2d(y, 1)))
        y = y.view(-1, 2, 4, 4, 4).transpose(1, 2).reshape(-1, 8, 4, 4)  # the channels are shuffled
        return F.max_pool2d(y, 3, 2, ceil_mode=True).flatten(1)

    body = [nn.Conv2d(4, 8, 1, bias=False), nn.BatchNorm2d(8), nn.ReLU6(True), nn.Conv2d(8, 8, 3, 2, 1, groups=8)]
    return Model(forward, body=nn.Sequential(*body, nn.Hardswish()), gate=nn.Conv2d(8, 8, 1))


@entry((6, 6, 1), takes_first=True, gives_first=True)
def u_net():
    def forward(m, x):
        skip = m.norm(m.first(x))
        low = F.interpolate(
            m.low(F.avg_pool2d(skip, 3, 2, 1, count_include_pad=False)),
            size=(5, 6),
            mode="bilinear",
            align_corners=True,
        )
        return m.last(torch.cat([skip, F.pad(low, (0, 0, 0, 1))], 1))

    first = nn.Conv2d(1, 4, 3, padding=1, padding_mode="reflect")
    low = nn.Sequential(nn.Conv2d(4, 3, 1), nn.PReLU(3), nn.InstanceNorm2d(3, affine=True))
    return Model(forward, first=first, norm=nn.GroupNorm(2, 4), low=low, last=nn.Conv2d(7, 1, 1))


@entry((None, 3), takes_first=True, gives_first=True)
def causal_convolutions_with_weight_norm():
    def forward(m, x):
        return torch.tanh(m.conv(x)[:, :, :-4]) + m.skip(x)

    return Model(
        forward, conv=parametrizations.weight_norm(nn.Conv1d(3, 4, 3, padding=4, dilation=2)), skip=nn.Conv1d(3, 4, 1)
    )


@entry((5, 5, 4), takes_first=True, gives_first=True)
def autoencoder_with_a_tied_kernel():
    def forward(m, x):
        code = F.elu(m.conv(x))
        return F.conv_transpose2d(code, m.conv.weight, m.offset, stride=2, padding=1, output_padding=(1, 0), groups=2)

    return Model(forward, conv=nn.Conv2d(4, 6, 3, 2, 1, groups=2), offset=learned(4))


@entry((3, 3, 2), takes_first=True, gives_first=True)
def super_resolution():
    def forward(m, x):
        return F.pixel_shuffle(m.conv(F.pad(x, (1, 1, 1, 1), mode="circular")), 2) + F.interpolate(
            x, scale_factor=2, mode="bicubic"
        )

    return Model(forward, conv=nn.Conv2d(2, 8, 3))


@entry((3, 4, 4, 2), takes_first=True)
def video_classifier():
    layers = [nn.Conv3d(2, 3, 2, padding="same"), nn.BatchNorm3d(3, affine=False), nn.Mish(), nn.AdaptiveMaxPool3d(2)]
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(24, 2), nn.LogSoftmax(1))


@entry((5, 3), (4, 2))
def sequence_to_sequence():
    def forward(m, source, target):
        memory, state = m.encoder(source)
        y = m.decoder(target, state)[0]
        return torch.bmm(torch.einsum("bid,bjd->bij", y, memory).softmax(2), memory)

    return Model(forward, encoder=nn.LSTM(3, 4, 2, batch_first=True), decoder=nn.LSTM(2, 4, 2, batch_first=True))


@entry((None, 3))
def bidirectional_tagger():
    def forward(m, x):
        steps, last = m.rnn(x)
        return steps, last.transpose(0, 1).flatten(1)

    return Model(forward, rnn=nn.GRU(3, 2, 2, batch_first=True, bidirectional=True))


@entry((4, 3))
def cell_in_a_loop_that_writes_in_place():
    def forward(m, x):
        h, out = x.new_zeros(x.size(0), 5), torch.zeros(x.size(0), 4, 5, dtype=x.dtype)
        for step in range(x.size(1)):
            h = m.cell(x[:, step], h)
            out[:, step] = h
        out[..., ::2] *= 3
        return out

    return Model(forward, cell=nn.GRUCell(3, 5))


@entry((3,), (2,), vocabulary=9)
def factorization_machine():
    def forward(m, ids, numbers):
        e = m.table(ids + m.starts)
        pairs = (e.sum(1) ** 2 - e.pow(2).sum(1)).sum(1) / 2
        return torch.sigmoid(pairs / 9 + numbers @ m.weights + F.one_hot(ids[:, 0], 9).to(e.dtype) @ m.levels)

    starts = torch.tensor([0, 9, 18])
    return Model(forward, table=nn.Embedding(27, 4), starts=starts, weights=learned(2), levels=learned(9))


@entry((5, 3), (5, 5))
def graph_convolution():
    def forward(m, x, edges):
        linked = (edges > 0).to(x.dtype) + torch.eye(5)
        scale = linked.sum(-1).rsqrt()
        x = F.leaky_relu(scale.unsqueeze(2) * linked * scale.unsqueeze(1) @ m.mix(x), 0.1)
        return torch.cat([x.max(dim=1).values, x.std(1), x.logsumexp(1)], -1)

    return Model(forward, mix=nn.Linear(3, 4))


@entry((4,))
def mixture_of_experts():
    def forward(m, x):
        shares = m.router(x).softmax(-1)
        every = torch.stack([expert(x) for expert in m.experts], 1)
        best = shares.argmax(-1)
        return every[torch.arange(x.shape[0]), best] * shares.gather(1, best[:, None]) + F.glu(every, -1).mean(
            (1, 2)
        ).unsqueeze(1)

    return Model(forward, router=nn.Linear(4, 3), experts=nn.ModuleList(nn.Linear(4, 2) for _ in range(3)))


@entry((4,), (4,))
def twins_that_look_across_the_batch():
    def forward(m, a, b):
        a, b = F.normalize(m.tower(a), dim=1), F.normalize(m.tower(b), dim=1)
        return (m.temperature.exp() * a @ b.T).logsumexp(1) - F.cosine_similarity(a, b)

    return Model(forward, tower=nn.Linear(4, 3), temperature=nn.Parameter(torch.tensor(0.5)))


@entry((4,))
def frozen_parts_and_an_adapter():
    def forward(m, x):
        with torch.no_grad():
            teacher = m.teacher(x)
        h = m.live(m.kept(m.base(x))) + x @ m.down @ m.up
        return h - teacher + h.detach() ** 2

    model = Model(
        forward, base=nn.Linear(4, 3).requires_grad_(False), teacher=nn.Linear(4, 3), down=learned(4, 2),
        up=learned(2, 3), kept=nn.BatchNorm1d(3), live=nn.BatchNorm1d(3).requires_grad_(False),
    )  # fmt: skip
    model.kept.eval()
    return model


@entry((4,))
def another_path_in_training():
    def forward(m, x):
        x = m.body(x)
        return x + 0.3 * m.auxiliary(x) if m.training else x.clamp(-0.5, 0.5)

    return Model(forward, body=nn.Linear(4, 3), auxiliary=nn.Linear(3, 3))


@entry((6,))
def coupling_flow():
    def forward(m, x):
        left, right = x.split([2, 4], 1)
        log_scale, shift = m.net(left).chunk(2, 1)
        y = torch.cat([left, right * log_scale.tanh().exp() + shift], 1).flip(1)[:, m.order]
        return y, -0.5 * y.square().sum(1) + torch.where(log_scale > 0, log_scale, F.softplus(log_scale)).sum(1)

    return Model(forward, net=nn.Linear(2, 8), order=torch.tensor([3, 1, 5, 0, 2, 4]))


@entry((12, 2))
def patch_forecaster():
    def forward(m, x):
        mean, spread = x.mean(1, keepdim=True), x.var(1, keepdim=True, unbiased=False).sqrt()
        patches = ((x - mean) / spread).cumsum(1).transpose(1, 2).unfold(-1, 4, 2)
        y = m.head(m.norm(m.embed(patches.reshape(-1, 5, 4))).flatten(1))
        return y.view(-1, 2, 3).permute(0, 2, 1) * spread + mean

    return Model(forward, embed=nn.Linear(4, 3), norm=nn.LayerNorm((5, 3)), head=nn.Linear(15, 3))


@entry((2,), ())
def diffusion_step_with_a_bilinear_layer():
    def forward(m, x, time):
        angles = time[:, None] * torch.exp(-torch.arange(3) / 2)[None]
        return m.both(torch.sin(x @ m.features), torch.cat([angles.sin(), angles.cos()], -1))

    return Model(forward, features=torch.randn(2, 40), both=nn.Bilinear(40, 6, 2))


@entry((None, 3), (4,))
def recurrence_from_a_given_state():
    def forward(m, x, first):
        states = torch.stack([first, first.sin()])
        y, (h, c) = m.lstm(x, (states, m.cell.expand(-1, x.shape[0], -1)))
        return m.gru(y, h[:1] * c[1:])[0]

    lstm, gru = nn.LSTM(3, 4, batch_first=True, bidirectional=True), nn.GRU(8, 4, batch_first=True)
    return Model(forward, lstm=lstm, gru=gru, cell=learned(2, 1, 4))


@entry((5, 3))
def message_passing():
    def forward(m, x):
        messages = m.edge(x[:, m.sources])
        places = m.targets[None, :, None].expand_as(messages)
        found = [torch.zeros_like(x).index_add(1, m.targets, messages, alpha=0.5), x.scatter_add(1, places, messages)]
        found.append(x.scatter(1, places, messages))
        for reduce in ("sum", "mean", "amax", "amin"):
            found += [x.scatter_reduce(1, places, messages, reduce, include_self=each) for each in (False, True)]
        return m.node(torch.cat(found, -1))

    sources, targets = torch.tensor([[0, 1, 2, 3, 3, 4, 1], [1, 0, 1, 1, 4, 3, 3]])
    return Model(forward, edge=nn.Linear(3, 3), node=nn.Linear(33, 4), sources=sources, targets=targets)


@entry((None, 4))
def best_two_experts():
    def forward(m, x):
        scores = m.gate(x)
        best, chosen = scores.topk(2)
        shares = torch.zeros_like(scores).scatter(-1, chosen, best.softmax(-1))
        y = (m.experts(x).unflatten(-1, (5, 3)) * shares[..., None]).sum(-2)
        return y.sort(descending=True).values + y.argsort(-1) + scores.topk(3, largest=False).values

    return Model(forward, gate=nn.Linear(4, 5), experts=nn.Linear(4, 15))
