"""Export and verify ResNet-50: kit.export beside torch.onnx.export(verify=True).

Each run is a new process, so both sides pay for their first-use imports. The model is built before
the clock starts.
"""

import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

ROUNDS = 3
SIDES = {
    "kit": "kit.export, dynamic batch",
    "dynamic": "torch.onnx.export(verify=True), dynamic batch",
    "fixed": "torch.onnx.export(verify=True), fixed batch",
}


def once(side: str, path: Path) -> float:
    import torch
    import torchvision

    import kit

    model = torchvision.models.resnet50().eval()
    x = torch.rand(1, 3, 224, 224)
    start = time.perf_counter()
    if side == "kit":
        assert kit.export(model, x, path).ok
    else:
        shapes = ({0: "batch"},) if side == "dynamic" else None
        torch.onnx.export(model, (x,), path, verify=True, verbose=False, dynamic_shapes=shapes)
    return time.perf_counter() - start


def main() -> None:
    seconds: dict[str, list[float]] = {side: [] for side in SIDES}
    for _ in range(ROUNDS):
        for side, times in seconds.items():
            run = subprocess.run([sys.executable, __file__, side], capture_output=True, check=True)
            times.append(float(run.stdout.split()[-1]))
    ours = statistics.median(seconds["kit"])
    for side, times in seconds.items():
        median = statistics.median(times)
        spread = f"{min(times):.1f} to {max(times):.1f}"
        print(f"{SIDES[side]:48} {median:5.1f} s ({spread})  kit takes {ours / median:.2f}x")


if __name__ == "__main__":
    if len(sys.argv) > 1:
        with tempfile.TemporaryDirectory() as folder:
            print(once(sys.argv[1], Path(folder, "resnet50.onnx")))
    else:
        main()
