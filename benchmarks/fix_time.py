"""`fix` beside `check` on a graph of 10,000 nodes, in CPU time with that of child processes.

python benchmarks/fix_time.py [NODES]
"""

import sys
import tempfile
from itertools import count
from pathlib import Path
from statistics import median
from typing import Any

import psutil
from scaling import graph

import kit

JOBS: dict[str, tuple[str, dict[str, Any]]] = {
    "wrong pads": ("pads", {}),
    "no fault": ("", {}),
    "to a dynamic batch": ("", {"batch": "dynamic"}),
}


def cpu_seconds() -> float:
    own = psutil.Process()
    return sum(sum(process.cpu_times()[:4]) for process in (own, *own.children(recursive=True)))


def main(nodes: int) -> None:
    with tempfile.TemporaryDirectory() as folder:
        kit.fix(graph(10, Path(folder), "pads"))  # the imports are not timed
        sizes = count(nodes, 5)  # a new graph each time, so that no answer is remembered

        def timed(verb: Any, fault: str, **options: Any) -> float:
            path, start = graph(next(sizes), Path(folder), fault), cpu_seconds()
            assert verb(path, **options).ok or verb is kit.check
            return cpu_seconds() - start

        for name, (fault, options) in JOBS.items():
            rounds = [(timed(kit.check, fault), timed(kit.fix, fault, **options)) for _ in range(3)]
            check, fix = map(median, zip(*rounds, strict=True))
            print(f"{name:<20}check {check:.1f} s, fix {fix:.1f} s, {fix / check:.1f}x", flush=True)


if __name__ == "__main__":
    main(int(sys.argv[1]) if sys.argv[1:] else 10_000)
