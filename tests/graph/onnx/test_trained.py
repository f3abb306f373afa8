"""Trained models from Hugging Face, beside ONNX Runtime. One build of MiniLM serves every batch and length."""

import numpy as np
import pytest

import kernelgen as kg
from benchmarks import models
from tests.docs.pages import ROOT, run_python
from tests.graph.onnx.making import loaded, outputs, relative_error
from tests.ops.checking import normal

pytestmark = pytest.mark.needs("models")


def images():
    return [{"image": normal(1, 3, 224, 224, seed=seed)} for seed in range(2)]


def sentences():
    from tokenizers import Padding, Tokenizer

    tokenizer = Tokenizer.from_file(str(models.download("Xenova/all-MiniLM-L6-v2", "tokenizer.json"))).compile()
    for texts in (["Hello."], ["A short one.", "And one that is a good deal longer than that.", ""], ["Again. " * 99]):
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


def test_the_example_ranks_the_sentence_on_the_same_subject_first():
    lines = run_python(ROOT / "examples" / "rank_sentences.py").splitlines()
    assert "Profile the code" in lines[1]
    assert len(lines) == 5
