import copy
import random
import weakref

import onnx
import pytest
import torch
from torch import nn
from torchvision.models import ResNet, VisionTransformer
from torchvision.models.resnet import Bottleneck
from toy_models import Wrapped, graph_file

import kit
from kit.runtimes.onnx_runtime import OrtRunner

BOTH = pytest.mark.parametrize("dynamo", [True, False], ids=["dynamo", "torchscript"])


@pytest.fixture
def exported(tmp_path):
    def export(model, *args, dynamo=False, name="model", **options):
        path = tmp_path / f"{name}.onnx"
        torch.onnx.export(model, args, path, dynamo=dynamo, verbose=False, **options)
        return path

    return export


def resnet():
    model = ResNet(Bottleneck, [2, 2, 1, 1], width_per_group=8)
    model.layer3, model.layer4, model.fc = nn.Identity(), nn.Identity(), nn.Linear(512, 10)
    return model, torch.rand(2, 3, 32, 32)


def vit():
    model = VisionTransformer(32, 8, 3, 2, 16, 32, num_classes=5)
    nn.init.normal_(model.heads.head.weight)
    return model, torch.rand(2, 3, 32, 32)


def bert():
    from transformers import BertConfig, BertModel

    sizes = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
    config = BertConfig(vocab_size=99, intermediate_size=64, initializer_range=0.2, **sizes)
    return Wrapped(lambda m, x: m.bert(x)[:2], bert=BertModel(config)), torch.randint(99, (2, 7))


@pytest.mark.slow
@BOTH
@pytest.mark.parametrize("build", [resnet, vit, bert])
def test_a_layer_changed_at_random_is_named(build, dynamo, exported):
    model, x = build()
    path = exported(model.eval(), x, dynamo=dynamo)
    same = kit.compare(model, path, x, layers=True)
    assert (same.status, same.first_divergence) == ("passed", None)
    assert same.layers_paired >= 0.9 * same.layers_total
    names = [n for n, m in model.named_modules() if list(m.parameters(False))]
    rng, missed = random.Random(dynamo), []
    for name in rng.sample(names, 8):
        changed = copy.deepcopy(model)
        weight = next(changed.get_submodule(name).parameters())
        weight.data += 0.05 * weight.abs().mean().clamp(min=0.1) * torch.randn_like(weight)
        result = kit.compare(changed, path, x, layers=True)
        # These don't read the input, so the file holds their result as a constant of their parent.
        is_folded = name.endswith(("position_embeddings", "token_type_embeddings"))
        wanted = name.rpartition(".")[0] if is_folded else name
        if result.first_divergence is None or wanted not in result.layer().members:
            missed.append((name, result.first_divergence))
    assert missed == []


