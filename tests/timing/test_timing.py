import json

import pytest
from torch import nn

import kit
from kit.cli import main


def export(model, path, **options):
    return kit.export(model, "3x6", path, exporter="torchscript", **options).path


def test_both_sides_run_at_each_batch_after_warming_up(tmp_path):
    model, seen = nn.Linear(6, 2), []
    file = export(model, tmp_path / "m.onnx")
    model.register_forward_pre_hook(lambda module, args: seen.append(len(args[0])))
    result = kit.time_it(model, file, batches=[7, 5], warmup=2, runs=4)
    assert [(row.batch, row.side) for row in result.rows] == [
        (batch, side) for batch in (5, 7) for side in ("PyTorch", "ONNX Runtime")
    ]
    assert seen.count(7) == 6 and model.training
    for row in result.rows:
        assert row.latency.runs == 4 and row.latency.low <= row.latency.median <= row.latency.high
        assert row.throughput == pytest.approx(1e3 * row.batch / row.latency.median)
    assert [axes.get_title("left") for axes in result.plot().axes] == ["Latency", "Throughput"]


def test_a_fixed_batch_is_timed_as_it_is(tmp_path, capsys):
    file = export(nn.Linear(6, 2), tmp_path / "m.onnx", dynamic=None)
    capsys.readouterr()
    assert main(["time", str(file), "--runs", "2", "--json"]) == 0
    result = json.loads(capsys.readouterr().out)
    assert [row["batch"] for row in result["rows"]] == [3] and "fixed at 3" in result["notes"][0]


@pytest.mark.parametrize("options", [{"batches": [0]}, {"batches": "8"}, {"runs": 0}])
def test_bad_counts_are_refused(options):
    with pytest.raises(kit.KitError, match=" not "):
        kit.time_it(None, "m.onnx", **options)
