"""`check` on files that other people published. They all run, so every error is a false one.

python benchmarks/published_files.py [PART OF A NAME ...]
"""

import sys
import time

from _published import published

import kit


def main() -> None:
    statuses = []
    for name, path in published():
        if sys.argv[1:] and not any(part in name for part in sys.argv[1:]):
            continue
        start = time.perf_counter()
        report = kit.check(path)
        statuses.append(report.status)
        print(f"{name:<54}{report.status:<14}{time.perf_counter() - start:>6.1f} s", flush=True)
        for line in (*report.errors, *(item for item in report.not_checked if not item.node)):
            print("    " + str(line).replace("\n", "\n    "))
    print(f"{len(statuses)} files, {statuses.count('failed')} with an error, ", end="")
    print(f"{statuses.count('inconclusive')} inconclusive")


if __name__ == "__main__":
    main()
