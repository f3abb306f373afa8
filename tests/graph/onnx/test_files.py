"""Models as they are stored: in every form, with external data, and damaged."""

import io
import random

import numpy as np
import onnx
import pytest

import kernelgen as kg
from kernelgen.graph import from_onnx
from tests.graph.onnx.making import check, model, operators
from tests.ops.checking import normal

WEIGHT = normal(3, 4)


def layer():
    text = "(float[n, 3] x) => (float[n, 4] y) { p = MatMul(x, w) s = Softmax<axis = 1>(p) y = Reshape(s, shape) }"
    return model(text, w=WEIGHT, shape=[-1, 2, 2])


def assert_is_the_layer(source):
    mod, params = from_onnx(source)
    assert operators(mod) == ["matmul", "nn.softmax", "reshape"]
    assert list(params) == ["w"]
    np.testing.assert_array_equal(params["w"].numpy(), WEIGHT)


def saved_apart(folder, location="weights.bin"):
    onnx.save(layer(), folder / "model.onnx", save_as_external_data=True, location=location, size_threshold=0)
    return folder / "model.onnx"


@pytest.mark.parametrize("name", ["model.onnx", "MODEL.ONNX", "no suffix", "модель.json", "model.textproto"])
def test_a_model_is_read_from_a_path_or_a_file(tmp_path, name):
    onnx.save(layer(), path := tmp_path / name)
    assert_is_the_layer(path)
    assert_is_the_layer(str(path))
    with path.open("rb") as file:
        assert_is_the_layer(file)


def test_a_model_is_read_from_memory_and_left_unchanged():
    proto = layer()
    for source in (proto, proto.SerializeToString(), io.BytesIO(proto.SerializeToString())):
        assert_is_the_layer(source)
    assert proto == layer()


@pytest.mark.parametrize("suffix", ["json", "textproto"])
def test_a_model_in_text_may_have_been_saved_on_windows(tmp_path, suffix):
    onnx.save(layer(), path := tmp_path / f"model.{suffix}")
    path.write_bytes(path.read_text().replace("\n", "\r\n").encode("utf-8-sig"))
    assert_is_the_layer(path)


def test_external_data_is_found_beside_the_model(tmp_path):
    assert_is_the_layer(path := saved_apart(tmp_path))
    assert_is_the_layer(onnx.load(path))
    with pytest.raises(kg.FormatError, match=r"'weights\.bin'\. Give the model's path"):
        from_onnx(onnx.load(path, load_external_data=False))


@pytest.mark.parametrize(
    ("model_in", "data_in", "is_allowed"),
    [
        ("models--a/blobs", "models--a/blobs", True),
        ("blobs/3f", "blobs/a0", True),
        ("models--a/blobs", "blobs/a0", True),
        ("blobs/3f", "models--a/blobs", True),
        ("blobs/3f", "models--b/blobs", False),
        ("blobs/3f", ".", False),
        ("models--a/own", "models--a/other", False),
    ],
)
def test_external_data_is_found_through_the_links_of_a_cache(tmp_path, model_in, data_in, is_allowed):
    (snapshot := tmp_path / "models--a/snapshots/0123/onnx").mkdir(parents=True)
    saved_apart(snapshot)
    for name, folder in (("model.onnx", model_in), ("weights.bin", data_in)):
        (tmp_path / folder).mkdir(parents=True, exist_ok=True)
        (snapshot / name).symlink_to((snapshot / name).rename(tmp_path / folder / name[0]))
    if is_allowed:
        assert_is_the_layer(snapshot / "model.onnx")
        return
    with pytest.raises(kg.FormatError, match="outside the model's folder"):
        from_onnx(snapshot / "model.onnx")


def test_external_data_that_is_short_or_missing_is_named(tmp_path):
    path, data = saved_apart(tmp_path), tmp_path / "weights.bin"
    data.write_bytes(data.read_bytes()[:-1])
    with pytest.raises(kg.FormatError, match=r"weights\.bin is too short"):
        from_onnx(path)
    data.unlink()
    with pytest.raises(kg.FormatError, match=r"'weights\.bin', but .* has no such file"):
        from_onnx(path)


