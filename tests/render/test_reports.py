import re
import shutil

import pytest
import torch
from torch import nn

import kit
from kit.cli import main


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    path = tmp_path_factory.mktemp("my private folder") / "mlp.onnx"
    return kit.export("gallery:mlp", "2x20", path, exporter="torchscript")


CALLS = {
    "check": lambda model, file: kit.check(file, inputs=(2, 20)),
    "fix": lambda model, file: kit.fix(file, batch=4),
    "compare": lambda model, file: kit.compare(model, file, tolerance=kit.Tolerance(0.1, 0.1)),
    "export": lambda model, file: kit.export(model, None, file.with_name("b.onnx"), opset=17),
    "infer_inputs": lambda model, file: kit.infer_inputs(model),
    "trace_shapes": lambda model, file: kit.trace_shapes(model, "3x20"),
    "time_it": lambda model, file: kit.time_it(model, str(file), batches=range(1, 3), runs=2),
}


@pytest.mark.parametrize("verb", CALLS)
def test_a_report_stands_alone_and_its_code_runs(exported, verb, tmp_path, monkeypatch):
    result = CALLS[verb](kit.load_model("gallery:mlp"), exported.path)
    page = result.save_report(tmp_path / "report.html").read_text("utf-8")
    assert "private" not in page and str(tmp_path.parent) not in page
    assert f"kit.{verb}(" in page and "onnxruntime" in page
    assert all(link.startswith("data:") for link in re.findall(r'(?:src|href)="([^"]*)', page))
    shutil.copy(exported.path, tmp_path)
    monkeypatch.chdir(tmp_path)
    again = {}
    exec(result.code, again)
    assert again["result"].ok and again["result"].code == result.code


def test_what_is_in_memory_gets_a_placeholder():
    code = kit.trace_shapes(nn.Linear(3, 2), torch.zeros(4, 3)).code
    assert "model = ...  # your Linear" in code and "inputs = ...  # your Tensor of 4x3" in code
    assert code.endswith("kit.trace_shapes(model, inputs)")


def test_names_stay_text(tmp_path):
    model = nn.Sequential()
    model.add_module("<script>alert(1)<", nn.Linear(3, 2))
    page = kit.trace_shapes(model, "1x3").save_report(tmp_path / "r.html").read_text("utf-8")
    assert "<script" not in page and "&lt;script&gt;" in page


def test_the_command_saves_a_report_and_never_over_a_model(exported, tmp_path):
    file, before = str(exported.path), exported.path.read_bytes()
    assert main(["check", file, "--report", str(tmp_path / "r.html")]) == 0
    assert "kit.check(" in (tmp_path / "r.html").read_text("utf-8")
    assert main(["check", file, "--report", file]) == 2
    assert exported.path.read_bytes() == before
