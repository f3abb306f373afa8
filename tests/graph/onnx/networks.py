"""Small networks, written as such networks usually are, so that the exporters give their usual idioms."""

import torch
from torch import nn
from torch.nn import functional


class Mobile(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(3, 8, 3, 2, 1), nn.BatchNorm2d(8), nn.Hardswish())
        self.depthwise = nn.Sequential(nn.Conv2d(8, 8, 3, 1, 1, groups=8), nn.ReLU6())
        self.gate = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Conv2d(8, 8, 1), nn.Hardsigmoid())
        self.head = nn.Linear(8, 5)

    def forward(self, x):
        y = self.depthwise(x := self.stem(x))
        x = x + y * self.gate(y)
        x = x.view(x.size(0), 2, 4, *x.shape[2:]).transpose(1, 2).flatten(1, 2)
        return self.head(functional.avg_pool2d(x, 3, 2, ceil_mode=True).mean((2, 3)))


class UNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.first = nn.Sequential(nn.Conv2d(3, 4, 3, padding=1, padding_mode="reflect"), nn.GroupNorm(2, 4), nn.SiLU())
        self.up, self.last = nn.ConvTranspose2d(4, 4, 2, 2), nn.Conv2d(8, 2, 1)

    def forward(self, x):
        low = functional.max_pool2d(x := self.first(x), 2)
        up = self.up(low)
        up = functional.pad(up, [0, x.shape[3] - up.shape[3], 0, x.shape[2] - up.shape[2]])
        return self.last(torch.cat([x + up, functional.interpolate(low, x.shape[2:], mode="bilinear")], 1))


class Decoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.places, self.norm = nn.Embedding(50, 16), nn.Embedding(64, 16), nn.LayerNorm(16)
        self.mix, self.out = nn.Linear(16, 48), nn.Linear(16, 16)

    def forward(self, ids):
        batch, length = ids.shape
        x = self.words(ids) + self.places(torch.arange(length))
        q, k, v = (part.view(batch, length, 2, -1).transpose(1, 2) for part in self.mix(self.norm(x)).chunk(3, -1))
        context = functional.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).reshape(x.shape)
        return functional.gelu(x + self.out(context), approximate="tanh")[:, -1] @ self.words.weight.T


class Vision(nn.Module):
    def __init__(self):
        super().__init__()
        self.patches, self.token = nn.Conv2d(3, 16, 4, 4), nn.Parameter(torch.randn(1, 1, 16))
        self.norm, self.mix = nn.LayerNorm(16), nn.Linear(16, 48)

    def forward(self, x):
        x = torch.cat([self.token.expand(x.shape[0], -1, -1), self.patches(x).flatten(2).transpose(1, 2)], 1)
        q, k, v = self.mix(self.norm(x)).reshape(x.shape[0], -1, 3, 2, 8).permute(2, 0, 3, 1, 4).unbind(0)
        context = (q @ k.transpose(-2, -1) * 8**-0.5).softmax(-1) @ v
        return functional.gelu(x + context.transpose(1, 2).flatten(2))[:, 0]


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm, self.gru = nn.LSTM(6, 8, batch_first=True, bidirectional=True), nn.GRU(16, 4, batch_first=True)

    def forward(self, x):
        return self.gru(self.lstm(x)[0])[0]


class Stepping(nn.Module):
    """For `torch.jit.script`, which keeps Python's loops and tests."""

    def __init__(self):
        super().__init__()
        self.mix = nn.Linear(6, 6)

    def forward(self, x):
        state, rows = torch.zeros(x.size(0), 6), []
        for t in range(x.size(1)):
            state = torch.tanh(self.mix(state) + x[:, t])
            if bool(state.sum() > 0):
                state = state * 0.5
            rows.append(state)
        y = torch.stack(rows, 1)
        while bool(y.abs().max() < 50):
            y = y * 2
        return y
