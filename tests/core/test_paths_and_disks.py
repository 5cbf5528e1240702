"""Paths as people type them, outputs that would destroy an input, and disks that refuse."""

import os
import subprocess
import sys
import tempfile
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import onnx
import pytest
import torch
from file_cases import NET, ONES, assert_command_refuses, matmul, refused
from PIL import Image
from safetensors.torch import save_file
from toy_models import run_file

import kit
from kit.cli import main
from kit.targets import target_named

HAS_OPENVINO = target_named("openvino").installed
WRITERS = {
    "export net.py:net --weights w.pt -i 1x64 --exporter torchscript -o": ".onnx",
    "fix a.onnx -o": ".onnx",
    "view a.onnx -o": ".html",
    "check a.onnx --report": ".html",
    "compare a.onnx a.onnx --plot": ".png",
}
CONVERT = {"convert a.onnx openvino -o": ".xml"} if HAS_OPENVINO else {}


@pytest.fixture(autouse=True)
def in_scratch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("USERPROFILE", str(tmp_path))
    matmul("a.onnx", "a.weights")
    Path("net.py").write_text(NET, "utf-8")
    torch.save(torch.nn.Linear(64, 64).state_dict(), "w.pt")


def export(path):
    model = kit.load_model("net.py:net", weights="w.pt")
    return kit.export(model, "1x64", path, exporter="torchscript")


@pytest.mark.parametrize(("line", "suffix"), WRITERS.items())
def test_an_output_as_it_is_pasted(line, suffix):
    assert main([*line.split(), f' "~/новая папка/模型 [1]{suffix}" ']) == 0
    assert [path.name for path in Path("новая папка").iterdir()] == [f"模型 [1]{suffix}"]


@pytest.mark.parametrize("typed", ["~/мои файлы/{}", "'мои файлы/{}'", " “~/мои файлы/{}”\n"])
def test_an_input_as_it_is_pasted(typed):
    Path("мои файлы").mkdir()
    for name in ("a.onnx", "a.weights", "net.py", "w.pt"):
        Path(name).replace(Path("мои файлы", name))
    file = typed.format("a.onnx")
    assert kit.check(file).ok and kit.compare(file, file).ok and kit.view(file).nodes
    assert kit.fix(file, reference=file).path.resolve() == Path("мои файлы/a.fixed.onnx").resolve()
    assert kit.time_it(file, batches=1, runs=1).ok
    assert kit.load_model(typed.format("net.py:net"), weights=typed.format("w.pt")).in_features


@pytest.mark.parametrize(
    ("stem", "words"),
    [("x" * 300, "too long"), ("x/" * 3000 + "x", "too long"), ("a\0b", "NUL")],
    ids=["name", "path", "nul"],
)
def test_a_path_that_the_system_cannot_hold(stem, words, capsys):
    for line, suffix in (WRITERS | CONVERT).items():
        assert_command_refuses(capsys, [*line.split(), stem + suffix], words)
    for verb in (kit.check, kit.fix, kit.view, kit.time_it, kit.check_targets, export):
        with refused(words):
            verb(f"{stem}.onnx")
    for name in (stem, f"{stem}.pt", f"{stem}.py:Net", f"{stem}.cfg"):
        with refused(words):
            kit.load_model(name)


def test_an_output_that_is_no_place_for_a_file(capsys):
    for line, suffix in (WRITERS | CONVERT).items():
        Path(f"folder{suffix}").mkdir(exist_ok=True)
        assert_command_refuses(capsys, [*line.split(), f"folder{suffix}"], "is a folder")
        assert_command_refuses(capsys, [*line.split(), f"w.pt/x{suffix}"], "not a folder")
    os.mkfifo("pipe.onnx")
    with refused("a device or a pipe"):
        export("pipe.onnx")


def other_names(name, suffix):
    Path(f"soft{suffix}").symlink_to(name)
    os.link(name, f"hard{suffix}")
    return f"soft{suffix}", f"hard{suffix}"


@pytest.mark.parametrize(("line", "suffix"), (WRITERS | CONVERT).items())
def test_no_output_replaces_an_input(line, suffix, capsys):
    read = "w.pt" if "export" in line else "a.onnx"
    for name in other_names(read, suffix):
        assert_command_refuses(capsys, [*line.split(), name], "would destroy")


