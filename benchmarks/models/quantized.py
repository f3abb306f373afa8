"""The networks as ONNX Runtime's quantiser writes them. Each file is made at its first use."""

from __future__ import annotations

from pathlib import Path
from types import SimpleNamespace

import numpy as np

from benchmarks import models
from benchmarks.results import replacing

_CALIBRATION_IMAGES = 4


def resnet18_file() -> Path:
    """In QDQ form, with unsigned activations and a scale for each filter, which is what x86 runtimes like best."""
    if not (path := models.EXPORTS / "resnet18-qdq.onnx").exists():
        from onnxruntime.quantization import QuantType, quantize_static

        images = np.random.default_rng(1).standard_normal((_CALIBRATION_IMAGES, 1, 3, 224, 224), np.float32)
        feeds = ({"image": image} for image in images)
        reader = SimpleNamespace(get_next=lambda: next(feeds, None))
        with replacing(path) as unfinished:
            quantize_static(
                models.resnet18_file(), unfinished, reader, per_channel=True, activation_type=QuantType.QUInt8
            )
    return path


def minilm_file() -> Path:
    """Its weights have 8 bits, and each run finds the scales of its activations."""
    if not (path := models.EXPORTS / "minilm-dynamic.onnx").exists():
        import onnx
        from onnxruntime.quantization import quantize_dynamic

        with replacing(path) as unfinished:
            quantize_dynamic(onnx.load(models.minilm_file()), unfinished)
    return path
