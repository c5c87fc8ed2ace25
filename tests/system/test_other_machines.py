"""Machines unlike this one, as far as a stand-in for their driver or their page size goes."""

import os
import subprocess
import sys

import pytest
from harness import PRIVATE

pytestmark = pytest.mark.skipif("GPUOPS_SANITIZE" in os.environ, reason="replaces libraries")

ON_LARGE_PAGES = """
import gpuops, numpy as np, resource
assert resource.getpagesize() == 65536
gpu = gpuops.connect()
shared = gpu.shared(100, "float32")
shared[:] = 2
ring = gpu.shared(3, "int64", name="ring")
ring[:] = 7
gpu.put("kept", np.arange(5000))
print(gpu.eval("sum(x)", x=shared), gpu.eval("sum(x)", x=gpu.shared(3, "int64", name="ring")))
"""
STAGED = """
import gpuops, numpy as np
gpu = gpuops.connect()
for _ in range(100):
    assert gpu.eval("sum(x)", x=np.ones(1024, np.float32)) == 1024
print(gpu.query("status")["memory"]["pinned"])
"""


def test_pages_of_64_kib(start_daemon):
    env = {"LD_PRELOAD": str(PRIVATE / "large-pages.so")}
    daemon = start_daemon(backend="cpu", env=env)
    env |= {"GPUOPS_SOCKET": daemon.socket, "PYTHONPATH": str(PRIVATE / "python")}

    def run(code):
        return subprocess.check_output(
            [sys.executable, "-c", code], env=os.environ | env, text=True
        )

    assert run(STAGED) == "65536\n"
    assert run(ON_LARGE_PAGES) == "200.0 21\n"
    daemon.stop()
    assert daemon.start().ctl("eval", "sum(x)", "x=@kept").stdout == "12497500\n"


@pytest.mark.toolkit
@pytest.mark.parametrize(
    "setting, cause",
    [
        ({"DRIVER_VERSION": "12020"}, "the NVIDIA driver is too old: it is for CUDA 12.2, and"),
        ({"DRIVER_CAPABILITY": "70"}, "the GPU is too old: it has compute capability 7.0"),
        ({"DRIVER_USES_HOST_POINTERS": "0"}, "under WSL2"),
        ({"DRIVER_EXPORTS": "0"}, "cannot export its memory"),
        ({"DRIVER_IS_EXCLUSIVE": "1"}, "It is in exclusive-process mode"),
    ],
)
def test_a_gpu_that_will_not_do_is_refused_with_the_cause(start_daemon, tmp_path, setting, cause):
    (tmp_path / "libcuda.so.1").symlink_to(PRIVATE / "stand-in-driver.so")
    daemon = start_daemon(backend="auto", env=setting | {"LD_LIBRARY_PATH": str(tmp_path)})
    assert "with the cpu backend" in daemon.log()
    assert cause in daemon.log()
