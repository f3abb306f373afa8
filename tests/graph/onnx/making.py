"""Writes small models in ONNX's text form, and compares their builds with ONNX's own evaluator."""

import numpy as np
import onnx
from onnx.reference import ReferenceEvaluator

import kernelgen as kg
from kernelgen.graph._ir.walk import operands_first


def model(text, opset=18, ir_version=10, **initializers):
    """`text` is a graph without its name. Python's numbers among the initializers are int64 or float32."""
    made = onnx.parser.parse_model(
        f'<ir_version: {ir_version}, opset_import: ["": {opset}, "custom": 1]> main {text.strip()}'
    )
    for name, value in initializers.items():
        is_plain_float = not isinstance(value, np.ndarray) and np.asarray(value).dtype == "float64"
        array = np.asarray(value, "float32" if is_plain_float else None)
        made.graph.initializer.append(onnx.numpy_helper.from_array(array, name))
    return made


def operators(mod):
    return [node.op.name for node in operands_first(mod["main"].body) if isinstance(node, kg.graph.Call)]


def loaded(mod, params, target="sim"):
    return kg.graph.GraphModule(kg.graph.build(mod, target, params=params)["default"](kg.device(target)))


def outputs(module, feeds):
    module.run(**feeds)
    return [module.get_output(position).numpy() for position in range(module.get_num_outputs())]


def check(proto, *cases, target="sim", **options):
    """One build serves every case. Gives the imported module."""
    mod, params = kg.graph.from_onnx(proto, **options)
    module, oracle = loaded(mod, params, target), ReferenceEvaluator(proto)
    for feeds in cases:
        for actual, expected in zip(outputs(module, feeds), oracle.run(None, feeds), strict=True):
            np.testing.assert_allclose(actual, expected, rtol=2e-5, atol=2e-6, strict=True)
    return mod


def relative_error(actual, expected):
    assert actual.shape == expected.shape
    return np.linalg.norm(actual.astype("float64") - expected) / np.linalg.norm(expected)