class Shared(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc, self.act, self.out = nn.Linear(6, 6), nn.LeakyReLU(inplace=True), nn.Linear(6, 2)
        self.gain = 2.0

    def forward(self, x):
        x = self.act(self.fc(self.fc(x)))
        x *= self.gain
        return self.act(self.out(x))


@BOTH
def test_in_place_shared_and_functional_layers(dynamo, exported):
    model, x = Wrapped(lambda m, x: m.block(x), block=Shared()).eval(), torch.randn(2, 6)
    path = exported(model, x, dynamo=dynamo)
    result = kit.compare(model, path, x, layers=True)
    assert (result.ok, result.layers_paired, result.layers_total) == (True, 5, 5)
    model.block.gain = 3.0
    assert kit.compare(model, path, x, layers=True).first_divergence == "block"
    model.block.act.negative_slope = 0.2
    assert kit.compare(model, path, x, layers=True).first_divergence == "block.act"


@BOTH
def test_usual_causes(dynamo, exported):
    model, x = kit.load_model("gallery:unet"), torch.rand(2, 3, 16, 16)
    path = exported(model, x, dynamo=dynamo)
    model.upsample.align_corners = True
    result = kit.compare(model, path, x, layers=True)
    assert (result.first_divergence, result.cause.code, result.fault) == (
        "upsample",
        "resize-mode",
        "file",
    )
    model.middle[1].running_mean += 0.1
    result = kit.compare(model, path, x, layers=True)
    assert (result.layer().members, result.cause.code) == (
        ["middle.0", "middle.1"],
        "stale-weights",
    )
    assert result.first_divergence == "middle.1"
    assert result.plot_layers().axes[0].get_yscale() == "log"
    assert len(result.plot_layer("middle.1").axes) == 6
    assert result._repr_html_().count("<img") == 3


# With dynamo=True, BatchNorm is written in its eval form whatever the mode.
@pytest.mark.parametrize(
    ("dynamo", "layer"), [(True, nn.Dropout()), (False, nn.Dropout()), (False, nn.BatchNorm1d(4))]
)
def test_a_file_exported_in_train_mode(dynamo, layer, exported):
    model, x = nn.Sequential(nn.Linear(4, 4), layer, nn.Linear(4, 2)), torch.randn(8, 4)
    training = (
        {}
        if dynamo
        else {"training": torch.onnx.TrainingMode.TRAINING, "do_constant_folding": False}
    )
    path = exported(copy.deepcopy(model).train(), x, dynamo=dynamo, **training)
    result = kit.compare(model.eval(), path, x, layers=True)
    assert (result.first_divergence, result.cause.code) == ("1", "train-mode")


def test_a_file_with_no_names(exported):
    model, x = kit.load_model("gallery:cnn"), torch.rand(2, 3, 16, 16)
    graph = onnx.load(path := exported(model, x))
    for node in graph.graph.node:
        node.name = ""
    onnx.save(graph, path)
    assert kit.compare(model, path, x, layers=True).ok
    model.features[1][0].weight.data *= 1.05
    assert kit.compare(model, path, x, layers=True).first_divergence == "features.1.0"


def test_files_from_the_two_exporters(exported):
    model, x = kit.load_model("gallery:unet"), torch.rand(2, 3, 16, 16)
    old, new = exported(model, x, name="old"), exported(model, x, name="new", dynamo=True)
    assert kit.compare(old, new, layers=True).ok
    model.down2[0].weight.data *= 1.05
    changed = exported(model, x, name="changed")
    assert kit.compare(old, changed, layers=True).first_divergence == "/down2/down2.0/Conv"
    assert kit.compare(changed, new, layers=True).first_divergence == "/down2/down2.0/Conv"


@pytest.fixture
def file(tmp_path):
    def make(name, body, inputs="float[2, 8] a"):
        return graph_file(
            tmp_path / f"{name}.onnx", f"g ({inputs}) => (float[2, 8] y) {{ {body} }}"
        )

    return make


def test_swapped_inputs(file):
    body = "r = Tanh(a)  y = Sub(r, b)"
    ours, theirs = (
        file("a", body, "float[2,8] a, float[2,8] b"),
        file("b", "r = Tanh(q)  y = Sub(r, p)", "float[2,8] p, float[2,8] q"),
    )
    assert kit.compare(ours, theirs, layers=True).cause.code == "swapped-inputs"


def test_the_first_nan(file):
    ours = file("a", "n = Neg(a)  r = Abs(n)  y = Tanh(r)")
    result = kit.compare(ours, file("b", "n = Neg(a)  r = Sqrt(n)  y = Tanh(r)"), layers=True)
    assert (result.first_divergence, result.cause.code) == ("r", "not-finite")


def test_a_fault_of_the_optimiser_is_told_from_the_files(monkeypatch, exported):
    model, x = kit.load_model("gallery:mlp"), torch.rand(2, 20)
    honest = OrtRunner.run
    monkeypatch.setattr(OrtRunner, "run", lambda *args: [y + 1 for y in honest(*args)])
    result = kit.compare(model, exported(model, x), x, layers=True)  # the tapped run stays honest
    assert (result.status, result.fault, result.first_divergence) == ("failed", "runtime", None)


def test_rounding_that_builds_up_blames_no_layer(exported):
    model = nn.Sequential(*(m for _ in range(40) for m in (nn.Linear(64, 64), nn.Tanh())))
    for layer in model[::2]:
        nn.init.normal_(layer.weight, std=0.5)
    x = torch.randn(2, 64)
    path = exported(model.eval(), x)
    result = kit.compare(model, path, x, layers=True)
    assert result.status != "failed" and result.output().noise_floor
    result = kit.compare(model, path, x, layers=True, tolerance=kit.Tolerance(1e-5, 1e-6))
    assert (result.status, result.first_divergence, result.cause.code) == (
        "failed",
        None,
        "rounding",
    )


@BOTH
@pytest.mark.parametrize("setting", [{"padding": 0}, {"stride": 2}, {"dilation": 2}])
def test_a_layer_that_gives_another_size_is_named(setting, dynamo, exported):
    def build(**changed):
        torch.manual_seed(0)
        second = nn.Conv2d(4, 4, 3, **({"padding": 1} | changed))
        tail = [nn.ReLU(), nn.Conv2d(4, 4, 1), nn.AdaptiveAvgPool2d(1), nn.Flatten()]
        return nn.Sequential(nn.Conv2d(3, 4, 3), nn.ReLU(), second, nn.BatchNorm2d(4), *tail).eval()

    x = torch.rand(2, 3, 16, 16)
    right = exported(build(), x, dynamo=dynamo, name="right")
    wrong = exported(build(**setting), x, dynamo=dynamo)
    result = kit.compare(build(), wrong, x, layers=True)
    assert (result.first_divergence, result.cause.code) == ("2", "shape")
    assert "in place of 2x4x14x14" in result._repr_html_()
    convs = [node.name for node in onnx.load(right).graph.node if node.op_type == "Conv"]
    assert kit.compare(right, wrong, x, layers=True).first_divergence == convs[1]


def test_the_verdicts_session_is_freed_before_the_layers_are_run(monkeypatch, exported):
    sessions, alive, start = weakref.WeakSet(), [], OrtRunner.__init__

    def counting(runner, *args, **kwargs):
        alive.append(len(sessions))
        sessions.add(runner)
        start(runner, *args, **kwargs)

    model, x = kit.load_model("gallery:mlp"), torch.rand(2, 20)
    path = exported(model, x)
    monkeypatch.setattr(OrtRunner, "__init__", counting)
    assert kit.compare(model, path, x, layers=True).ok
    assert alive == [0, 0]
