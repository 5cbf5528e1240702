"""Exercises of "Bring your own model"."""

import copy

import torch
from torch import nn

from kit.course.exercise import Attempt, Exercise, NotStarted, Wrong
from kit.course.judging import (
    built_module,
    expect_close,
    exported_module,
    run_file,
    written_file,
)
from kit.graph.walk import opsets_of


def _classifier() -> nn.Module:
    layers = [nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.ReLU(), nn.Flatten(), nn.Linear(4 * 36, 3)]
    return nn.Sequential(*layers)


class _Tagger(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embed, self.drop, self.head = nn.Embedding(50, 8), nn.Dropout(0.5), nn.Linear(8, 3)

    def forward(self, ids: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
        words = self.drop(self.embed(ids)) * mask[..., None]
        return self.head(words + words.mean(1, keepdim=True))


def _judge_checkpoint(attempt: Attempt) -> str:
    trained, fresh = _classifier(), _classifier()
    trained(torch.rand(8, 3, 8, 8) * 5)  # moves BatchNorm's statistics
    weights = {f"module.{name}": value for name, value in trained.state_dict().items()}
    path = attempt.folder / "last.pt"
    torch.save({"epoch": 12, "state_dict": weights}, path)
    before = copy.deepcopy(fresh.state_dict())
    model = attempt.call(fresh, path)
    if not isinstance(model, nn.Module):
        raise Wrong(f"Return the model. This returns a {type(model).__name__}.")
    if all(map(torch.equal, before.values(), model.state_dict().values())):
        raise Wrong("No weight was loaded. With strict=False, names that don't match are skipped.")
    if model.training:
        raise Wrong("The model is still in train mode, so BatchNorm ignores what it has learnt.")
    x = torch.rand(3, 3, 8, 8)
    expect_close(model(x), trained.eval()(x), "The loaded model's output")
    return "The loaded model gives the trained one's outputs."


def _judge_preprocessing(attempt: Attempt) -> str:
    model, mean, std = _classifier().eval(), torch.rand(3), torch.rand(3) + 0.2
    wrapper = built_module(attempt, model, mean.clone(), std.clone())
    example, pictures = (torch.randint(256, (n, 8, 8, 3), dtype=torch.uint8) for n in (2, 3))
    if wrapper(example) is None:
        raise NotStarted
    file = exported_module(attempt, wrapper, example, free=(0,))
    wanted = model(((pictures / 255 - mean) / std).permute(0, 3, 1, 2))
    expect_close(run_file(file, pictures)[0], wanted, "On new pictures, the exported file's output")
    return "Exported, it takes bytes as a camera gives them, and matches the model."


def _judge_order(attempt: Attempt) -> str:
    model = _Tagger()
    reference = copy.deepcopy(model).eval()
    file = written_file(attempt, model)
    if (names := [port.name for port in file.inputs]) != ["ids", "mask"]:
        raise Wrong(f"The inputs are called {', '.join(names)}. The order asks for ids and mask.")
    if (opset := opsets_of(file.model)[""]) > 18:
        raise Wrong(f"The file has opset {opset}, and the server reads none above 18.")
    for size in ((1, int(attempt.rng.integers(2, 9))), (3, int(attempt.rng.integers(9, 40)))):
        ids, mask = torch.randint(50, size), torch.randint(2, size).float()
        what = f"For {size[0]} x {size[1]} tokens, the output"
        expect_close(run_file(file, ids, mask)[0], reference(ids, mask), what)
    return "The names and the opset are as ordered, and it matches at other batches and lengths."


EXERCISES = (
    Exercise(
        "load-a-checkpoint",
        _judge_checkpoint,
        (
            'The weights are under "state_dict". Print their names beside model.state_dict()\'s.',
            'Take "module." off each name with removeprefix, and leave strict at True.',
            "End with model.eval(), which returns the model.",
        ),
        """
        def load(model, path):
            saved = torch.load(path, weights_only=True)["state_dict"]
            model.load_state_dict({name.removeprefix("module."): saved[name] for name in saved})
            return model.eval()
        """,
    ),
    Exercise(
        "preprocess-in-the-file",
        _judge_preprocessing,
        (
            "Three steps: scale to 0..1, normalise each channel, move the channels to axis 1.",
            "A tensor of 3 numbers broadcasts against the last axis, so normalise while the "
            "channels are still last.",
            "permute(0, 3, 1, 2) moves the axis. reshape gives the same shape, and scrambles.",
        ),
        """
        class FromCamera(nn.Module):
            def __init__(self, model, mean, std):
                super().__init__()
                self.model = model
                self.register_buffer("mean", mean)
                self.register_buffer("std", std)

            def forward(self, pictures):
                x = (pictures.float() / 255 - self.mean) / self.std
                return self.model(x.permute(0, 3, 1, 2))
        """,
    ),
    Exercise(
        "export-to-order",
        _judge_order,
        (
            "The model comes straight from training. What has to happen before any export?",
            "Both inputs need both axes dynamic, under the same two names, and the ids are int64.",
            'With the kit, inputs="ids:N,L:int64; mask:N,L:float32" names the axes and types.',
        ),
        """
        def deliver(model, path):
            example = (torch.randint(50, (2, 7)), torch.ones(2, 7))
            axes = {0: "batch", 1: "length"}
            torch.onnx.export(
                model.eval(),
                example,
                path,
                input_names=["ids", "mask"],
                dynamic_axes={"ids": axes, "mask": axes},
                opset_version=18,
                dynamo=False,
            )
        """,
    ),
)