def test_no_output_replaces_weights_code_or_data(capsys):
    for name in ("w.pt", "net.py", "~/./w.pt", *other_names("w.pt", ".onnx")):
        with refused("would destroy"):
            export(name)
    with refused("would destroy"):
        kit.fix("a.onnx", "a.weights")
    assert_command_refuses(capsys, ["view", "a.onnx", "-o", "a.weights"], "end in .html")
    Image.new("RGB", (8, 8)).save("cat.png")
    line = "compare a.onnx a.onnx -i x=cat.png --plot cat.png"
    assert_command_refuses(capsys, line.split(), "would destroy")
    line = "view a.onnx -o page.html --report ./page.html"
    assert_command_refuses(capsys, line.split(), "two results")


def test_a_read_only_place(capsys, monkeypatch):
    """The refusal is injected, since no mode keeps root out."""
    monkeypatch.setattr(os, "access", lambda path, mode: mode != os.W_OK)
    for line, suffix in (WRITERS | CONVERT).items():
        assert_command_refuses(capsys, [*line.split(), f"out{suffix}"], "read-only")


@contextmanager
def room_for(size):
    resource = pytest.importorskip("resource")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


@pytest.mark.parametrize(("line", "suffix"), (WRITERS | CONVERT).items())
def test_a_write_that_fails_leaves_the_earlier_file(line, suffix, capsys, monkeypatch):
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    Path(f"out{suffix}").write_bytes(b"earlier")
    with room_for(1000):
        assert_command_refuses(capsys, [*line.split(), f"out{suffix}"], f"Can't write out{suffix}")


def test_a_temporary_folder_that_is_gone(monkeypatch, tmp_path):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "gone"))
    with refused("gone"):
        kit.load_model("net.py:net", weights="w.pt")
    with refused("gone"):
        kit.export(torch.nn.ReLU(), "1x64", "out.onnx", exporter="torchscript")


def test_the_command_in_an_ascii_locale():
    (folder := Path("модели")).mkdir()
    matmul(folder / "一.onnx")
    matmul(folder / "二.onnx", "вес.data")
    save_file(weights := torch.nn.Linear(64, 64).state_dict(), folder / "вес.safetensors")
    lines = [
        "check модели/二.onnx --report модели/отчёт.html",
        "compare модели/一.onnx модели/二.onnx --layers --plot модели/слои.png",
        "fix модели/二.onnx --batch 2",
        "view модели/一.onnx",
        "export net.py:net --weights модели/вес.safetensors -i 1x64 --exporter torchscript "
        "-o модели/三.onnx",
    ]
    script = "import sys, kit.cli; sys.exit(max(kit.cli.main(a.split()) for a in sys.argv[1:]))"
    locale = {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    done = subprocess.run(
        [sys.executable, "-c", script, *lines], env=os.environ | locale, capture_output=True
    )
    assert done.returncode == 0, done.stdout + done.stderr
    wanted = torch.nn.functional.linear(torch.from_numpy(ONES), **weights)
    np.testing.assert_allclose(run_file(folder / "三.onnx", ONES)[0], wanted, atol=1e-5)
    assert (folder / "二.fixed.onnx").exists() and (folder / "отчёт.html").exists()


def test_checking_and_viewing_leave_large_weights_on_disk():
    """The weights are a sparse file of 2.3 GB."""
    side = 24_000
    text = f"g (float[N, {side}] x) => (float[N, {side}] y) {{ y = MatMul(x, w) }}"
    model = onnx.parser.parse_model(f'<ir_version: 9, opset_import: ["": 18]> {text}')
    weight = model.graph.initializer.add(name="w", dims=[side, side], data_type=1, data_location=1)
    weight.external_data.add(key="location", value="large.data")
    Path("large.onnx").write_bytes(model.SerializeToString())
    with Path("large.data").open("wb") as data:
        data.truncate(4 * side * side)
    if not Path("/proc/self/status").exists():
        pytest.skip("reads the peak memory from /proc")
    script = (
        "import kit, kit.cli\n"
        "assert kit.check('large.onnx').ok and kit.view('large.onnx').nodes\n"
        "assert not any(kit.cli.main([verb, 'large.onnx']) for verb in ('check', 'view'))\n"
        "print(open('/proc/self/status').read().split('VmHWM:')[1].split()[0])"
    )
    output = subprocess.check_output([sys.executable, "-c", script])
    Path("large.data").unlink()
    assert int(output.split()[-1]) * 1024 < 300e6
