"""A private NVIDIA MPS, for baselines. No setting of the card changes."""

import contextlib
import os
import subprocess
import tempfile

CONTROL = "nvidia-cuda-mps-control"


def tell(env, command):
    options = {"env": env, "capture_output": True, "text": True, "timeout": 30, "check": True}
    return subprocess.run([CONTROL], input=command + "\n", **options).stdout


def clients(env):
    """The pids of the processes that run under MPS."""
    servers = tell(env, "get_server_list").split()
    words = [word for server in servers for word in tell(env, f"get_client_list {server}").split()]
    return {int(word) for word in words if word.isdigit()}


@contextlib.contextmanager
def mps():
    """Gives the environment for processes that are to run under MPS, as at least one must."""
    with tempfile.TemporaryDirectory() as pipes, tempfile.TemporaryDirectory() as logs:
        env = {**os.environ, "CUDA_MPS_PIPE_DIRECTORY": pipes, "CUDA_MPS_LOG_DIRECTORY": logs}
        subprocess.run([CONTROL, "-d"], env=env, stdin=subprocess.DEVNULL, timeout=30, check=True)
        try:
            yield env
            # A process that cannot reach MPS runs without it, and says nothing.
            assert tell(env, "get_server_list").strip(), "no process ran under MPS"
        finally:
            tell(env, "quit")
