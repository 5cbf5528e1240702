import json

import numpy as np
import onnx
import pytest
from graphs import noise, run, save

from kit import KitError
from kit.repairs.fix import fix

HEAD = """(float[{batch},3,{side},{side}] x) => (float[{batch},n] y) {{
    c = Conv<kernel_shape=[3,3]>(x, w) r = Relu(c) y = Reshape(r, shape) }}"""
NECK = """(float[1,3,8,8] x) => (float[1,6,8,8] y) {{
    pool = MaxPool<kernel_shape=[2,2], strides=[1,1], pads={pads}>(x)
    r = Relu(pool) y = Concat<axis=1>(r, x) }}"""


def head(folder, batch=1, side=8, rows=1, **options):
    shape = np.array([rows, -1])
    return save(folder, HEAD.format(batch=batch, side=side), w=(4, 3, 3, 3), shape=shape, **options)


def neck(folder, pads, name="net.onnx"):
    return save(folder, NECK.format(pads=pads), name=name)


def test_a_healthy_file_gets_its_shapes_in_a_new_file(tmp_path):
    path = head(tmp_path)
    before = path.read_bytes()
    result = fix(path)
    assert (result.proof, result.path.name) == ("original", "net.fixed.onnx")
    assert path.read_bytes() == before and len(list(tmp_path.iterdir())) == 2
    assert {value.name for value in onnx.load(result.path).graph.value_info} >= {"c", "r"}
    assert json.loads(json.dumps(result.to_dict()))["after"]["path"] == str(result.path)
    assert "equal to the original" in repr(result) and "<details>" in result._repr_html_()


@pytest.mark.parametrize("extras", [{}, {"opset": 17}, {"simplify": True}])
@pytest.mark.parametrize("batch", [4, "dynamic"])
def test_opset_9_and_ir_3(tmp_path, batch, extras):
    path = head(tmp_path, opset=9, ir=3)
    result = fix(path, batch=batch, **extras)
    assert result.proof == "stacked", result
    onnx.checker.check_model(result.path, full_check=True)
    assert result.after.opsets[""] == extras.get("opset", 9)
    x = noise(4, 3, 8, 8)
    wanted = np.concatenate([run(path, sample[None]) for sample in x])
    np.testing.assert_allclose(run(result.path, x), wanted, atol=1e-5)


def test_an_opset_that_lacks_an_operator_is_refused(tmp_path):
    path = save(tmp_path, "(float[1,4] x) => (float[1,4] y) { y = Mish(x) }", opset=18)
    with pytest.raises(KitError, match="no Mish"):
        fix(path, opset=11)
    assert list(tmp_path.iterdir()) == [path]


def test_simplify_folds_constants(tmp_path):
    text = "(float[1,4] x) => (float[1,4] y) { n = Neg(w) i = Identity(x) y = Add(i, n) }"
    result = fix(save(tmp_path, text, w=(4,)), simplify=True)
    assert result.proof == "original"
    assert [node.op_type for node in onnx.load(result.path).graph.node] == ["Add"]


def test_simplify_folds_the_sizes_after_a_computed_pad(tmp_path):
    text = """(float[1,4] x) => (float[1,6] y) {
        ones = ConstantOfShape<value = int64[1] {1}>(four) pads = Div(ones, odd)
        wide = Pad(x, pads) size = Shape(wide) n = Gather(size, one)
        grid = Range(zero, n, one) real = Cast<to = 1>(grid) y = Add(wide, real) }"""
    numbers = {"four": [4], "odd": [2, 1, 2, 1], "zero": 0, "one": 1}
    path = save(tmp_path, text, **{name: np.array(value) for name, value in numbers.items()})
    result = fix(path, simplify=True)
    assert result.proof == "original"
    assert not {"Shape", "Range"} & {node.op_type for node in onnx.load(result.path).graph.node}


@pytest.mark.parametrize(
    ("batch", "inputs", "shape"),
    [
        (None, "2x3x10x10", (2, 3, 10, 10)),
        (None, {"x": ("N", 3, 10, 10)}, ("batch", 3, 10, 10)),
        (" 5", noise(1, 3, 12, 12), (5, 3, 12, 12)),
    ],
)
def test_inputs_pin_dynamic_axes(tmp_path, batch, inputs, shape):
    result = fix(head(tmp_path, "batch", "side", rows=0), batch=batch, inputs=inputs)
    assert result.proof == "original" and result.after.inputs[0].shape == shape
    assert result.after.outputs[0].shape == (shape[0], 4 * (shape[2] - 2) ** 2)


def test_a_size_that_the_graph_cannot_take_fails(tmp_path):
    result = fix(head(tmp_path, 1, "side"), inputs=(1, 3, 2, 2))
    assert result.status == "failed" and result.path.name == "net.failed.onnx"


def test_a_fixed_size_can_be_restated_and_is_not_taken_back(tmp_path):
    text = "(float[1,1,6,6] x) => (float[1,3] y) { f = Flatten(x) y = Gemm(f, w) }"
    path = save(tmp_path, text, w=(16, 3))
    assert fix(path, inputs="1x1x4x4").proof == "shapes fit"
    result = fix(path, inputs="1x1x5x5")
    assert result.status == "failed" and result.after.inputs[0].shape == (1, 1, 5, 5)


def test_shapes_that_fit_are_called_no_more_than_that(tmp_path):
    result = fix(neck(tmp_path, [0, 0, 0, 0]), batch="dynamic")
    assert result.ok and result.proof == "shapes fit", result
    assert "that is all that is verified" in result.message
    assert any("[1, 1, 0, 0]" in other for other in result.alternatives)


@pytest.mark.parametrize("batch", [None, 3, "dynamic"])
@pytest.mark.parametrize("pads", [[0, 0, 1, 1], [1, 1, 0, 0]])
def test_a_reference_settles_which_repair_is_right(tmp_path, pads, batch):
    right = neck(tmp_path, pads, "right.onnx")
    result = fix(neck(tmp_path, [0, 0, 0, 0]), reference=right, batch=batch)
    assert result.proof == "reference", result
    x = noise(3 if batch else 1, 3, 8, 8)
    assert np.array_equal(run(result.path, x)[:1], run(right, x[:1]))


def test_a_failed_proof_leaves_an_earlier_result_alone(tmp_path):
    other = save(tmp_path, NECK.format(pads=[0, 0, 1, 1]).replace("Relu", "Neg"), name="other.onnx")
    (earlier := tmp_path / "net.fixed.onnx").write_text("earlier")
    result = fix(neck(tmp_path, [0, 0, 0, 0]), reference=other)
    assert (result.status, result.proof, result.path.name) == ("failed", "none", "net.failed.onnx")
    assert earlier.read_text() == "earlier"


def test_nothing_that_is_read_is_written_over(tmp_path):
    path, right = head(tmp_path), head(tmp_path, name="right.onnx")
    model = onnx.load(path)
    onnx.save(model, path, save_as_external_data=True, location="net.bin", size_threshold=100)
    (tmp_path / "link.onnx").symlink_to(path)
    for name in ("net.onnx", "link.onnx", "net.bin", "right.onnx"):
        with pytest.raises(KitError, match="would destroy"):
            fix(path, tmp_path / name, reference=right)
    result = fix(path, tmp_path / "elsewhere" / "new", batch=2)
    assert result.ok and run(result.path, noise(2, 3, 8, 8)).shape == (2, 144)


@pytest.mark.parametrize("batch", [0, 2.5, "eight", True])
def test_a_bad_batch_is_named(tmp_path, batch):
    with pytest.raises(KitError, match="whole number"):
        fix(head(tmp_path), batch=batch)
