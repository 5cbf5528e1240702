import json
import subprocess
import sys

import numpy as np
import pytest
import torch
from toy_models import graph_file

import kit
from kit.parity.measuring.difference import measure
from kit.parity.measuring.tolerance import tolerance_for

FLOAT32 = tolerance_for(np.dtype("float32"))


@pytest.fixture
def file(tmp_path):
    def make(name, body, outputs="float[N, 8] y", inputs="float[N, 8] x"):
        return graph_file(tmp_path / f"{name}.onnx", f"g ({inputs}) => ({outputs}) {{ {body} }}")

    return make


def test_figures_agree_with_torch():
    a, b = torch.randn(6, 10), torch.randn(6, 10)
    found = measure(a.numpy(), b.numpy(), FLOAT32)
    assert found.max_abs_error == pytest.approx((a - b).abs().max())
    assert found.mean_abs_error == pytest.approx((a - b).abs().mean())
    assert found.relative_error == pytest.approx(torch.dist(a, b) / a.norm())
    assert found.cosine_similarity == pytest.approx(
        torch.cosine_similarity(a.ravel(), b.ravel(), 0).item(), 1e-4
    )
    assert found.top1_agreement == pytest.approx((a.argmax(1) == b.argmax(1)).float().mean())
    shared = [
        len({*x.tolist()} & {*y.tolist()}) for x, y in zip(a.topk(5)[1], b.topk(5)[1], strict=True)
    ]
    assert found.top5_agreement == pytest.approx(sum(shared) / 30)


@pytest.mark.parametrize("scale", [1e-8, 1, 1e8])
def test_the_tolerance_follows_the_scale(scale):
    a = (np.random.default_rng(0).normal(size=100) * scale).astype(np.float32)
    assert not measure(a, a + np.float32(1e-5 * scale), FLOAT32).problem
    assert measure(a, a + np.float32(1e-2 * scale), FLOAT32).problem


def test_a_mask_fill_excuses_nothing():
    a = np.array([-1e9, -1e9, 1, 2], np.float32)
    assert measure(a, a + np.array([0, 0, 0.5, 0], np.float32), FLOAT32).problem


def test_nan_and_inf_are_counted_and_must_coincide():
    a, b = np.array([np.nan, np.inf, 1]), np.array([np.nan, np.inf, np.nan])
    assert not measure(a, a, FLOAT32).problem
    found = measure(a, b, FLOAT32)
    assert (found.nan_counts, found.inf_counts) == ((1, 2), (1, 1))
    assert "NaN" in found.problem


def test_integers_must_be_equal():
    a = np.array([2**60])
    assert measure(a, a + 1, tolerance_for(a.dtype)).problem


def test_equal_files_pass_at_several_batch_sizes(file):
    result = kit.compare(file("a", "y = Add(x, x)"), file("b", "n = Neg(x)  y = Sub(x, n)"))
    assert result.ok
    assert {1, 2, 3} <= {trial.batch for trial in result.trials}
    assert json.loads(json.dumps(result.to_dict(), allow_nan=False))["outputs"][0]["name"] == "y"


def test_a_difference_that_the_example_hides_is_found(file):
    result = kit.compare(file("a", "y = Abs(x)"), file("b", "y = Relu(x)"), torch.rand(1, 8))
    assert result.status == "failed"
    assert not result.trials[0].problem
    assert "negative data" in result.message


def test_a_difference_at_larger_batches_is_found(file):
    mixing = file("b", "m = ReduceMax<keepdims=1>(x)  y = Sub(x, m)")
    rows = file("a", "a = Constant<value_ints=[1]>()  m = ReduceMax(x, a)  y = Sub(x, m)")
    result = kit.compare(rows, mixing, "1x8")
    assert [bool(t.problem) for t in result.trials] == [t.batch > 1 for t in result.trials]


def test_another_shape_or_output_count_fails(file):
    plain = file("a", "y = Relu(x)")
    turned = kit.compare(plain, file("b", "r = Relu(x)  y = Transpose(r)", "float[8, N] y"))
    assert turned.status == "failed"
    assert "shape" in turned.message
    assert "<img" in turned._repr_html_()
    two = kit.compare(plain, file("c", "y = Relu(x)  z = Neg(x)", "float[N,8] y, float[N,8] z"))
    assert two.status == "failed"
    assert "2 outputs" in two.message


@pytest.mark.parametrize(
    ("body", "outputs", "words"),
    [
        ("y = Sub(x, x)", "float[N, 8] y", "ignores the input"),
        ("z = Sub(x, x)  y = NonZero(z)", "int64[2, K] y", "empty"),
        ("z = Sub(x, x)  y = Div(z, z)", "float[N, 8] y", "NaN"),
        ("y = Relu(x)  z = Sub(x, x)", "float[N, 8] y, float[N, 8] z", "z ignores"),
    ],
)
def test_outputs_that_prove_nothing_are_inconclusive(file, body, outputs, words):
    result = kit.compare(file("a", body, outputs), file("b", body, outputs))
    assert (result.status, result.ok) == ("inconclusive", False)
    assert words in result.message


def test_a_constant_table_beside_a_live_output_passes(file):
    both = file(
        "a", "y = Relu(x)  t = Constant<value_floats=[1.0, 2.0]>()", "float[N,8] y, float[2] t"
    )
    assert kit.compare(both, both).ok


def test_a_fixed_file_sets_the_size_for_a_dynamic_one(file):
    fixed = file("b", "y = Relu(x)", "float[4, 8] y", "float[4, 8] x")
    assert kit.compare(file("a", "y = Relu(x)"), fixed).ok


def test_model_against_a_stock_export(tmp_path):
    model, path = kit.load_model("gallery:cnn"), tmp_path / "cnn.onnx"
    torch.onnx.export(model, (torch.rand(1, 3, 32, 32),), path, dynamo=False)
    assert kit.compare(model, path).ok
    model.classifier.bias.data[3] += 0.01
    result = kit.compare(model, path)
    assert result.status == "failed"
    assert result.outputs[0].max_abs_error == pytest.approx(0.01, rel=1e-3)
    assert kit.compare(model, path, tolerance=kit.Tolerance(0, 1)).ok


def test_the_four_plots(file):
    figure = kit.compare(file("a", "y = Abs(x)"), file("b", "y = Relu(x)")).plot()
    assert [axes.get_title("left") for axes in figure.axes[:4]] == [
        "Errors against the tolerance",
        "Value against value",
        "Where the error lies",
        "Error by batch size",
    ]


def test_names_stay_text(file):
    path = file("a", '"<b>$\\\\x$" = Relu(x)', 'float[N, 8] "<b>$\\\\x$"')
    page = kit.compare(path, path)._repr_html_()
    assert "&lt;b&gt;$" in page
    assert "<b>$" not in page


def test_two_files_need_no_torch(file):
    path = str(file("a", "y = Relu(x)"))
    code = (
        f"import kit, sys; assert kit.compare({path!r}, {path!r}).ok; print('torch' in sys.modules)"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "False"
