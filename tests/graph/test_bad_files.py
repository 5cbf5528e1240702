"""Every kind of wrong file, given to every verb that takes one."""

import io
import os
import pickle
import shutil
import zipfile
from pathlib import Path

import numpy as np
import onnx
import pytest
import torch
from file_cases import NET, assert_command_refuses, contents, matmul, point_weights_at, refused
from onnx import helper
from safetensors.torch import save_file
from toy_models import graph_file

import kit
from kit.graph.onnx_file import OnnxFile
from kit.targets import target_named

LFS = b"version https://git-lfs.github.com/spec/v1\noid sha256:4d7a\nsize 16384\n"
PAGE = b"\n\n<!DOCTYPE html>\n<html>" + b" " * 20_000
RUNNING = {
    "fix BAD": lambda: kit.fix("bad.onnx"),
    "fix good.onnx --reference BAD": lambda: kit.fix("good.onnx", reference="bad.onnx"),
    "compare BAD good.onnx": lambda: kit.compare("bad.onnx", "good.onnx"),
    "compare good.onnx BAD": lambda: kit.compare("good.onnx", "bad.onnx"),
    "time BAD": lambda: kit.time_it("bad.onnx"),
    "time BAD good.onnx": lambda: kit.time_it("bad.onnx", "good.onnx"),
    "targets BAD": lambda: kit.check_targets("bad.onnx"),
}
if target_named("openvino").installed:
    RUNNING["convert BAD openvino"] = lambda: kit.convert("bad.onnx", "openvino")
READING = {"check BAD": lambda: kit.check("bad.onnx"), "view BAD": lambda: kit.view("bad.onnx")}


@pytest.fixture(autouse=True)
def in_scratch(tmp_path, monkeypatch):
    (tmp_path / "here").mkdir()
    monkeypatch.chdir(tmp_path / "here")
    matmul("good.onnx")
    Path("net.py").write_text(NET, "utf-8")


def write_zip(path):
    with zipfile.ZipFile(path, "w") as archive:
        archive.write("good.onnx")


def write_bytes(content):
    return lambda path: path.write_bytes(content)


def weights():
    return torch.nn.Linear(64, 64).state_dict()


NOT_A_MODEL = {
    "is empty": write_bytes(b""),
    "web page": write_bytes(PAGE),
    "git lfs pull": write_bytes(LFS),
    "JSON text": write_bytes(b'{"error": "Invalid username or password."}'),
    "zip archive": write_zip,
    "a folder": Path.mkdir,
    "a device or a pipe": lambda path: os.mkfifo(path),
    "which is missing": lambda path: path.symlink_to("gone"),
    "There is no file": lambda path: None,
}
NOT_ONNX = NOT_A_MODEL | {
    "PyTorch checkpoint": lambda path: torch.save(weights(), path),
    "pickle": lambda path: save_in_the_old_format(weights(), path),
    "safetensors": lambda path: save_file(weights(), path),
    "export it first": lambda path: torch.jit._trace.trace(torch.nn.ReLU(), torch.ones(1)).save(
        path
    ),
    "cut short": lambda path: path.write_bytes(Path("good.onnx").read_bytes()[:9000]),
    "damaged": lambda path: path.write_bytes(Path("good.onnx").read_bytes()[:30] + bytes(10**6)),
    "no UTF-8": lambda path: path.write_bytes(
        Path("good.onnx").read_bytes().replace(b"Mul", b"\xffol")
    ),
    "no ONNX model.": write_bytes(b"Not Found"),
}


def assert_all_refuse(verbs, capsys, words):
    for line, call in verbs.items():
        with refused(words):
            call()
        assert_command_refuses(capsys, line.replace("BAD", "bad.onnx").split(), words)


@pytest.mark.parametrize("words", NOT_ONNX)
def test_what_is_no_onnx_file_is_named(words, capsys):
    NOT_ONNX[words](Path("bad.onnx"))
    assert_all_refuse(RUNNING | READING, capsys, words)


