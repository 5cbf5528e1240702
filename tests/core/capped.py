"""Mistyped and honest sizes, in a process with 1.5 GB to spare. Prints what each gave, as JSON."""

import json
import resource
import sys
from pathlib import Path

import onnx
import psutil
import torch
from graph_text import build
from torch import nn

import kit

folder = Path(sys.argv[1])
torch.set_num_threads(1)
model = nn.Sequential(nn.Conv2d(3, 64, 1), nn.ReLU(), nn.AdaptiveAvgPool2d(1)).eval()


def file(shape):
    text = f"""g (float[{shape}] x, float[64,3,1,1] w) => (float[{shape.split(",")[0]},64,1,1] y) {{
        a = Conv(x, w)
        y = GlobalAveragePool(a) }}"""
    onnx.save(build(text), path := folder / f"{shape.replace(',', 'x')}.onnx")
    return path


def cfg(width, filters):
    layer = f"[convolutional]\nfilters={filters}\nsize=3\npad=1\n"
    (path := folder / "net.cfg").write_text(f"[net]\nwidth={width}\nheight={width}\n{layer * 2}")
    return path


class Attends(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.attend = nn.Embedding(9, 8), nn.MultiheadAttention(8, 2, batch_first=True)

    def forward(self, ids):
        assert not ids.min() < 0
        x = self.embed(ids)
        return self.attend(x, x, x)[0]


free, huge, out = file("N,3,H,W"), file("1,3,22400,22400"), folder / "out.onnx"
calls = {
    "export": lambda: kit.export(model, "1x3x22400x22400", out),
    "batch": lambda: kit.export(model, "64x3x2240x2240", out),
    "activations": lambda: kit.export(model, "1x3x4000x4000", out),
    "tensor": lambda: kit.export(model, torch.zeros(1, 3, 3000, 3000), out),
    "attention": lambda: kit.export(Attends(), "1x51200:int64", out),
    "typed for a file": lambda: kit.compare(free, free, "1x3x4000x4000"),
    "declared": lambda: kit.compare(model, huge),
    "timed": lambda: kit.time_it(model, free, "1x3x64x64", batches=100000),
    "width": lambda: kit.load_model(cfg(41600, 8)),
    "filters": lambda: kit.load_model(cfg(32, 25600)),
    "fix": lambda: kit.fix(huge),
    "fix batch": lambda: kit.fix(file("1,3,224,224"), batch=100000),
    "check": lambda: kit.check(free, inputs="1x3x22400x22400"),
    "trace": lambda: kit.trace_shapes(model, "1x3x22400x22400"),
    "honest": lambda: kit.compare(wide := file("N,3,1200,1200"), wide, "1x3x1200x1200"),
}
kit.trace_shapes(model, "1x3x8x8"), kit.compare(free, free, "1x3x8x8")  # their imports
cap = psutil.Process().memory_info().vms + 1_500_000_000
resource.setrlimit(resource.RLIMIT_AS, (cap, cap))
answers = {}
for name, call in calls.items():
    try:
        result = call()
        answers[name] = f"{result.status}: {result}"
    except kit.KitError as error:
        answers[name] = f"refused: {error}"
print(json.dumps(answers))
