"""Trained networks from Hugging Face, as ONNX files and as PyTorch modules. Each is fetched at its first use."""

from __future__ import annotations

import functools
import importlib.util
from pathlib import Path
from typing import Any

from benchmarks.results import replacing

PACKAGES = ("huggingface_hub", "onnx", "onnxruntime", "safetensors", "torch")
EXPORTS = Path(__file__).parents[2] / "build" / "models"


def missing_packages() -> list[str]:
    return [name for name in PACKAGES if not importlib.util.find_spec(name)]


@functools.cache
def download(repository: str, file: str) -> Path:
    from huggingface_hub import hf_hub_download

    return Path(hf_hub_download(repository, file))


def _weights(repository: str) -> Any:
    from safetensors.torch import load_file

    return load_file(download(repository, "model.safetensors"))


@functools.cache
def resnet18_module() -> Any:
    from benchmarks.models.networks import ResNet

    module = ResNet().eval()
    module.load_state_dict(_weights("timm/resnet18.a1_in1k"))
    return module


def resnet18_file() -> Path:
    """Its batch is dynamic."""
    if not (path := EXPORTS / "resnet18.onnx").exists():
        import torch

        from benchmarks.models.networks import export

        with replacing(path) as unfinished:
            export(resnet18_module(), {"image": torch.zeros(1, 3, 224, 224)}, unfinished, {"image": {0: "batch"}})
    return path


@functools.cache
def minilm_module() -> Any:
    from benchmarks.models.networks import Bert

    return Bert(_weights("sentence-transformers/all-MiniLM-L6-v2"), layers=6, heads=12)


def minilm_file() -> Path:
    return download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")
