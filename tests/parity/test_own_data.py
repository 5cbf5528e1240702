import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import kit


def export(model, inputs, folder, **options):
    return kit.export(model, inputs, folder / "m.onnx", exporter="torchscript", **options).path


@pytest.mark.parametrize("dynamic", ["batch", None])
def test_every_form_finds_the_one_bad_sample(tmp_path, dynamic):
    model = nn.Sequential(nn.Hardtanh(-1e6, 1e4), nn.Linear(6, 3))
    file = export(model, "4x6", tmp_path, dynamic=dynamic)
    model[0].max_val = 1e6
    x, labels = torch.randn(10, 6), torch.arange(10)
    x[9, 0] = 1e5  # in the short last batch
    forms = [
        x,
        x.double().numpy(),
        (x, labels),
        list(x),
        (row for row in x.numpy()),
        TensorDataset(x, labels),
        DataLoader(TensorDataset(x, labels), batch_size=3),
        [{"pixels": row, "label": 1} for row in x],
    ]
    for data in forms:
        result = kit.compare(model, file, data=data, layers=True)
        assert len(result.samples) == 10
        assert [sample.name for sample in result.samples if sample.problem] == ["sample 9"]
        assert result.status == "failed" and "sample 9" in result.message
        assert result.first_divergence == "0"
    assert kit.compare(model, file, data=x[:9]).ok


def test_a_folder_names_its_files_and_those_left_out(tmp_path):
    model = nn.Conv2d(3, 2, 1)
    file, folder = export(model, "1x3x32x32", tmp_path), tmp_path / "pictures"
    (folder / "cats").mkdir(parents=True)
    Image.new("RGB", (50, 40), "red").save(folder / "cats" / "a.JPG")
    Image.new("L", (20, 20), 90).save(folder / "b.png")
    (folder / "broken.png").write_text("not a picture")
    (folder / "labels.csv").write_text("a,1")
    result = kit.compare(model, file, data=folder)
    assert result.ok and {sample.name for sample in result.samples} == {"cats/a.JPG", "b.png"}
    assert set(result.unreadable) == {"broken.png", "labels.csv"}
    assert "broken.png" in str(result) and str(tmp_path) not in str(result)
    seen = []

    def preprocess(picture):
        seen.append(picture.size)
        return torch.rand(3, 32, 32)

    assert kit.compare(model, file, data=folder, preprocess=preprocess).ok
    assert seen == [(20, 20), (50, 40)]


def test_several_inputs_by_position_name_or_file(tmp_path):
    class Two(nn.Module):
        def forward(self, a, b):
            return a * 2 - b

    file = export(Two(), "2x3; 2x3", tmp_path)
    a, b = torch.randn(5, 3), torch.randn(5, 3)
    np.savez(tmp_path / "rows.npz", b=b.numpy(), a=a.numpy())
    loader = DataLoader(TensorDataset(a, b, torch.arange(5)), batch_size=2)
    for data in [(a, b), {"b": b, "a": a}, loader, tmp_path / "rows.npz"]:
        result = kit.compare(file, file, data=data)
        assert result.ok and len(result.samples) == 5
        assert np.isin(result.telling_trial.arrays[0], a).all()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"data": np.zeros((3, 5))}, "sample 0 is 5.*takes batch x 6"),
        ({"data": []}, "no samples"),
        ({"data": 7}, "not a int"),
        ({"data": "nowhere"}, "no folder or file"),
        ({"data": np.zeros((3, 6)), "preprocess": lambda x: 1 / 0}, "preprocess fails on sample 0"),
    ],
)
def test_bad_data_is_explained(tmp_path, options, message):
    file = export(nn.Linear(6, 2), "2x6", tmp_path)
    with pytest.raises(kit.KitError, match=message):
        kit.compare(file, file, **options)
