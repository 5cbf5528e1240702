import subprocess
import sys

import pytest

THREADS = """
import io, logging, os, threading
from kit.core.process.quiet import captured

logging.basicConfig(format="%(message)s")
inside, printed, logs = threading.Event(), threading.Event(), [io.StringIO(), io.StringIO()]

def work(number):
    with captured(logs[number]):
        print("noise", number)
        logging.warning("logged")
        inside.set()
        printed.wait()

threads = [threading.Thread(target=work, args=[number]) for number in range(2)]
for thread in threads:
    thread.start()
inside.wait()
print("meanwhile", flush=True)
logging.warning("mine")
printed.set()
for thread in threads:
    thread.join()
with captured(io.StringIO()):
    os.write(1, b"native noise")
print([log.getvalue().split() for log in logs])
"""
CAPPED = """
import mmap, resource
from kit.core.process.memory import free_memory

resource.setrlimit(resource.RLIMIT_DATA, (2**30, resource.getrlimit(resource.RLIMIT_DATA)[1]))
free = free_memory()
mmap.mmap(-1, free - 2**25, flags=mmap.MAP_PRIVATE)
print(free)
"""


def test_each_thread_keeps_its_own_output():
    run = subprocess.run(
        [sys.executable, "-c", THREADS], capture_output=True, text=True, timeout=60
    )
    logs = [["noise", number, "logged"] for number in "01"]
    assert (run.stdout, run.stderr) == (f"meanwhile\n{logs}\n", "mine\n")


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces RLIMIT_DATA")
def test_free_memory_is_what_a_limit_on_data_leaves():
    assert 2**25 < int(subprocess.check_output([sys.executable, "-c", CAPPED])) < 2**30
