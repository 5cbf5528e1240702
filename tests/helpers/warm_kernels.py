"""Kernels forked from a process that has already imported PyTorch, exported and drawn once.

Those steps take a new kernel ten seconds, and are the same in every test. A forked kernel has
no names, no widgets and no ONNX Runtime yet. Jupyter starts this file in a kernel's place, and it
stands for the fork: it passes signals on, and each of the two ends when the other does.
"""

import atexit
import gc
import io
import json
import os
import runpy
import signal
import socket
import subprocess
import sys
import tempfile
import threading
from contextlib import ExitStack, contextmanager
from pathlib import Path

RARE_COLLECTIONS = 20_000  # new objects between two. Python's usual 700 slows tracing down
_for_life = ExitStack()


@contextmanager
def warm_template():
    """Yields the process, and a folder that makes its forks the usual kernel if on JUPYTER_PATH."""
    with tempfile.TemporaryDirectory() as folder, socket.socket(socket.AF_UNIX) as listener:
        listener.bind(address := f"{folder}/socket")
        listener.listen()
        command = [sys.executable, __file__]
        spec = Path(folder, "kernels", "python3", "kernel.json")
        spec.parent.mkdir(parents=True)
        argv = [*command, address, "-f", "{connection_file}"]
        spec.write_text(
            json.dumps({"argv": argv, "display_name": "Python 3", "language": "python"})
        )
        # A process that has threads can't be forked safely.
        environment = os.environ | {"OMP_NUM_THREADS": "1", "PYDEVD_DISABLE_FILE_VALIDATION": "1"}
        with subprocess.Popen(command, stdin=listener, env=environment) as process:
            listener.close()
            try:
                yield process, folder
            finally:
                process.kill()


def _warm_up():
    # Registered first, so it runs last. To free each object, a fork would copy all of its memory.
    atexit.register(os._exit, 0)
    os.environ.setdefault("MPLBACKEND", "module://matplotlib_inline.backend_inline")  # as a kernel
    import ipykernel.debugger
    import ipykernel.ipkernel
    import ipykernel.kernelapp  # noqa: F401
    import torch
    import torchvision  # noqa: F401
    from matplotlib.figure import Figure

    from kit.models.calling.torch_internals import exporter_hastened

    _for_life.enter_context(exporter_hastened())
    model, batch = torch.nn.Conv1d(2, 2, 1).eval(), [{0: "batch"}]
    torch.onnx.export(model, (torch.ones(2, 2, 2),), dynamic_shapes=batch, verbose=False)
    Figure().subplots().figure.savefig(io.BytesIO(), format="png")
    assert not {"onnxruntime", "ipywidgets", "matplotlib.pyplot"} & sys.modules.keys()
    gc.freeze()
    gc.set_threshold(RARE_COLLECTIONS)


def _fork_for_each_request():
    """Returns only in a fork, with the connection to the process that stands for it."""
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    with socket.socket(fileno=os.dup(0)) as listener:
        while True:
            connection, _ = listener.accept()
            if not os.fork():
                signal.signal(signal.SIGCHLD, signal.SIG_DFL)
                return connection
            connection.close()


def _become_kernel(connection):
    os.setsid()
    for number, stream in enumerate(socket.recv_fds(connection, 1, 3)[1]):
        os.dup2(stream, number)
    folder, environment, sys.argv[1:] = json.loads(connection.makefile().readline())
    os.chdir(folder)
    os.environ.clear()
    os.environ.update(environment)

    def pass_signals_on():
        while number := connection.recv(1):
            os.killpg(0, number[0])
        os.killpg(0, signal.SIGKILL)

    threading.Thread(target=pass_signals_on, daemon=True).start()
    del sys.path[0]  # the tests' helpers
    runpy.run_module("ipykernel_launcher", run_name="__main__")


def _stand_for_kernel(address, *arguments):
    with socket.socket(socket.AF_UNIX) as connection:
        connection.connect(address)
        socket.send_fds(connection, [b" "], [0, 1, 2])
        request = [str(Path.cwd()), dict(os.environ), arguments]
        connection.sendall(f"{json.dumps(request)}\n".encode())
        signal.signal(signal.SIGINT, lambda number, _: connection.send(bytes([number])))
        connection.recv(1)


if __name__ == "__main__":
    if sys.argv[1:]:
        _stand_for_kernel(*sys.argv[1:])
    else:
        _warm_up()
        _become_kernel(_fork_for_each_request())
