"""Starts private daemons from a built or installed tree, for the tests and the benchmarks."""

import contextlib
import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
PREFIX = Path(os.environ.get("GPUOPS_PREFIX", ROOT / "build")).resolve()
PRIVATE = PREFIX / "lib/gpuops"
SAMPLES = Path(os.environ.get("GPUOPS_SAMPLES", ROOT.parent / "shared/data"))
HAS_GPU = (PRIVATE / "gpuops-cuda.so").exists() and Path("/dev/nvidiactl").exists()
BACKEND = os.environ.get("GPUOPS_BACKEND", "cuda" if HAS_GPU else "cpu")

sys.path.insert(0, str(PRIVATE / "python"))

# For daemons that are started without the class below.
STATE_HOME = tempfile.TemporaryDirectory(prefix="gpuops-state-")
os.environ["XDG_STATE_HOME"] = STATE_HOME.name
os.environ.pop("STATE_DIRECTORY", None)


def wait_until(condition, seconds=20.0, what="the condition"):
    """Gives the first true value of condition()."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, f"{what} did not come within {seconds} s"
        time.sleep(0.005)
    return value


def at_rest(look):
    """Gives the first value that look(), which should pause, gives twice in a row."""
    return wait_until(lambda: (seen := look()) == look() and seen, what="a daemon at rest")


class Daemon:
    """A gpuopsd of its own, on a socket that every uid can reach.

    Keywords are config keys, and `sections` is text to follow them.
    """

    def __init__(self, backend=BACKEND, wrapper=(), env=None, **config):
        self.folder = Path(tempfile.mkdtemp(prefix="gpuops-"))
        self.folder.chmod(0o755)
        self.socket = str(self.folder / "socket")
        self.backend = backend
        self.config = {"cache_folder": self.folder / "cache", "socket_mode": "0666"}
        self.configure(**config)
        self.command = [*wrapper, PREFIX / "bin/gpuopsd", "--socket", self.socket]
        self.command += ["--backend", backend, "--config", self.folder / "config"]
        self.state = self.folder / "state"
        self.env = {**os.environ, "STATE_DIRECTORY": str(self.state), **(env or {})}
        self.process = None

    def configure(self, **config):
        self.config.update(config)
        keys = [f"{key} = {value}\n" for key, value in self.config.items() if key != "sections"]
        (self.folder / "config").write_text("".join(keys) + self.config.get("sections", ""))

    def start(self, **popen_options):
        with open(self.folder / "log", "ab") as log:
            options = {"env": self.env, "stderr": log, **popen_options}
            self.process = subprocess.Popen(self.command, **options)
        wait_until(self._listens, 60, "the daemon's socket")
        self.query("status")
        return self

    def _listens(self):
        assert self.process.poll() is None, self.log()
        with socket.socket(socket.AF_UNIX) as probe:
            return probe.connect_ex(self.socket) == 0

    def kill(self):
        self.process.kill()
        self.process.wait()

    def stop(self):
        """A sanitizer's finding or a leak shows here, as an exit status."""
        self.process.send_signal(signal.SIGTERM)
        try:
            assert self.process.wait(60) == 0, self.log()
        finally:
            self.kill()

    def log(self):
        return (self.folder / "log").read_text(errors="replace")

    def ctl(self, *args, check=True, **options):
        """Runs gpuopsctl, and gives its CompletedProcess."""
        command = [PREFIX / "bin/gpuopsctl", "--socket", self.socket, *map(str, args)]
        options = {"capture_output": True, "text": True, "timeout": 120, **options}
        done = subprocess.run(command, **options)
        assert not check or done.returncode == 0, done.stderr
        return done

    def query(self, topic):
        from wire import Wire

        with Wire(self.socket) as wire:
            return json.loads(wire.call(query={"topic": topic}).text)

    def counter(self, name):
        return self.query("metrics")["counters"][name]["value"]

    def cpu_seconds(self, prefix):
        """Of the threads whose names start so."""
        threads = Path(f"/proc/{self.process.pid}/task").iterdir()
        threads = (each for each in threads if (each / "comm").read_text().startswith(prefix))
        return sum(int((thread / "schedstat").read_text().split()[0]) for thread in threads) / 1e9

    def resident_bytes(self):
        pages = Path(f"/proc/{self.process.pid}/statm").read_text().split()[1]
        return int(pages) * os.sysconf("SC_PAGE_SIZE")

    def holdings(self):
        """What clients can make it hold, for comparing before and after."""
        from wire import Wire

        process = Path(f"/proc/{self.process.pid}")
        kinds = Counter()
        with Wire(self.socket) as wire:
            status = json.loads(wire.call(query={"topic": "status"}).text)
            for descriptor in (process / "fd").iterdir():
                with contextlib.suppress(FileNotFoundError):
                    kinds[os.readlink(descriptor).split(":")[0]] += 1
        return {
            "device": status["memory"]["pool"],
            "pinned": status["memory"]["pinned"],
            "clients": status["clients"],
            "descriptors": kinds["socket"] + kinds["/memfd"],
            "mappings": (process / "maps").read_text().count("memfd:"),
        }

    @contextlib.contextmanager
    def leaving_nothing(self):
        """Fails unless all that is taken inside comes back. Wants idle_slab_seconds = 0."""

        def look():
            time.sleep(0.03)
            return self.holdings()

        before = at_rest(look)
        yield
        with contextlib.suppress(AssertionError):
            wait_until(lambda: look() == before)
        assert (after := look()) == before, f"{before} became {after}"

    def connect(self, **options):
        import gpuops

        return gpuops.connect(self.socket, **options)

    def __enter__(self):
        return self.start()

    def __exit__(self, *_):
        try:
            if self.process and self.process.returncode is None:
                self.stop()
        finally:
            shutil.rmtree(self.folder)