@pytest.mark.parametrize("location", ["../weights.bin", "{outside}/weights.bin", "link.bin"])
def test_external_data_must_lie_in_the_models_folder(tmp_path, location):
    proto = onnx.load(saved_apart(tmp_path), load_external_data=False)
    (inner := tmp_path / "inner").mkdir()
    (inner / "link.bin").symlink_to(tmp_path / "weights.bin")
    proto.graph.initializer[0].external_data[0].value = location.format(outside=tmp_path)
    (inner / "model.onnx").write_bytes(proto.SerializeToString())
    with pytest.raises(kg.FormatError, match="outside the model's folder"):
        from_onnx(inner / "model.onnx")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "it has no graph"),
        (b"<!DOCTYPE html><html>Not found</html>", "is not an ONNX model"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 1\n", "Git LFS pointer"),
    ],
)
def test_another_kind_of_file_is_named(tmp_path, content, message):
    (path := tmp_path / "model.onnx").write_bytes(content)
    with pytest.raises(kg.FormatError, match=f"model.onnx.*{message}"):
        from_onnx(path)


def test_a_file_cut_anywhere_is_a_format_error():
    proto = layer()
    del proto.opset_import[1:]
    whole = proto.SerializeToString()
    for length in range(len(whole)):
        with pytest.raises(kg.FormatError):
            from_onnx(whole[:length])


def test_a_changed_byte_gives_a_model_or_an_error_of_ours():
    whole, choices, errors = layer().SerializeToString(), random.Random(0), 0
    for position in range(len(whole)):
        changed = bytearray(whole)
        changed[position] ^= choices.randrange(1, 256)
        try:
            from_onnx(changed)
        except (kg.FormatError, kg.DefinitionError):
            errors += 1
    assert errors > len(whole) // 4


@pytest.mark.parametrize(
    ("nodes", "message"),
    [
        ("y = Relu(z)", "reads 'z', which nothing gives"),
        ("a = Add(x, y) y = Relu(a)", "a cycle"),
        ("y = Relu(x) y = Neg(x)", "two nodes give the value 'y'"),
        ("z = Relu(x)", "nothing gives the output 'y'"),
        ("y = Add(x)", "Add node 'y' is not valid: it cannot take 1 inputs"),
        ("y = Cast(x)", "the attribute 'to' is missing"),
        ("y = Softmax<axis = 1.0>(x)", "the attribute 'axis' must be INT"),
        ("i = Shape(x) y = Add(x, i)", "'B' is int64, but must be float32"),
    ],
)
def test_a_graph_against_the_specification_is_a_format_error(nodes, message):
    with pytest.raises(kg.FormatError, match=message):
        from_onnx(model(f"(float[2] x) => (y) {{ {nodes} }}"))


def test_a_tensor_with_too_little_data_is_named():
    proto = layer()
    proto.graph.initializer[0].dims[0] = 2**40
    with pytest.raises(kg.FormatError, match="tensor 'w' is damaged"):
        from_onnx(proto)


def test_nodes_may_be_out_of_order():
    proto = layer()
    proto.graph.node.reverse()
    assert_is_the_layer(proto)


def test_names_may_be_any_text():
    names = ["x", "0", "a/b:0", "*/ #error", "名", "self", "key"]
    proto = model("(float[n] x) => (y) { y = Sum(x) }")
    proto.graph.input[0].type.tensor_type.shape.dim[0].dim_param = "past + 1"
    for name in names[1:]:
        proto.graph.input.append(proto.graph.input[0])
        proto.graph.input[-1].name = name
        proto.graph.node[0].input.append(name)
    check(proto, {name: normal(3, seed=seed) for seed, name in enumerate(names)}, target="c")
