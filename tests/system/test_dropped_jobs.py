"""Python's jobs that nobody waits for, and the connection that closes over them."""

import signal
import subprocess
import sys

import gpuops
import numpy as np
from harness import PRIVATE, wait_until
from workloads import LONG, LONG_INPUT

SCRIPT = f"""
import sys
sys.path.insert(0, {str(PRIVATE / "python")!r})
import gpuops, numpy as np
gpu = gpuops.connect(sys.argv[1])
"""


def test_they_run_before_the_process_exits(start_daemon):
    daemon = start_daemon()
    script = """
gpu.prepare("sum(sort(sin(arange(n))))").submit(n=1 << 21)
for i in range(6):
    gpu.prepare("x + 1").submit(x=np.full(3, i), out=gpu.named(f"n{i}"))
"""
    subprocess.run([sys.executable, "-c", SCRIPT + script, daemon.socket], check=True)
    with gpuops.connect(daemon.socket) as gpu:
        assert [np.asarray(gpu.named(f"n{i}"))[0] for i in range(6)] == [1, 2, 3, 4, 5, 6]


def test_closing_waits_for_one_that_writes_a_column_of_a_shared_array(daemon):
    with daemon.connect() as gpu:
        table = gpu.shared((4, 2), "i64")
        gpu.prepare("arange(4)").submit(out=table[:, 0])
    assert table[:, 0].tolist() == [0, 1, 2, 3]


def test_ctrl_c_ends_the_wait_of_close(start_daemon):
    daemon = start_daemon()
    script = f"""
import signal
signal.signal(signal.SIGINT, signal.default_int_handler)
gpu.prepare({LONG!r}).submit(x=np.ones({4 * len(LONG_INPUT)}, np.float32), out=gpu.named("late"))
try:
    print(flush=True)
    gpu.close()
except KeyboardInterrupt:
    sys.exit(7)
"""
    command = [sys.executable, "-c", SCRIPT + script, daemon.socket]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        try:
            process.stdout.readline()
            with open(f"/proc/{process.pid}/stat") as stat:
                wait_until(lambda: stat.seek(0) or stat.read().rsplit(")")[-1].split()[0] == "S")
            process.send_signal(signal.SIGINT)
            assert process.wait(20) == 7
        finally:
            process.kill()
