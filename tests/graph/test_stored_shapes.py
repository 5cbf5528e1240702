import warnings

import numpy as np
import onnx
import onnxruntime as ort
import pytest
import torch
from torch import nn

from kit.graph.onnx_file import OnnxFile
from kit.graph.storing.stored_shapes import store_shapes
from kit.graph.walk import dims_of


class Pyramid(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(
            nn.Conv2d(3, 4, 3, 2, 1),
            nn.MaxPool2d(2, 2, 1, ceil_mode=True),
            nn.Conv2d(4, 4, 5, 3),
            nn.Upsample(scale_factor=2),
        )
        self.head = nn.Linear(4, 5)

    def forward(self, x):
        x = self.body(x)
        return self.head(x.flatten(2).transpose(1, 2)[:, :300].mean(1))


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm = nn.LSTM(8, 6, batch_first=True, bidirectional=True)

    def forward(self, x):
        return self.lstm(x)[0].reshape(-1, 12)


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.qkv = nn.Linear(8, 24)

    def forward(self, x):
        batch, length, _ = x.shape
        q, k, v = self.qkv(x).view(batch, length, 3, 2, 4).permute(2, 0, 3, 1, 4)
        mixed = nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True)
        return mixed.transpose(1, 2).reshape(batch * length, 8)


def stored(file):
    return {v.name: dims_of(v) for v in (*file.model.graph.value_info, *file.model.graph.output)}


def from_text(tmp_path, text):
    model = onnx.parser.parse_model(f'<ir_version: 8, opset_import: ["": 17, "my": 1]> {text}')
    onnx.save(model, tmp_path / "m.onnx")
    return OnnxFile.open(tmp_path / "m.onnx")


@pytest.mark.parametrize(
    ("model", "dims", "output"),
    [
        (Pyramid, ("batch", 3, "height", "width"), ("batch", 5)),
        (Recurrent, ("batch", "sequence", 8), ("batch*sequence", 12)),
        (Attention, ("batch", "sequence", 8), ("batch*sequence", 8)),
    ],
)
def test_stored_shapes_are_true_at_other_sizes(tmp_path, model, dims, output):
    axes = {axis: dim for axis, dim in enumerate(dims) if isinstance(dim, str)}
    example = torch.zeros([32 if axis in axes else dim for axis, dim in enumerate(dims)])
    path = tmp_path / "m.onnx"
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(
            model().eval(), example, path, dynamo=False, input_names=["x"], dynamic_axes={"x": axes}
        )
    file, probe = OnnxFile.open(path), onnx.load(path)
    assert store_shapes(file) == []
    shapes = stored(file)
    assert shapes[file.outputs[0].name] == output
    del probe.graph.output[:]
    probe.graph.output.extend(map(onnx.helper.make_empty_tensor_value_info, shapes))
    everything = ort.InferenceSession(probe.SerializeToString())
    shipped = ort.InferenceSession(file.with_weights().SerializeToString())
    random = np.random.default_rng(0)
    for batch in (1, 2, 3, 5) * 3:
        sizes = {name: int(random.integers(20, 200)) for name in axes.values()} | {"batch": batch}
        feed = {"x": np.zeros([sizes.get(dim, dim) for dim in dims], np.float32)}
        shipped.run(None, feed)
        for (name, shape), array in zip(shapes.items(), everything.run(None, feed), strict=True):
            for dim, size in zip(shape, array.shape, strict=True):
                if str(dim).startswith("from_"):
                    sizes.setdefault(dim, size)
                assert eval(str(dim), {}, sizes) == size, (name, shape, sizes)


def test_formulas_read_as_people_write_them(tmp_path):
    file = from_text(
        tmp_path,
        """g (float[batch, 4, height, 8] x, float[batch, 4, past, 8] cache) => (float[?, ?] y) {
            pooled = MaxPool<kernel_shape=[3, 3], strides=[2, 2], pads=[1, 1, 1, 1]>(x)
            joined = Concat<axis=2>(cache, x)
            y = Flatten<axis=2>(x)
        }""",
    )
    store_shapes(file)
    assert stored(file) == {
        "pooled": ("batch", 4, "(height+1)//2", 4),
        "joined": ("batch", 4, "height+past", 8),
        "y": ("4*batch", "8*height"),
    }


def test_what_cannot_be_known_is_left_open(tmp_path):
    file = from_text(
        tmp_path,
        """g (float[batch, 4] x) => (int64[?, ?] found) {
            found = NonZero(x)
            odd = my.Op(x)
        }""",
    )
    assert store_shapes(file) == ["odd"]
    assert stored(file)["found"] == (2, None)


def test_refresh_replaces_stale_shapes(tmp_path):
    file = from_text(
        tmp_path, "g (float[8, 4] x) => (float[1, 4] y) <float[1, 4] a> {a = Relu(x) y = Neg(a)}"
    )
    store_shapes(file)
    assert stored(file) == {"a": (1, 4), "y": (1, 4)}
    store_shapes(file, refresh=True)
    assert stored(file) == {"a": (8, 4), "y": (8, 4)}


def test_a_branch_that_is_never_taken_does_not_stop_the_file_from_loading(tmp_path):
    file = from_text(
        tmp_path,
        """g (float[batch, 4] x) => (float[?, ?] y)
        <int64[1] one = {1}, int64[2] times = {1, 2}> {
            shape = Shape(x)
            wider = Mul(shape, times)
            zeros = ConstantOfShape(wider)
            a = Relu(zeros)
            size = Gather(wider, one)
            single = Equal(size, one)
            y = If(single) <
                then_branch = t () => (float[] squeezed) {squeezed = Squeeze(a, one)},
                else_branch = e () => (float[] same) {same = Identity(a)}>
        }""",
    )
    feed = {"x": np.zeros((3, 4), np.float32)}
    assert ort.InferenceSession(file.path).run(None, feed)[0].shape == (3, 8)
    store_shapes(file)
    assert stored(file)["y"] == ("batch", 8)
    assert ort.InferenceSession(file.model.SerializeToString()).run(None, feed)[0].shape == (3, 8)


def test_refresh_goes_inside_a_loop(tmp_path):
    file = from_text(
        tmp_path,
        """g (float[batch, 3] x) => (float[1, 3] y) <int64 n = {2}> {
            y = Loop(n, "", x) <body = b (int64 i, bool go, float[1, 3] s)
                => (bool on, float[1, 3] t) {on = Identity(go)  t = Add(s, x)}>
        }""",
    )
    assert store_shapes(file, refresh=True) == []
    body = file.model.graph.node[0].attribute[0].g
    assert dims_of(body.input[2]) == dims_of(body.output[1]) == stored(file)["y"] == ("batch", 3)
    session = ort.InferenceSession(file.model.SerializeToString())
    assert (session.run(None, {"x": np.ones((5, 3), np.float32)})[0] == np.full((5, 3), 3)).all()
