"""Things that tests of the daemon have clients do."""

import fcntl
import mmap
import os
import traceback

import numpy as np
from harness import BACKEND, wait_until

# Seconds of work on either backend, in many slices, from very little memory.
LONG = "sum(sin(x[:, None] * x), axis=1)"
LONG_INPUT = np.linspace(0, 1, 1 << (20 if BACKEND == "cuda" else 16), dtype=np.float32)


def sealed_memory(size, seals=fcntl.F_SEAL_SHRINK | fcntl.F_SEAL_GROW):
    """A memfd as a file, and a mapping of it."""
    file = os.fdopen(os.memfd_create("test", os.MFD_ALLOW_SEALING), "r+b")
    file.truncate(size)
    fcntl.fcntl(file, fcntl.F_ADD_SEALS, seals)
    return file, mmap.mmap(file.fileno(), size)


def function_file(text, **arrays):
    """The bytes of a function of `x`."""
    from gpuops import bundles

    tensors = bundles.tensors_of(arrays)
    header = bundles.header_of(tensors, bundles.function_metadata(text, ["x"]))
    return header + b"".join(tensor.data.tobytes() for tensor in tensors.values())


def check_served(daemon):
    with daemon.connect() as gpu:
        assert gpu.eval("x * 2", x=np.arange(100)).tolist() == list(range(0, 200, 2))


def wait_for_device(daemon):
    """Until some client's job is on the device."""
    wait_until(
        lambda: any(c["waiting_for"] == "device" for c in daemon.query("clients")["clients"])
    )


def fork(function, uid=None):
    """Runs function() in a new process, which exits with its result, or with 99 if it raises."""
    pid = os.fork()
    if pid:
        return pid
    status = 99
    try:
        if uid is not None:
            os.setgroups([])
            os.setgid(uid)
            os.setuid(uid)
        status = function() or 0
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(status)


def exit_status(pid):
    return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
