"""Seeded random models on [B, N, 4] points, each of which treats its frames separately."""

import random

import torch
import torch.nn.functional as F
from torch import nn

WIDTH = 8
RATE = 0.3


class DropPath(nn.Module):
    def forward(self, x):
        if not self.training:
            return x
        mask = x.new_empty((len(x),) + (1,) * (x.ndim - 1)).bernoulli_(1 - RATE)
        return x * mask.div_(1 - RATE)


class UniformDropPath(nn.Module):
    def forward(self, x):
        return drop_samples(x, self.training)


def drop_samples(x, training):
    if not training:
        return x
    uniform = torch.rand((len(x),) + (1,) * (x.ndim - 1), dtype=x.dtype, device=x.device)
    return x / (1 - RATE) * (1 - RATE + uniform).floor()


class GuardedLayer(nn.Module):
    def forward(self, x):
        if self.training:
            x = F.dropout(x, RATE)
        return x


class ThresholdLayer(nn.Module):
    def forward(self, x):
        return x * (torch.rand_like(x) > RATE) / (1 - RATE) if self.training else x


def make_dropout(rng, ndim, *, is_batch_first=True):
    """Return a random form of dropout for inputs with `ndim` axes."""
    channel_dropout = {2: nn.Dropout1d, 3: nn.Dropout1d, 4: nn.Dropout2d}[ndim]
    choices = [
        nn.Dropout(RATE),
        nn.Dropout(RATE, inplace=True),
        nn.AlphaDropout(RATE),
        nn.FeatureAlphaDropout(RATE),
        channel_dropout(RATE),
        GuardedLayer(),
        ThresholdLayer(),
    ]
    return rng.choice(choices + [DropPath(), UniformDropPath()] * is_batch_first)


def apply_to_rows(f, x):
    return f(x.flatten(0, 1)).view(x.shape)


def apply_to_interleaved_rows(f, x):
    rows = f(x.transpose(0, 1).reshape(-1, WIDTH))
    return rows.view(x.shape[1], -1, WIDTH).transpose(0, 1)


def apply_to_joined_branches(f, x):
    first, second = f(torch.cat([x, 0.9 * x])).chunk(2)
    return x + 2 * (first - second).abs()


def apply_to_stacked_branches(f, x):
    pair = torch.stack([x, 0.9 * x])
    return x + 2 * (f(pair[0]) - f(pair[1])).abs()


def apply_to_image(f, x):
    return f(x.mT.unflatten(2, (2, -1))).flatten(2).permute(0, 2, 1)


def apply_to_masked_rows(f, x):
    is_selected = torch.ones(x.shape[:2], dtype=torch.bool)
    is_selected[:, 1] = False
    result = x.clone()
    result[is_selected] = f(x[is_selected])
    return result


# Each applies `f` to `x` [B, N, WIDTH] in another layout: (function, ndim, channel axis).
LAYOUTS = {
    "points": (lambda f, x: f(x), 3, -1),
    "sequence first": (lambda f, x: f(x.permute(1, 0, 2)).transpose(0, 1), 3, -1),
    "channels first": (lambda f, x: f(x.mT).movedim(1, 2), 3, 1),
    "image": (apply_to_image, 4, 1),
    "rows": (apply_to_rows, 2, -1),
    "interleaved rows": (apply_to_interleaved_rows, 2, -1),
    "masked rows": (apply_to_masked_rows, 2, -1),
    "joined branches": (apply_to_joined_branches, 3, -1),
    "stacked branches": (apply_to_stacked_branches, 3, -1),
    "called twice": (lambda f, x: f(f(x)), 3, -1),
    "frame loop": (lambda f, x: torch.stack([f(frame) for frame in x]), 2, -1),
}
MIXERS = {
    "max": lambda x: x + x.amax(1, keepdim=True),
    "mean": lambda x: x * x.mean(1)[:, None],
    "max_pool1d": lambda x: F.max_pool1d(x.mT, 3, 1, 1).mT,
    "cat": lambda x: torch.cat([x[..., :4], x.max(1, True).values.expand_as(x)[..., 4:]], -1),
    "neighbours": lambda x: x - 0.7 * x[:, torch.arange(x.shape[1]).roll(1)],
    "flip": lambda x: x - 0.7 * x.flip(1),
    "differences": lambda x: (x[:, :, None] - x[:, None]).abs().sum(2) / 4,
    "einsum": lambda x: torch.einsum("bnc,bmc->bnm", x, x).softmax(-1) @ x,
    "layer_norm": lambda x: F.layer_norm(x, x.shape[1:]),
    "softmax": lambda x: 4 * x.softmax(-1),
}


