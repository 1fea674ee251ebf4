"""As a user of PyTorch would write them. One without a `loss` is a classifier."""

import torch
from jitnet.benchmarks.written.edges import FEATURES, edges
from jitnet.benchmarks.written.solver import runge_kutta
from torch import Tensor, nn
from torch.nn import functional as f


class Vae(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.encoder = nn.ModuleList([nn.Linear(784, 400), nn.Linear(400, 40)])
        self.decoder = nn.ModuleList([nn.Linear(20, 400), nn.Linear(400, 784)])

    def loss(self, x: Tensor, target: Tensor) -> Tensor:
        mean, log_var = self.encoder[1](self.encoder[0](x).relu_()).chunk(2, 1)
        logits = self.decoder[1](self.decoder[0](mean + torch.randn_like(mean) * (log_var / 2).exp()).relu_())
        spread = (log_var.exp() + mean**2 - 1 - log_var).sum() / 2
        return (f.binary_cross_entropy_with_logits(logits, target, reduction="sum") + spread) / len(x)


class Autoencoder(nn.Module):
    def __init__(self, hidden: int, code: int) -> None:
        super().__init__()
        self.layers = nn.ModuleList(map(nn.Linear, (784, hidden, code, hidden), (hidden, code, hidden, 784)))

    def forward(self, x: Tensor) -> Tensor:
        for layer in list(self.layers)[:-1]:
            x = layer(x).relu_()
        return self.layers[-1](x)

    def loss(self, x: Tensor, target: Tensor) -> Tensor:
        return f.mse_loss(self(x), target)


class Pinn(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.layers = nn.ModuleList(map(nn.Linear, (2, 32, 32, 32), (32, 32, 32, 1)))

    def loss(self, points: Tensor, target: Tensor) -> Tensor:
        u = points.requires_grad_()
        for layer in list(self.layers)[:-1]:
            u = layer(u).tanh()
        u = self.layers[-1](u)[:, 0]
        (slopes,) = torch.autograd.grad(u.sum(), points, create_graph=True)
        (curvature,) = torch.autograd.grad(slopes[:, 1].sum(), points, create_graph=True)
        return f.mse_loss(slopes[:, 0] + u * slopes[:, 1] - 0.01 * curvature[:, 1], target)


class Block(nn.Module):
    def __init__(self, channels: int) -> None:
        super().__init__()
        self.convs = nn.ModuleList(nn.Conv2d(channels, channels, 3, padding=1, bias=False) for _ in range(2))
        self.norms = nn.ModuleList(nn.GroupNorm(8, channels) for _ in range(2))
        self.squeeze, self.excite = nn.Linear(channels, channels // 4), nn.Linear(channels // 4, channels)

    def forward(self, x: Tensor) -> Tensor:
        y = self.norms[0](self.convs[0](x)).relu_()
        y = self.norms[1](self.convs[1](y))
        gate = self.excite(self.squeeze(y.mean((2, 3))).relu_()).sigmoid()
        return (x + y * gate[:, :, None, None]).relu_()


class Residual(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.stems = nn.ModuleList([nn.Conv2d(3, 32, 3, padding=1), nn.Conv2d(32, 64, 3, 2, 1)])
        self.blocks, self.head = nn.ModuleList([Block(32), Block(64)]), nn.Linear(64, 10)

    def forward(self, x: Tensor) -> Tensor:
        for stem, block in zip(self.stems, self.blocks, strict=True):
            x = block(stem(x).relu_())
        return self.head(x.mean((2, 3)))


class Sparse(nn.Module):
    def __init__(self, rows: int) -> None:
        super().__init__()
        self.table, self.hidden, self.head = nn.Embedding(rows, 32, sparse=True), nn.Linear(256, 64), nn.Linear(64, 10)

    def forward(self, ids: Tensor) -> Tensor:
        return self.head(self.hidden(self.table(ids).flatten(1)).relu_())


class Attention(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.in_proj_weight = nn.Parameter(torch.randn(3 * width, width) / width**0.5)
        self.in_proj_bias, self.out_proj, self.heads = (
            nn.Parameter(torch.zeros(3 * width)),
            nn.Linear(width, width),
            heads,
        )

    def forward(self, x: Tensor) -> Tensor:
        parts = f.linear(x, self.in_proj_weight, self.in_proj_bias).chunk(3, -1)
        q, k, v = (each.unflatten(-1, (self.heads, -1)).transpose(1, 2) for each in parts)
        return self.out_proj(f.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2))


class GptBlock(nn.Module):
    def __init__(self, width: int, heads: int, hidden: int) -> None:
        super().__init__()
        self.self_attn, self.norm1, self.norm2 = Attention(width, heads), nn.LayerNorm(width), nn.LayerNorm(width)
        self.linear1, self.linear2 = nn.Linear(width, hidden), nn.Linear(hidden, width)

    def forward(self, x: Tensor) -> Tensor:
        x = x + self.self_attn(self.norm1(x))
        return x + self.linear2(f.gelu(self.linear1(self.norm2(x))))


class Gpt(nn.Module):
    def __init__(self, tokens: int, steps: int, blocks: int, width: int, heads: int, hidden: int) -> None:
        super().__init__()
        self.tokens, self.places, self.norm = (
            nn.Embedding(tokens, width),
            nn.Embedding(steps, width),
            nn.LayerNorm(width),
        )
        self.blocks = nn.Sequential(*(GptBlock(width, heads, hidden) for _ in range(blocks)))

    def forward(self, ids: Tensor) -> Tensor:
        return f.linear(self.norm(self.blocks(self.tokens(ids) + self.places.weight)), self.tokens.weight)


class Cell(nn.Module):
    def __init__(self, units: int) -> None:
        super().__init__()
        self.inputs, self.head = nn.Linear(16, 2 * units, bias=False), nn.Linear(units, 10)
        self.gate, self.update = (nn.Linear(units, units, bias=False) for _ in range(2))

    def forward(self, x: Tensor) -> Tensor:
        h = x.new_zeros(len(x), self.gate.in_features)
        for projected in self.inputs(x).unbind(1):
            for_gate, for_update = projected.chunk(2, 1)
            gate = (for_gate + self.gate(h)).sigmoid()
            h = (1 - gate) * h + gate * (for_update + self.update(gate * h)).tanh()
        return self.head(h)


class Spiking(nn.Module):
    def __init__(self, units: int) -> None:
        super().__init__()
        self.inputs, self.head = nn.Linear(32, units), nn.Linear(units, 10)
        self.recurrent = nn.Linear(units, units, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        voltage = spikes = x.new_zeros(len(x), self.head.in_features)
        every_step = []
        for current in self.inputs(x).unbind(1):
            voltage = 0.9 * voltage + current + self.recurrent(spikes) - spikes
            surrogate = (4 * (voltage - 1)).sigmoid()
            spikes = surrogate + ((voltage > 1).float() - surrogate).detach()
            every_step.append(spikes)
        return self.head(torch.stack(every_step).mean(0))


class Ode(nn.Module):
    def __init__(self, steps: int) -> None:
        super().__init__()
        self.steps, self.head = steps, nn.Linear(4, 10)
        self.layers = nn.ModuleList(map(nn.Linear, (4, 64, 64), (64, 64, 4)))

    def slope(self, y: Tensor) -> Tensor:
        return self.layers[2](self.layers[1](self.layers[0](y).tanh()).tanh())

    def forward(self, y: Tensor) -> Tensor:
        for _ in range(self.steps):
            y = runge_kutta(self.slope, y, 1 / self.steps)
        return self.head(y)


class WrittenGru(nn.Module):
    def __init__(self, units: int) -> None:
        super().__init__()
        self.inputs, self.state, self.head = nn.Linear(8, 3 * units), nn.Linear(units, 3 * units), nn.Linear(units, 10)

    def forward(self, x: Tensor) -> Tensor:
        h = x.new_zeros(len(x), self.head.in_features)
        for projected in self.inputs(x).unbind(1):
            given, own = projected.chunk(3, 1), self.state(h).chunk(3, 1)
            candidate = (given[2] + (given[0] + own[0]).sigmoid() * own[2]).tanh()
            h = torch.lerp(candidate, h, (given[1] + own[1]).sigmoid())
        return self.head(h)


class GraphNetwork(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.layers = nn.ModuleList([nn.Linear(FEATURES, 16), nn.Linear(16, 10)])
        self.edges = tuple(map(torch.from_numpy, edges()))

    def forward(self, graphs: Tensor) -> Tensor:
        """Of one graph, without a batch axis, along which `index_add` is slower."""
        x, (sources, targets, weights) = graphs.squeeze(0), (each.to(graphs.device) for each in self.edges)
        for layer in self.layers:
            h = layer(x)
            y = torch.zeros_like(h).index_add_(0, targets, h.index_select(0, sources) * weights)
            x = y.relu()
        return y
