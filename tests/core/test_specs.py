import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from kit import KitError
from kit.core.datafiles import fit_picture
from kit.core.specs import parse_specs

FORMS = [
    lambda s: "x".join(s),
    lambda s: "X".join(s),
    lambda s: "×".join(s),
    lambda s: " x ".join(s),
    lambda s: " × ".join(s),
    lambda s: "*".join(s),
    lambda s: " ".join(s),
    lambda s: "\u00a0".join(s),
    lambda s: "，".join(s),
    lambda s: f"({', '.join(s)},)",
    lambda s: f" [{','.join(s)}]\n",
    lambda s: f"torch.Size([{', '.join(s)}])",
    lambda s: f"torch.randn({', '.join(s)})",
    lambda s: f'"{"x".join(s)}"',
    lambda s: tuple(map(int, s)),
    lambda s: list(map(int, s)),
    lambda s: torch.Size(map(int, s)),
]


@settings(derandomize=True, max_examples=300, deadline=None)
@given(st.lists(st.integers(1, 40), min_size=1, max_size=5), st.sampled_from(FORMS))
def test_every_way_of_writing_a_shape_reads_the_same(shape, form):
    (spec,) = parse_specs(form([str(size) for size in shape]))
    assert (spec.shape, spec.name, spec.dtype, spec.axes) == (tuple(shape), None, None, {})


@settings(derandomize=True, max_examples=500, deadline=None)
@given(st.text("0123456789xN,:;()[] -=?.~\n'float×", max_size=24))
def test_any_text_is_read_or_refused_clearly(text):
    try:
        specs = parse_specs(text)
    except KitError as error:
        assert str(error)
    else:
        assert all(size is None or size > 0 for spec in specs for size in spec.shape)


@pytest.mark.parametrize(
    ("text", "shape", "axes"),
    [
        ("N,3,224,224", (None, 3, 224, 224), {0: "N"}),
        ("Nx3xHxW", (None, 3, None, None), {0: "N", 2: "H", 3: "W"}),
        ("batchx3x8x8", (None, 3, 8, 8), {0: "batch"}),
        ("-1x3x8x8", (None, 3, 8, 8), {0: "batch"}),
        ("(None, 3, 8, 8)", (None, 3, 8, 8), {0: "batch"}),
        ("batch, max_len=12", (None, 12), {0: "batch", 1: "max_len"}),
        ("batch x 16", (None, 16), {0: "batch"}),
    ],
)
def test_named_axes(text, shape, axes):
    (spec,) = parse_specs(text)
    assert (spec.shape, spec.axes) == (shape, axes)


@pytest.mark.parametrize(
    ("text", "name", "dtype"),
    [
        ("images:1x3x640x640:float16", "images", "float16"),
        ("images: [1, 3, 640, 640] : FP16", "images", "float16"),
        ("1x3x640x640:torch.uint8", None, "uint8"),
        ("1x3x640x640 float16", None, "float16"),
        ("(1, 3, 640, 640), int64", None, "int64"),
        ("torch.randn(1, 3, 640, 640, dtype=torch.half)", None, "float16"),
        ("float32[1,3,640,640]", None, "float32"),
        ("images: float16[1,3,640,640]", "images", "float16"),
        ("images[1,3,640,640]", "images", None),
        ("1,3,640x640", None, None),
        ("input:0:1x3x640x640", "input:0", None),
    ],
)
def test_name_and_type(text, name, dtype):
    (spec,) = parse_specs(text)
    assert (spec.name, spec.shape, spec.dtype) == (name, (1, 3, 640, 640), dtype)


@pytest.mark.parametrize(
    "several",
    [
        "1x3; 2x4",
        "1x3\r\n2x4",
        "1x3 2x4",
        "1x3, 2x4",
        "(1, 3), (2, 4)",
        "[[1, 3], [2, 4]]",
        "a:1x3,b:2x4",
        "a:1x3:float32 b:2x4:int64",
        "a:[1,3] b:[2,4]",
        ["1x3", (2, 4)],
        {"a": (1, 3), "b": "2x4"},
    ],
)
def test_several_inputs(several):
    assert [spec.shape for spec in parse_specs(several)] == [(1, 3), (2, 4)]


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("1x3x0x4", "Axis 2"),
        ("1,,3", "missing"),
        ("1x3x2.5", "'2.5' is no size"),
        ("1x3:flaot32", "float32"),
        ("1x3x2240000x2240000", "mistyped"),
        ("1x3'4", "is no size"),
        ("1x3x224²", "²"),
        ("1x44,100", "44,100 may be one size or two"),
        ("1 x 3 x 1 280 x 720", "1 280 may be one size or two"),
        ("1,3,1,024,1,024", "starts with 0"),
        ("~\0", "no shape"),
        ("é" * 200 + ";1x3", "no size"),
        ("", "missing"),
        ("photo.jpg", "no file"),
    ],
)
def test_bad_specs_name_the_cause(text, words):
    with pytest.raises(KitError, match=words):
        parse_specs(text)


def test_arrays_from_files(tmp_path):
    array = np.arange(6, dtype=np.int32).reshape(2, 3)
    np.save(tmp_path / "my data.npy", array)
    np.savez(tmp_path / "both.npz", ids=array, mask=array > 2)
    (spec,) = parse_specs(f'"{tmp_path / "my data.npy"}"')
    np.testing.assert_array_equal(spec.data, array)
    assert parse_specs(f"ids:{tmp_path / 'my data.npy'}")[0].name == "ids"
    assert [spec.name for spec in parse_specs(tmp_path / "both.npz")] == ["ids", "mask"]


def test_a_pickle_in_an_array_file_is_not_run(tmp_path):
    np.save(tmp_path / "objects.npy", np.array([{}], dtype=object))
    with pytest.raises(KitError, match="Can't read"):
        parse_specs(tmp_path / "objects.npy")


def test_a_picture_is_fitted_to_either_layout(tmp_path):
    Image.new("RGBA", (30, 20), (255, 0, 51, 255)).save(tmp_path / "red.PNG")
    (spec,) = parse_specs(tmp_path / "red.PNG")
    first = fit_picture(spec.data, (2, 3, None, 8), "float32")
    assert first.shape == (2, 3, 20, 8)
    np.testing.assert_allclose(first[1, :, 0, 0], [1, 0, 0.2])
    assert fit_picture(spec.data, (1, 8, 8, 3), "uint8")[0, 0, 0].tolist() == [255, 0, 51]
