"""Shapes of ResNet-50 at batch 8 and a new size: kit.trace_shapes beside a forward pass."""

import statistics
import time

import torch
import torchvision

import kit

model = torchvision.models.resnet50().eval()
forward, trace = [], []
for side in (200, 216, 220, 228, 232, 240):  # the first is the warm-up
    x = torch.rand(8, 3, side, side)
    start = time.perf_counter()
    with torch.no_grad():
        model(x)
    middle = time.perf_counter()
    assert kit.trace_shapes(model, tuple(x.shape)).ok
    forward.append(middle - start)
    trace.append(time.perf_counter() - middle)
theirs, ours = statistics.median(forward[1:]), statistics.median(trace[1:])
print(f"forward pass {theirs:.3f} s, trace_shapes {ours:.3f} s: {theirs / ours:.1f} times as fast")
