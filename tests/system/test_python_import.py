"""What `import gpuops` loads, and the parts that it loads at first use."""

import os
import subprocess
import sys

import pytest
from harness import PRIVATE


def run(code, *args):
    env = {**os.environ, "PYTHONPATH": str(PRIVATE / "python")}
    command = [sys.executable, "-Werror::ImportWarning", "-c", code, *map(str, args)]
    return subprocess.check_output(command, env=env, text=True, timeout=60).split()


FIRST_RESULT = """
import sys, numpy
before = set(sys.modules)
import gpuops
assert gpuops.connect(sys.argv[1]).eval("x * 2", x=numpy.arange(3))[2] == 4
assert not gpuops._errors._enums
print(*sorted(sys.modules.keys() - before - {"__future__"}))
"""


def test_a_first_result_loads_only_what_it_needs(daemon):
    parts = "arrays", "connection", "core", "errors", "values"
    assert run(FIRST_RESULT, daemon.socket) == ["gpuops", *(f"gpuops._{part}" for part in parts)]


NAMES = """
import enum, inspect, pickle, gpuops
print(*(name for name in dir(gpuops) if not name.startswith("_")))
from gpuops import *
for name in set(gpuops.__all__) - {"__version__"}:
    assert pickle.loads(pickle.dumps(globals()[name])) is getattr(gpuops, name)
assert "class Kernel" in inspect.getsource(Kernel)
assert isinstance(Status.GONE, enum.IntEnum) and Error(10, "").status is Status.GONE
assert not hasattr(gpuops, "nothing")
print(*gpuops.__all__)
"""


def test_every_public_name_is_there_from_the_start():
    listed = run(NAMES)
    listed.remove("__version__")
    assert listed[: len(listed) // 2] == listed[len(listed) // 2 :]


INTERRUPTED = """
import os, sys, threading, gpuops
seen = []

def use():
    seen.append((gpuops.Kernel, gpuops.Sequence))

def fork():
    if not (child := os.fork()):
        use()
        os._exit(0)
    seen.append(os.waitpid(child, 0)[1] or (gpuops.Kernel, gpuops.Sequence))

def in_thread():
    thread = threading.Thread(target=fork)
    thread.start()
    thread.join()

def interrupt():
    raise KeyboardInterrupt

def trace(frame, event, _):
    if frame.f_code.co_name == "Kernel":  # The module is half made.
        sys.settrace(None)
        globals()[sys.argv[1]]()

sys.settrace(trace)
try:
    gpuops.Sequence
except KeyboardInterrupt:
    use()
use()
assert gpuops._sequences._kernels.Kernel is gpuops.Kernel
print(len(seen), len(set(seen)))
"""


@pytest.mark.parametrize("action", ["use", "in_thread", "interrupt"])
def test_a_handler_or_a_fork_may_come_while_a_part_is_loaded(action):
    assert run(INTERRUPTED, action) == ["2", "1"]


def test_aio_leaves_no_part_for_the_loop_to_load():
    code = "import gpuops.aio; print(*set(gpuops._LAZY.values()) - vars(gpuops).keys())"
    assert run(code) == []