def test_a_file_cut_at_any_offset_never_passes():
    whole = Path("good.onnx").read_bytes()
    graph_end = len(whole) - 6  # only the opset follows
    for size in {*range(1, 120), *range(120, len(whole), 397), *range(len(whole) - 70, len(whole))}:
        Path("bad.onnx").write_bytes(whole[:size])
        if size == graph_end:
            assert kit.check("bad.onnx").errors[0].code == "opset-version"
        else:
            with pytest.raises(kit.KitError, match="cut short"):
                kit.check("bad.onnx")


def move_out(link):
    outside = Path("w.data").replace("../w.data").resolve()
    return Path("w.data").symlink_to(outside) if link else outside


BAD_WEIGHTS = [
    ("which is missing", lambda: Path("w.data").unlink()),
    ("cut short", lambda: os.truncate("w.data", 9000)),
    ("git lfs pull", lambda: Path("w.data").write_bytes(LFS)),
    ("web page", lambda: Path("w.data").write_bytes(PAGE)),
    ("outside its folder", lambda: move_out(link=True)),
    ("outside its folder", lambda: point_weights_at("bad.onnx", str(move_out(link=False)))),
    ("outside its folder", lambda: point_weights_at("bad.onnx", f"../{move_out(False).name}")),
    ("outside its folder", lambda: point_weights_at("bad.onnx", "C:\\models\\w.data")),
]


@pytest.mark.parametrize(("words", "spoil"), BAD_WEIGHTS)
def test_weights_that_cannot_be_read_are_named(words, spoil, capsys):
    matmul("bad.onnx", "w.data")
    spoil()
    assert_all_refuse(RUNNING, capsys, words)
    (finding,) = kit.check("bad.onnx").errors  # the graph can still be checked and shown
    assert finding.code == "weights-missing" and words in finding.message
    assert kit.view("bad.onnx").nodes == ["y"]


@pytest.mark.parametrize("limit", [2**31, 1000])
def test_a_hugging_face_snapshot_is_read_through_its_links(monkeypatch, limit):
    monkeypatch.setattr("kit.runtimes.onnx_runtime.SINGLE_FILE_LIMIT", limit)
    (snapshot := Path("snapshots/main/onnx")).mkdir(parents=True)
    Path("blobs").mkdir()
    matmul("model.onnx", "model.onnx_data")
    for blob, name in enumerate(("model.onnx", "model.onnx_data")):
        Path(name).replace(f"blobs/{blob}")
        (snapshot / name).symlink_to(f"../../../blobs/{blob}")
    assert kit.check(snapshot / "model.onnx").ok
    comparison = kit.compare("good.onnx", snapshot / "model.onnx", layers=True)
    assert comparison.ok and comparison.layers
    assert kit.compare("good.onnx", kit.fix(snapshot / "model.onnx", batch=2)).ok


def test_a_cycle_is_named_by_every_verb(capsys):
    graph_file("bad.onnx", "g (float[N, 64] x) => (float[N, 64] y) { a = Add(x, y) y = Relu(a) }")
    assert kit.check("bad.onnx").errors[0].code == "cycle"
    assert len(kit.view("bad.onnx").nodes) == 2
    assert_all_refuse(RUNNING, capsys, "made from its own result")


def test_a_file_that_may_not_be_read_is_named(monkeypatch, capsys):
    """The refusal is injected, since no mode keeps root out."""
    shutil.copy("good.onnx", "bad.onnx")
    shutil.copy("good.onnx", "bad.pt")
    really_open = Path.open

    def guarded(path, *args, **kwargs):
        if path.stem == "bad":
            raise PermissionError(13, "Permission denied", str(path))
        return really_open(path, *args, **kwargs)

    monkeypatch.setattr(Path, "open", guarded)
    for call in (*(RUNNING | READING).values(), lambda: kit.load_model("bad.pt")):
        with pytest.raises(kit.KitError, match=r"Can't read bad\.\w+: Permission denied"):
            call()


