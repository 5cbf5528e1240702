import random

import numpy as np
import onnx
import pytest
from graph_text import build, only_error, repaired, run, save

import kit
from kit.core.size_rules import capped, rule_around


def hourglass(dims, depth=5):
    down = (f"d{i + 1} = MaxPool<kernel_shape=[2,2], strides=[2,2]>(d{i})" for i in range(depth))
    up = (f"r{i} = Resize(u{i + 1}, , s) u{i} = Add(r{i}, d{i})" for i in reversed(range(depth)))
    return f"""g (float[{dims}] x) => (float[{dims}] u0) <float[4] s = {{1,1,2,2}}> {{
        d0 = Relu(x) {" ".join(down)} u{depth} = Relu(d{depth}) {" ".join(up)} }}"""


def test_a_size_rule_is_no_error_until_a_size_breaks_it(tmp_path):
    path = save(tmp_path, hourglass("n,2,h,v"))
    report = kit.check(path)
    assert report.ok and "multiples of 32" in str(report) and len(report.tried) > 3
    between = any(size % 32 for sizes in report.tried for name, size in sizes.items() if size > 2)
    assert between == ("other sizes, such as" in str(report))
    assert kit.check(path, inputs="3x2x96x160").ok
    finding = only_error(path, "1x2x224x300")
    assert finding.cause == "x" and "288 and 320" in str(finding)
    assert run(path, (1, 2, 224, 288)).shape == (1, 2, 224, 288)


def test_a_fixed_input_gets_the_rule_too(tmp_path):
    path = save(tmp_path, hourglass("1,2,300,300"))
    finding = only_error(path)
    assert finding.cause == "x" and "multiples of 32" in str(finding)
    assert "288 and 320" in str(finding) and run(repaired(path, finding)).shape[2] in (288, 320)


@pytest.mark.parametrize(
    ("dims", "word"),
    [
        ("1,24,24,3", "NCHW"),
        ("3,24,24", "batch axis"),
        ("1,1,24,24", "channel"),
        ("24,24,3", "HWC"),
    ],
)
def test_an_input_of_the_wrong_form(tmp_path, dims, word):
    text = f"""g (float[{dims}] x, float[8,3,3,3] w) => (float[1,8,1,1] y) {{
        a = Conv(x, w) y = GlobalAveragePool(a) }}"""
    finding = only_error(path := save(tmp_path, text))
    assert finding.cause == "x" and word in str(finding)
    assert run(repaired(path, finding)).shape == (1, 8, 1, 1)


@pytest.mark.parametrize(
    ("given", "word"), [("1x8x8x3", "NCHW"), ("4x3x8x8", "batch=4"), ("1x3x9x9", "1x3x8x8")]
)
def test_given_inputs_that_the_file_does_not_declare(tmp_path, given, word):
    path = save(tmp_path, "g (float[1,3,8,8] x) => (float[1,3,8,8] y) { y = Relu(x) }")
    finding = only_error(path, given)
    assert finding.cause == "x" and word in str(finding)


@pytest.mark.parametrize("inputs", [None, "1x6x16", "1x9x16"])
def test_a_length_fixed_in_reshapes_is_one_error(tmp_path, inputs):
    text = """g (float[1,seq,16] x) => (float[1,seq,16] y)
        <int64[4] s = {1,6,4,4}, int64[3] t = {1,6,16}> {
        heads = Reshape(x, s) a = Softmax(heads) y = Reshape(a, t) }"""
    finding = only_error(path := save(tmp_path, text), inputs)
    assert (finding.code, finding.cause) == ("length-fixed-inside", "heads")
    fixed = repaired(path, finding)
    np.testing.assert_array_equal(run(fixed, (1, 6, 16)), run(path, (1, 6, 16)))
    assert run(fixed, (1, 11, 16)).shape == (1, 11, 16)


