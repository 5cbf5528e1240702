"""Every verb on a model of 2.2 GB, each in a process of its own, beside the usual tool.

python benchmarks/large_model.py [NAME ...]

It needs 10 GB of memory and 15 GB in the temporary folder. Names pick rows after the first.
"""

import sys
import tempfile
from contextlib import chdir
from pathlib import Path

from check import whole_process

NET = """
import torch

def net():
    torch.manual_seed(0)
    layers = [m for _ in range(8) for m in (torch.nn.Linear(8320, 8320), torch.nn.ReLU())]
    return torch.nn.Sequential(*layers[:-1]).eval()

x = torch.randn(2, 8320)
"""
RUN = """
import numpy as np, onnxruntime

def run(path, x=np.ones((2, 8320), "float32")):
    session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    return session.run(None, {session.get_inputs()[0].name: x})[0]
"""
COMMAND = "import sys; from kit.cli import main; sys.exit(main({}))"
LOAD_AND_CHECK = "import onnx; onnx.load('net.onnx'); onnx.checker.check_model('net.onnx')"
BOTH_SIDES = NET + RUN + "m = net(); np.allclose(m(x).detach(), run('net.onnx', x.numpy()))"
# Each row: the kit's code, the peer's name, and the peer's code.
ROWS = {
    "export": (
        NET + "import kit; assert kit.export(net(), x, 'net.onnx', dynamic=None).ok",
        "torch.onnx.export",
        NET + "torch.onnx.export(net(), (x,), 'peer.onnx', verbose=False)",
    ),
    "check": ("import kit; assert kit.check('net.onnx').ok", "onnx.load, checker", LOAD_AND_CHECK),
    "check-command": (COMMAND.format(["check", "net.onnx"]), "onnx.load, checker", LOAD_AND_CHECK),
    "view": ("import kit; kit.view('net.onnx')", "onnx.load, checker", LOAD_AND_CHECK),
    "view-command": (COMMAND.format(["view", "net.onnx"]), "onnx.load, checker", LOAD_AND_CHECK),
    "fix": (
        "import kit; assert kit.fix('net.onnx', 'peer.onnx', batch='dynamic').ok",
        "onnx.load, save, run",
        RUN + "import onnx; onnx.save(onnx.load('net.onnx'), 'peer.onnx', "
        "save_as_external_data=True, location='peer.onnx.data'); run('peer.onnx')",
    ),
    "compare": (
        NET + "import kit; assert kit.compare(net(), 'net.onnx').ok",
        "one run of each side",
        BOTH_SIDES,
    ),
    "compare-layers": (
        NET + "import kit; r = kit.compare(net(), 'net.onnx', layers=True); "
        "assert r.ok and r.layers_paired == 15",
        "one run of each side",
        BOTH_SIDES,
    ),
}


def measured(code: str) -> tuple[float, float]:
    figures = whole_process([sys.executable, "-c", code])
    for spare in Path().glob("peer.*"):
        spare.unlink()
    return figures


def main() -> None:
    peers: dict[str, tuple[float, float]] = {}
    print(f"{'':<16}{'kit':>18}  {'peer':<22}{'':>18}{'time':>8}{'memory':>8}")
    with tempfile.TemporaryDirectory() as folder, chdir(folder):
        for name in ["export", *sys.argv[1:]] if sys.argv[1:] else ROWS:
            code, peer, peer_code = ROWS[name]
            ours = measured(code)
            theirs = peers[peer] = peers.get(peer) or measured(peer_code)
            cells = [f"{seconds:.1f} s {peak:>6,.0f} MB" for seconds, peak in (ours, theirs)]
            ratios = "".join(f"{a / b:>8.2f}" for a, b in zip(ours, theirs, strict=True))
            print(f"{name:<16}{cells[0]:>18}  {peer:<22}{cells[1]:>18}{ratios}", flush=True)


if __name__ == "__main__":
    main()