def save_in_the_old_format(content, file):
    torch.save(content, file, _use_new_zipfile_serialization=False)


def reads_the_old_format_safely():
    """torch 2.16 doesn't, so there even a whole file needs trust."""
    save_in_the_old_format({}, file := io.BytesIO())
    try:
        return torch.load(io.BytesIO(file.getvalue()), weights_only=True) == {}
    except pickle.UnpicklingError:
        return False


def cut(save):
    def write(path):
        save(weights(), path)
        os.truncate(path, 9000)

    return write


NOT_PYTORCH = [
    *NOT_A_MODEL.items(),
    ("already ONNX", matmul),
    ("cut short", cut(torch.save)),
    ("cut short", cut(save_file)),
    ("cut short" if reads_the_old_format_safely() else "trust", cut(save_in_the_old_format)),
    ("no PyTorch file", write_bytes(b"Not Found")),
]


@pytest.mark.parametrize(("words", "write"), NOT_PYTORCH)
def test_what_is_no_checkpoint_is_named(words, write, capsys):
    write(Path("bad.pt"))
    with refused(words):
        kit.load_model("net.py:net", weights="bad.pt")
    with refused(words):
        kit.export("bad.pt", "1x64", "new/folder/out.onnx")
    for verb in ("load", "inputs", "shapes", "export"):
        assert_command_refuses(capsys, [verb, "bad.pt"], words)
    assert_command_refuses(capsys, ["export", "net.py:net", "--weights", "bad.pt"], words)


def test_the_content_decides_and_not_the_name():
    save_file(saved := weights(), "pytorch_model.bin")
    torch.save(saved, "weights.safetensors")
    for name in ("pytorch_model.bin", "weights.safetensors"):
        assert torch.equal(kit.load_model("net.py:net", weights=name).bias, saved["bias"])
    assert kit.compare(shutil.copy("good.onnx", "downloaded"), "good.onnx").ok
    Path("page.py").write_bytes(PAGE)
    with refused("web page"):
        kit.load_model("page.py:Net")


@pytest.mark.parametrize("name", ["x.npy", "x.png"])
@pytest.mark.parametrize("words", ["is empty", "web page", "git lfs pull"])
def test_data_that_failed_to_download_is_named(name, words):
    NOT_A_MODEL[words](Path(name))
    with refused(words):
        kit.compare("good.onnx", "good.onnx", name)


def nested(levels, weight_size):
    """As bytes, since protobuf won't build it either."""

    def field(number, payload):
        return bytes([number << 3 | 2]) + onnx.TensorProto(raw_data=payload).SerializeToString()[1:]

    weight = onnx.numpy_helper.from_array(np.ones(weight_size, "f"), "w")
    graph = helper.make_graph([], "g", [], [], [weight]).SerializeToString()
    for _ in range(levels):
        graph = field(1, field(5, field(6, graph)))  # a node, its attribute, and that one's graph
    return b"\x08\x09" + field(7, graph)


@pytest.mark.parametrize("weight_size", [1, 2000])
def test_nesting_is_named_as_the_cause(weight_size):
    Path("bad.onnx").write_bytes(nested(200, weight_size))
    with refused("nests"):
        OnnxFile.open("bad.onnx")


def test_reading_stops_at_the_limit_on_nodes(monkeypatch):
    monkeypatch.setattr("kit.graph.skim.MAX_NODES", 1000)
    graph = helper.make_graph([helper.make_node("Relu", ["x"], ["y"])] * 1001, "g", [], [])
    # What follows the last node is never reached.
    Path("bad.onnx").write_bytes(helper.make_model(graph).SerializeToString() + b"\xff")
    before = contents()
    with pytest.raises(kit.KitError, match="over 1,000 nodes"):
        kit.check("bad.onnx")
    assert contents() == before
