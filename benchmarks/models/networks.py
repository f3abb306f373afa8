"""The networks in PyTorch. The names of their parts are those in the published weights."""

from __future__ import annotations

import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.nn import functional


class Block(nn.Module):  # type: ignore[misc]
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        stride = outputs // inputs
        self.conv1, self.bn1 = nn.Conv2d(inputs, outputs, 3, stride, 1, bias=False), nn.BatchNorm2d(outputs)
        self.conv2, self.bn2 = nn.Conv2d(outputs, outputs, 3, 1, 1, bias=False), nn.BatchNorm2d(outputs)
        projection = nn.Conv2d(inputs, outputs, 1, stride, bias=False), nn.BatchNorm2d(outputs)
        self.downsample = nn.Sequential(*projection if stride > 1 else ())

    def forward(self, x: Any) -> Any:
        y = self.bn2(self.conv2(self.bn1(self.conv1(x)).relu_()))
        return y.add_(self.downsample(x)).relu_()


class ResNet(nn.Module):  # type: ignore[misc]
    """ResNet-18."""

    def __init__(self) -> None:
        super().__init__()
        self.conv1, self.bn1 = nn.Conv2d(3, 64, 7, 2, 3, bias=False), nn.BatchNorm2d(64)
        self.layer1, self.layer2, self.layer3, self.layer4 = (
            nn.Sequential(Block(max(width // 2, 64), width), Block(width, width)) for width in (64, 128, 256, 512)
        )
        self.fc = nn.Linear(512, 1000)

    def forward(self, x: Any) -> Any:
        x = functional.max_pool2d(self.bn1(self.conv1(x)).relu_(), 3, 2, 1)
        x = self.layer4(self.layer3(self.layer2(self.layer1(x))))
        return self.fc(functional.adaptive_avg_pool2d(x, 1).flatten(1))


class Bert:
    """A BERT encoder, in PyTorch's fused operators."""

    def __init__(self, weights: Mapping[str, Any], layers: int, heads: int) -> None:
        self._weights, self._layers, self._heads = weights, layers, heads

    def to(self, device: Any) -> Bert:
        return Bert({name: value.to(device) for name, value in self._weights.items()}, self._layers, self._heads)

    def _dense(self, x: Any, name: str) -> Any:
        return functional.linear(x, self._weights[f"{name}.weight"], self._weights[f"{name}.bias"])

    def _norm(self, x: Any, name: str) -> Any:
        scale, shift = (self._weights[f"{name}.LayerNorm.{part}"] for part in ("weight", "bias"))
        return functional.layer_norm(x, x.shape[-1:], scale, shift, 1e-12)

    def __call__(self, tokens: Any, mask: Any, kinds: Any) -> Any:
        words, types, places = (
            self._weights[f"embeddings.{name}_embeddings.weight"] for name in ("word", "token_type", "position")
        )
        x = functional.embedding(tokens, words) + functional.embedding(kinds, types) + places[: tokens.shape[1]]
        x, mask = self._norm(x, "embeddings"), mask[:, None, None].bool()
        for layer in (f"encoder.layer.{number}" for number in range(self._layers)):
            q, k, v = (
                self._dense(x, f"{layer}.attention.self.{name}").unflatten(-1, (self._heads, -1)).transpose(1, 2)
                for name in ("query", "key", "value")
            )
            context = functional.scaled_dot_product_attention(q, k, v, mask).transpose(1, 2).flatten(2)
            x = self._norm(self._dense(context, f"{layer}.attention.output.dense").add_(x), f"{layer}.attention.output")
            hidden = functional.gelu(self._dense(x, f"{layer}.intermediate.dense"))
            x = self._norm(self._dense(hidden, f"{layer}.output.dense").add_(x), f"{layer}.output")
        return x


def export(module: Any, inputs: Mapping[str, Any], path: Path, dynamic: Any = None, opset: int = 17) -> None:
    """Through TorchScript, which needs no further package."""
    with warnings.catch_warnings(action="ignore"):
        options = {"input_names": list(inputs), "dynamic_axes": dynamic, "opset_version": opset}
        torch.onnx.export(module, tuple(inputs.values()), str(path), dynamo=False, **options)
