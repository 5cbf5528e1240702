"""Running a notebook in a new kernel, and watching its memory. The benchmarks use this too."""

import contextlib
import threading
import time
from dataclasses import dataclass

import nbformat
import psutil
from nbclient import NotebookClient

MEMORY_LIMIT = 1.6e9


@dataclass
class Run:
    seconds: float
    peak_bytes: int  # resident, of the kernel and the converters that it starts


def run_in_one_kernel(cells_by_folder, template=None):
    """Several notebooks, which share neither names nor files. The kernel may be a `template`'s."""
    cells = []
    for folder, own in cells_by_folder.items():
        folder.mkdir()
        start = f"%reset -f\n__import__('os').chdir({str(folder)!r})"
        cells += [nbformat.v4.new_code_cell(start), *own]
    notebook = nbformat.v4.new_notebook()
    notebook.cells = cells  # they are run in place, so the caller's cells get their outputs
    client = NotebookClient(notebook, timeout=600, resources={"metadata": {"path": folder}})
    sizes, done = [], threading.Event()

    def watch():
        seen = set()
        while not done.wait(0.05):
            # There may be no kernel yet, or any more.
            with contextlib.suppress(psutil.Error, AttributeError, ValueError):
                # Finding children reads every process, so it is done only when those have changed.
                if (running := set(psutil.pids())) != seen:
                    kernel = psutil.Process(client.km.provisioner.process.pid)
                    if template:
                        kernel = max(template.children(), key=psutil.Process.create_time)
                    children, command, seen = kernel.children(True), kernel.cmdline(), running
                # Until it starts its own program, a child shares all of its parent's memory.
                counted = [kernel, *(each for each in children if each.cmdline() != command)]
                # A fork's figure lacks the pages of libraries that only its parent has read.
                unmapped = getattr(template.memory_info(), "shared", 0) if template else 0
                sizes.append(unmapped + sum(each.memory_info().rss for each in counted))

    watcher, start = threading.Thread(target=watch), time.monotonic()
    watcher.start()
    try:
        client.execute()
    finally:
        done.set()
        watcher.join()
    return Run(time.monotonic() - start, max(sizes))
