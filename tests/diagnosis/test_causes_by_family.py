"""One slip in each kind of network. The cause is named, and no wrong repair is called passed."""

import numpy as np
import pytest
from graphs import noise, run, save

import kit

ATTENTION = """(float[2,5,12] x) => (float[2,5,12] y)
    <int64[4] heads = {2,5,3,4}, int64[4] again = {2,5,3,4}, int64[3] whole = {2,5,12}> {
    p = MatMul(x, w) q4 = Reshape(p, heads) k4 = Reshape(x, again) v4 = Reshape(x, heads)
    v = Transpose<perm=[0,2,1,3]>(v4)
    q = Transpose<perm=[0,2,1,3]>(q4) k = Transpose<perm=[0,2,3,1]>(k4)
    s = MatMul(q, k) a = Softmax<axis=-1>(s) c = MatMul(a, v)
    back = Transpose<perm=[0, 2, 1, 3]>(c) flat = Reshape(back, whole) y = Add(flat, x) }"""
RECURRENT = """(float[2,7,4] x) => (float[2,3] y) <int64[2] rows = {2,10}> {
    t = Transpose<perm=[1,0,2]>(x) o, h = GRU<hidden_size=5, direction="bidirectional">(t, w, r)
    u = Transpose<perm=[1, 0, 2]>(h) f = Reshape(u, rows) y = MatMul(f, fc) }"""
EINSUM = """(float[2,6,4] x) => (float[2,6,3] y) {
    e = Einsum<equation="btd,dh->bth">(x, w) r = Relu(e) y = MatMul(r, fc) }"""
AUDIO = """(float[1,2,40] x) => (float[1,2,40] y) {
    down = Conv<strides=[2], pads=[1,1]>(x, w) mid = Conv<dilations=[2], pads=[4,0]>(down, v)
    skip = Add(mid, down) up = ConvTranspose<strides=[2], pads=[1, 1]>(skip, w) y = Add(up, x) }"""
DETECTOR = """(float[1,20,7] x) => (int64[k,3] y) <int64[2] parts = {4,3}, int64[1] most = {5}> {
    boxes, raw = Split<axis=2>(x, parts) scores = Transpose<perm=[0,2,1]>(raw)
    y = NonMaxSuppression(boxes, scores, most) }"""
CHANNELS_LAST = """(float[1,8,8,3] x) => (float[1,5] y) <int64[2] rows = {-1,96}> {
    first = Transpose<perm=[0,3,1,2]>(x) c = Conv<auto_pad="SAME_UPPER", strides=[2,2]>(first, w)
    last = Transpose<perm=[0,2,3,1]>(c) a = Add(last, b) f = Reshape(a, rows) y = MatMul(f, fc) }"""
BRANCH = """(float[2,4] x) => (float[4,3] y) <float zero = {0}> {
    total = ReduceSum<keepdims=0>(x) c = Greater(total, zero)
    z = If(c) <then_branch = yes () => (a) { t = Transpose<perm=[1,0]>(x) a = MatMul(t, w) },
        else_branch = no () => (b) { n = Transpose(x) m = MatMul(n, w) b = Cast<to=1>(m) }>
    y = Relu(z) }"""
LOOP = """(float[5,2,4] x) => (float[2,3] y) <int64 n = {5}> {
    y = Loop(n, , h0) <body = step (int64 i, bool go, float[2,3] h) => (bool on, next) {
        on = Identity(go) row = Gather<axis=0>(x, i) both = Concat<axis=1>(row, h)
        m = MatMul(both, w) next = Tanh(m) }> }"""
SCAN = """(float[5,2,4] x) => (float[2,3] y) {
    y = Scan<num_scan_inputs=1, body = step (float[2,3] h, float[2,4] row) => (next) {
        m = Gemm<transB=1>(row, w) a = Add(m, h) next = Tanh(a) }>(h0, x) }"""
FLIPPED = """(float[2,5] x) => (float[2,5] y)
    <int64[1] first = {-1}, int64[1] end = {-9}, int64[1] axes = {1}, int64[1] steps = {-1}> {
    back = Slice(x, first, end, axes, steps) y = Add(back, x) }"""
FILLED = """(float[2,3,4] x) => (float[2,3,4] y) {
    last = Shape<start=1, end=3>(x) zeros = ConstantOfShape(last) y = Add(x, zeros) }"""
FILTER = """(float[1,1,1,40] x) => (float[1,1,1,40] y) {
    conv = Conv<dilations=[1,1], pads=[0,1,0,7]>(x, w) y = Add(conv, x) }"""
HEAD = """(float[1,2,6,6] x) => (float[1,2,1,1] y) <int64[4] one = {1,2,1,1}> {
    pool = AveragePool<kernel_shape=[7,7], pads=[0,0,1,1]>(x) y = Reshape(pool, one) }"""