@pytest.mark.parametrize("inputs", [None, "1x2x64x64"])
def test_a_size_fixed_in_a_resize(tmp_path, inputs):
    text = """g (float[1,2,h,v] x) => (float[1,2,h,v] y) <int64[4] s = {1,2,20,36}> {
        p = MaxPool<kernel_shape=[2,2], strides=[2,2]>(x) up = Resize(p, , , s) y = Add(up, x) }"""
    finding = only_error(path := save(tmp_path, text), inputs)
    assert finding.cause == "up"
    assert run(repaired(path, finding), (1, 2, 40, 12)).shape == (1, 2, 40, 12)


@pytest.mark.parametrize("side", [28, 46])
def test_weights_made_for_one_size_are_a_warning_until_another_is_asked(tmp_path, side):
    text = f"""g (float[n,1,h,v] x, float[{side * side},3] w) => (float[n,3] y) {{
        f = Flatten(x) y = Gemm(f, w) }}"""
    path = save(tmp_path, text)
    assert kit.check(path).ok
    finding = only_error(path, "1x1x32x32")
    assert finding.cause == "x" and str(side) in str(finding)


def test_a_length_that_is_cut_with_no_error(tmp_path):
    text = """g (float[1,seq,4] x) => (float[1,seq,4] y)
        <int64[1] s = {0}, int64[1] e = {6}, int64[1] k = {1}> {
        cut = Slice(x, s, e, k) y = Relu(cut) }"""
    assert run(path := save(tmp_path, text), (1, 9, 4)).shape == (1, 6, 4)
    assert only_error(path).cause == "cut"


def test_a_length_of_one_is_not_taken_for_the_size_that_works(tmp_path):
    text = "g (float[1,seq,4] x, float[1,7,4] w) => (float[1,seq,4] y) { y = Add(x, w) }"
    assert "only 7" in str(only_error(save(tmp_path, text)))


def test_a_fixed_batch_and_a_fixed_length_are_two_errors(tmp_path):
    text = """g (float[batch,seq,16] x) => (float[batch,seq,4,4] y) <int64[4] s = {1,6,4,4}> {
        y = Reshape(x, s) }"""
    errors = kit.check(save(tmp_path, text), inputs="2x9x16").errors
    assert {error.code for error in errors} == {"batch-fixed-inside", "length-fixed-inside"}


@pytest.mark.parametrize("dims", ["n,h,v,3", "n,c,h,v"])
def test_channels_last_under_dynamic_axes(tmp_path, dims):
    text = f"g (float[{dims}] x, float[4,3,3,3] w) => (float[n,4,?,?] y) {{ y = Conv(x, w) }}"
    assert only_error(save(tmp_path, text), "1x24x24x3").code == "input-layout"


def test_shapes_stored_after_the_fault_are_no_evidence(tmp_path):
    text = """g (float[1,24,24,3] x, float[8,3,3,3] w) => (float[1,8,1,1] y) {
        a = Conv(x, w) y = GlobalAveragePool(a) }"""
    path = save(tmp_path, onnx.shape_inference.infer_shapes(build(text)))
    assert only_error(path).code == "input-layout"


def test_a_longest_length_is_found(tmp_path):
    text = """g (float[1,seq,4] x, float[1,512,4] w) => (float[1,seq,4] y) <int64[1] z = {0},
        int64[1] k = {1}> { n = Shape<start=1, end=2>(x) p = Slice(w, z, n, k) y = Add(x, p) }"""
    path = save(tmp_path, text)
    assert kit.check(path).ok and "512" in only_error(path, "1x600x4").suggestion


def test_rules_are_recovered_from_trials():
    rng = random.Random(0)
    for _ in range(300):
        step = rng.choice((1, 2, 8, 14, 32))
        least = step * rng.randint(1, 3)
        most = least + step * rng.randint(4, 60)
        sizes = range(least, most + 1, step)
        rule = rule_around(sizes.__contains__, rng.choice(sizes))
        rule = capped(rule, sizes.__contains__, most + 5 * step)
        assert (rule.step, rule.least, rule.most) == (step, least, most)
        assert all(size in sizes for size in rule.nearest(rng.randint(1, 2 * most)))
