from contextlib import suppress

import onnx
import pytest
from graph_text import build, only_error, save
from mutating import SEEDS, mutated

import kit


@pytest.mark.parametrize("text", SEEDS, ids=[text.split()[0] for text in SEEDS])
def test_damage_gives_a_finding_or_a_kit_error(tmp_path, text):
    healthy, path, failed = build(text), tmp_path / "net.onnx", 0
    assert {f.code for f in kit.check(save(tmp_path, healthy)).errors} <= {"batch-fixed-inside"}
    for seed in range(30):
        onnx.save(mutated(healthy, seed), path)
        with suppress(kit.KitError):
            failed += not kit.check(path).ok
            if seed % 5 == 0:
                assert str(kit.fix(path, batch=[None, "dynamic", 3][seed % 3]))
    assert failed > 10


@pytest.mark.parametrize(
    ("body", "words"),
    [
        ('y = MaxPool<kernel_shape=[1], strides="one">(x)', "strides"),
        ("y = Flatten<axis=[1]>(x)", "axis"),
        (
            """y = Loop<body = b (int64 i, bool go, float[1,2,3] v) => (bool on, float[1,2,3] u) {
                on = Identity(go)
                u = Neg(v) }>("", "", x)""",
            "never ends",
        ),
        (
            "y = Scan<num_scan_inputs=0, body = b (float[1,2,3] v) => (float[1,2,3] u) "
            "{ u = Neg(v) }>(x)",
            "num_scan_inputs",
        ),
    ],
    ids=["text for a list", "list for a number", "endless loop", "nothing to scan"],
)
def test_a_malformed_node_is_named(tmp_path, body, words):
    finding = only_error(save(tmp_path, f"g (float[1,2,3] x) => (float[1,2,3] y) {{ {body} }}"))
    assert finding.code == "malformed-node" and words in finding.message


def test_a_misfit_between_constants_is_found(tmp_path):
    text = """g (float[2,2] x, float[2,3] w0, float[4,2] w1) => (float[2,2] y) {
        p = MatMul(w0, w1)
        y = Add(x, p) }"""
    assert only_error(save(tmp_path, text)).node == "p"