class LayerStage(nn.Module):
    def __init__(self, rng):
        super().__init__()
        self.layout = rng.choice(list(LAYOUTS))
        _, ndim, axis = LAYOUTS[self.layout]
        layer = nn.Linear(WIDTH, WIDTH)
        if axis == 1:
            size, convolution = rng.choice([1, 3]), nn.Conv1d if ndim == 3 else nn.Conv2d
            layer = convolution(WIDTH, WIDTH, size, padding=size // 2)
        dropout = make_dropout(rng, ndim, is_batch_first=self.layout != "sequence first")
        self.block = nn.Sequential(layer, nn.Softplus(), dropout)

    def forward(self, x):
        return LAYOUTS[self.layout][0](self.block, x)

    def extra_repr(self):
        return self.layout


class MixerStage(nn.Module):
    def __init__(self, rng):
        super().__init__()
        self.name = rng.choice(list(MIXERS))

    def forward(self, x):
        return MIXERS[self.name](x)

    def extra_repr(self):
        return self.name


class SequenceStage(nn.Module):
    def __init__(self, rng):
        super().__init__()
        self.batch_first, self.need_weights = rng.random() < 0.5, rng.random() < 0.5
        options = {"dropout": RATE, "batch_first": self.batch_first}
        self.layer = rng.choice(
            [
                nn.MultiheadAttention(WIDTH, 2, **options),
                nn.TransformerEncoderLayer(WIDTH, 2, 16, **options),
                nn.LSTM(WIDTH, WIDTH // 2, 3, bidirectional=True, **options),
                nn.GRU(WIDTH, WIDTH, 2, **options),
            ]
        )

    def forward(self, x):
        x = x if self.batch_first else x.transpose(0, 1)
        if isinstance(self.layer, nn.MultiheadAttention):
            x = 2 * self.layer(x, x, x, need_weights=self.need_weights)[0]
        else:
            x = 4 * self.layer(x)[0] if isinstance(self.layer, nn.RNNBase) else self.layer(x)
        return x if self.batch_first else x.transpose(0, 1)


class FusedAttentionStage(nn.Module):
    def __init__(self, rng):
        super().__init__()
        self.is_causal = rng.random() < 0.5

    def forward(self, x):
        heads = x.unflatten(2, (2, -1)).transpose(1, 2)
        rate = RATE if self.training else 0.0
        heads = F.scaled_dot_product_attention(heads, heads, heads, None, rate, self.is_causal)
        return heads.transpose(1, 2).flatten(2)


class RandomModel(nn.Module):
    """Gives logits [B, 3] or [B, N, 3]. If `reads_values`, no tape can record it."""

    def __init__(self, seed):
        super().__init__()
        rng = random.Random(seed)
        sampled = [LayerStage] * 4 + [SequenceStage, FusedAttentionStage]
        kinds = [rng.choice(sampled), *rng.choices(sampled + [MixerStage] * 4, k=rng.randrange(3))]
        self.stem, self.head = nn.Linear(4, WIDTH), nn.Linear(WIDTH, 3)
        self.stages = nn.Sequential(*(kind(rng) for kind in kinds))
        self.pool = rng.choice([None, None, torch.amax, torch.mean])
        self.reads_values = rng.random() < 0.2

    def forward(self, points):
        x = self.stages(self.stem(points))
        logits = self.head(self.pool(x, 1) if self.pool else x)
        return -logits if self.reads_values and logits.isnan().any() else logits