ANY_BATCH = """(float[N,6,1,1] x) => (float[N,1,1,6] y) <int64[4] last = {-1,1,1,6}> {
    y = Reshape(x, last) }"""
ANY_LENGTH = """(float[1,2,n] x) => (float[1,2,m] y) { y = Conv<auto_pad="NOTSET">(x, w) }"""
UNTAKEN = """(float[2,4] x) => (float[2,4] y) <int64 one = {1}> {
    count = Size(x) c = Equal(count, one)
    y = If(c) <else_branch = no () => (b) { b = Neg(x) }, then_branch = yes () => (a) {
        s = Squeeze(x) h = Constant<value=float {2}>() a = Mul(s, h) }> }"""
WEIGHTS = {
    ATTENTION: {"w": (12, 12)},
    RECURRENT: {"w": (2, 15, 4), "r": (2, 15, 5), "fc": (10, 3)},
    EINSUM: {"w": (4, 5), "fc": (5, 3)},
    AUDIO: {"w": (2, 2, 4), "v": (2, 2, 3)},
    CHANNELS_LAST: {"w": (6, 3, 3, 3), "b": (6,), "fc": (96, 5)},
    BRANCH: {"w": (2, 3)},
    LOOP: {"h0": (2, 3), "w": (7, 3)},
    SCAN: {"h0": (2, 3), "w": (3, 4)},
    FILTER: {"w": (1, 1, 1, 9)},
    ANY_LENGTH: {"w": (2, 2, 3)},
}
SLIPS = [
    (ATTENTION, "axis=-1", "axis=4", "a"),
    (ATTENTION, "[0,2,3,1]", "[0,2,1,3]", "k"),
    (ATTENTION, "again = {2,5,3,4}", "again = {2,5,4,3}", "k4"),
    (RECURRENT, "hidden_size=5", "hidden_size=15", "o"),
    (RECURRENT, "bidirectional", "forward", "o"),
    (RECURRENT, "[1,0,2]", "[1,2,0]", "t"),
    (EINSUM, "dh->", "hd->", "e"),
    (EINSUM, "->bth", "->bht", "e"),
    (AUDIO, "[4,0]", "[2,0]", "mid"),
    (AUDIO, "pads=[1, 1]", "pads=[0, 0]", "up"),
    (DETECTOR, "[0,2,1]", "[0,1,2]", "scores"),
    (DETECTOR, "{4,3}", "{3,4}", "boxes"),
    (CHANNELS_LAST, "SAME_UPPER", "VALID", "c"),
    (CHANNELS_LAST, "[0,2,3,1]", "[0,1,2,3]", "last"),
    (CHANNELS_LAST, "[0,3,1,2]", "[0,2,3,1]", "first"),
    (BRANCH, "to=1", "to=10", "b"),
    (BRANCH, "perm=[1,0]", "perm=[0,1]", "t"),
    (LOOP, "Gather<axis=0>", "Gather<axis=1>", "row"),
    (LOOP, "Concat<axis=1>", "Concat<axis=0>", "both"),
    (SCAN, "transB=1", "transB=0", "m"),
    (FLIPPED, "steps = {-1}", "steps = {1}", "back"),
    (FILLED, "start=1, end=3", "start=1, end=2", "last"),
    (FILTER, "dilations=[1,1]", "dilations=[2,2]", "conv"),
    (HEAD, "[7,7]", "[0,7]", "pool"),
    (ANY_BATCH, "{-1,1,1,6}", "{-1,6,1,1}", "y"),
    (ANY_LENGTH, "NOTSET", "zeros", "y"),
    (UNTAKEN, "float {2}", "double {2}", "a"),
]


@pytest.mark.parametrize(("text", "old", "new", "cause"), SLIPS, ids=[s[2] for s in SLIPS])
def test_the_cause_is_named_and_the_right_repair_is_offered(tmp_path, text, old, new, cause):
    good = save(tmp_path, text, name="good.onnx", **WEIGHTS.get(text, {}))
    bad = save(tmp_path, text.replace(old, new), **WEIGHTS.get(text, {}))
    result = kit.fix(bad)
    assert [error.cause for error in result.before.errors] == [cause], result.before
    x = noise(*(n if isinstance(n, int) else 8 for n in result.before.inputs[0].shape))
    wanted = run(good, x)
    results = [result] if result.ok else (kit.fix(bad, pick=c.pick) for c in result.candidates)
    assert any(np.array_equal(run(one.path, x), wanted) for one in results), result


def test_an_input_that_no_convolution_reads_is_not_blamed_for_its_layout(tmp_path):
    text = """(float[2,6,4] q, float[2,5,4] k) => (float[2,6,5] y) {
        y = Einsum<equation="bid,bdj->bij">(q, k) }"""
    assert [error.cause for error in kit.check(save(tmp_path, text)).errors] == ["y"]
