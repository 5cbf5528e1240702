"""Timing calls fairly: warmed up, and taking turns so that a busy moment hits every side."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

_FEWEST_RUNS = 5


@dataclass(frozen=True)
class Latency:
    """Milliseconds for one call: the median, and the 10th and 90th percentiles."""

    median: float
    low: float
    high: float
    runs: int

    def __str__(self) -> str:
        median, low, high = (
            np.format_float_positional(value, 3, fractional=False, trim="-")
            for value in (self.median, self.low, self.high)
        )
        return f"{median} ms ({low} to {high})"


def time_calls(
    calls: Sequence[Callable[[], object]], warmup: int = 3, runs: int = 30, seconds: float = 3
) -> list[Latency]:
    """Stops short of `runs` once `seconds` have passed, but not before five."""
    for call in list(calls) * warmup:
        call()
    times: list[list[float]] = [[] for _ in calls]
    deadline = time.monotonic() + seconds
    for run in range(runs):
        if run >= _FEWEST_RUNS and time.monotonic() > deadline:
            break
        for call, taken in zip(calls, times, strict=True):
            start = time.perf_counter()
            call()
            taken.append(1e3 * (time.perf_counter() - start))
    spreads = [np.percentile(taken, [50, 10, 90]).tolist() for taken in times]
    return [Latency(median, low, high, len(times[0])) for median, low, high in spreads]
