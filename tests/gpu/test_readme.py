import numpy as np
import pytest

import kernelgen as kg
from tests.docs.pages import ROOT, snippets_in


@pytest.mark.needs("cuda")
def test_the_readmes_example_runs_on_the_gpu(capsys):
    example, names = snippets_in((ROOT / "README.md").read_text("utf-8"))[0], {}
    exec(example.code.replace("@kg.jit\n", '@kg.jit(target="cuda")\n'), names)
    assert "__global__" in capsys.readouterr().out

    q, k = names["q"], names["k"]
    weights = names["attention_weights"](kg.nd.array(q, kg.cuda()), kg.nd.array(k, kg.cuda()))
    assert weights.device == kg.cuda()
    expected = np.exp(q.astype("float64") @ k.T * 0.125)
    np.testing.assert_allclose(weights.numpy(), expected / expected.sum(-1, keepdims=True), rtol=2e-5)
