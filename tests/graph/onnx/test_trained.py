"""Trained models from Hugging Face, beside ONNX Runtime. One build of MiniLM serves every batch and length."""

import numpy as np
import pytest

import kernelgen as kg
from benchmarks import models
from benchmarks.models import quantized
from tests.docs.pages import ROOT, run_python
from tests.graph.onnx.making import loaded, outputs, relative_error
from tests.ops.checking import normal

pytestmark = pytest.mark.needs("models")
BATCHES = ["Hello."], ["A short one.", "And one that is a good deal longer than that.", ""], ["Again. " * 99]


def images(count=2):
    return [{"image": normal(1, 3, 224, 224, seed=seed)} for seed in range(count)]


def sentences(batches=BATCHES):
    from tokenizers import Padding, Tokenizer

    tokenizer = Tokenizer.from_file(str(models.download("Xenova/all-MiniLM-L6-v2", "tokenizer.json"))).compile()
    for texts in batches:
        encoded = tokenizer.encode_batch(texts, padding=Padding())
        fields = {"input_ids": "ids", "attention_mask": "attention_mask", "token_type_ids": "type_ids"}
        yield {name: np.array([getattr(one, field) for one in encoded]) for name, field in fields.items()}


@pytest.mark.parametrize(
    ("target", "precision", "limit"),
    [
        ("c", "float32", 1e-4),
        ("opencl", "float32", 1e-4),
        ("c", "bfloat16", 2e-2),
        ("opencl", "float16", 2e-2),
        pytest.param("vulkan", "float32", 1e-4, marks=pytest.mark.needs("vulkan")),
    ],
)
@pytest.mark.parametrize(
    ("file", "shape", "cases"), [(models.resnet18_file, {"batch": 1}, images), (models.minilm_file, None, sentences)]
)
def test_a_model_matches_onnx_runtime(target, file, shape, cases, precision, limit):
    import onnxruntime

    mod, params = kg.graph.from_onnx(file(), shape)
    mod = mod if precision == "float32" else kg.graph.transform.ToMixedPrecision(precision)(mod)
    module, session = loaded(mod, params, target), onnxruntime.InferenceSession(file())
    errors = [relative_error(outputs(module, feeds)[0], session.run(None, feeds)[0]) for feeds in cases()]
    print(f"{file().name} in {precision} on {target}: {max(errors):.1e}")
    assert all(error < limit for error in errors), errors


def lines_of_the_manual():
    lines = [line for line in (ROOT / "docs" / "architecture.md").read_text("utf-8").splitlines() if len(line) > 110]
    return sentences([line] for line in lines[:64])


@pytest.mark.needs("long-models")
@pytest.mark.parametrize(
    ("file", "original", "shape", "cases"),
    [
        (quantized.resnet18_file, models.resnet18_file, {"batch": 1}, lambda: images(64)),
        (quantized.minilm_file, models.minilm_file, None, lines_of_the_manual),
    ],
    ids=["resnet18", "minilm"],
)
def test_a_quantised_model_is_as_near_its_original_as_in_onnx_runtime(file, original, shape, cases):
    """Ties round differently, so only the means of many errors can be compared."""
    import onnxruntime

    module, feeds = loaded(*kg.graph.from_onnx(file(), shape), "c"), list(cases())
    exact, peer = (onnxruntime.InferenceSession(each()) for each in (original, file))
    results = [(exact.run(None, one)[0], outputs(module, one)[0], peer.run(None, one)[0]) for one in feeds]
    own, theirs = np.mean([[relative_error(each, first) for each in others] for first, *others in results], 0)
    print(f"{file().name}: {own:.4f}, and {theirs:.4f} in ONNX Runtime")
    assert own < 1.03 * theirs


def test_the_example_ranks_the_sentence_on_the_same_subject_first():
    lines = run_python(ROOT / "examples" / "rank_sentences.py").splitlines()
    assert "Profile the code" in lines[1]
    assert len(lines) == 5
