"""Stands in for systemd's descriptor store, so that a test can kill a daemon and start the next."""

import contextlib
import fcntl
import os
import signal
import socket
import threading

from harness import Daemon, wait_until

# Above the numbers at which the daemon gets them.
FIRST_HELD = 500


class DescriptorStore:
    def __init__(self, path):
        self.path = str(path)
        self.socket = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)
        self.socket.bind(self.path)
        self.held = {}
        self.barriers = 0
        self.on_barrier = lambda: None
        self.caught_up = threading.Event()
        self.thread = threading.Thread(target=self._serve, daemon=True)
        self.thread.start()

    def _serve(self):
        while True:
            message, fds, _, _ = socket.recv_fds(self.socket, 4096, 8)
            fields = dict(line.split("=", 1) for line in message.decode().splitlines())
            if "FDSTORE" in fields:
                self.held[fields["FDNAME"]] = fcntl.fcntl(fds[0], fcntl.F_DUPFD_CLOEXEC, FIRST_HELD)
            elif "FDSTOREREMOVE" in fields and fields["FDNAME"] in self.held:
                os.close(self.held.pop(fields["FDNAME"]))
            elif "BARRIER" in fields:
                self.barriers += 1
                self.on_barrier()
            elif "CATCH_UP" in fields:
                self.caught_up.set()
            elif "QUIT" in fields:
                return
            for fd in fds:
                os.close(fd)

    def _tell(self, message):
        with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as sender:
            sender.sendto(message, self.path)

    def catch_up(self):
        self.caught_up.clear()
        self._tell(b"CATCH_UP=1")
        assert self.caught_up.wait(60)

    def slabs(self):
        self.catch_up()
        return self.held.keys() - {"catalog"}

    def close(self):
        self._tell(b"QUIT=1")
        self.thread.join()
        self.socket.close()
        for fd in self.held.values():
            os.close(fd)


class DaemonWithStore(Daemon):
    """Each start gets what the last one stored."""

    def __init__(self, **options):
        super().__init__(**options)
        self.store = DescriptorStore(self.folder / "notify")
        self.env["NOTIFY_SOCKET"] = self.store.path
        self.plain_command = self.command

    def start(self):
        self.store.catch_up()
        held = self.store.held.copy()
        moves = " ".join(f"{3 + i}<&{fd} {fd}<&-" for i, fd in enumerate(held.values()))
        variables = f"LISTEN_PID=$$ LISTEN_FDS={len(held)} LISTEN_FDNAMES={':'.join(held)}"
        script = f'{variables if held else ""} exec "$@" {moves}'
        self.command = ["bash", "-c", script, "bash", *self.plain_command]
        return super().start(pass_fds=list(held.values()))

    def crash_and_restart(self):
        self.kill()
        self.start()

    def __exit__(self, *details):
        with contextlib.ExitStack() as stack:
            stack.callback(super().__exit__, *details)
            stack.callback(self.store.close)
            if self.process and self.process.returncode is None:
                self.stop()


@contextlib.contextmanager
def handing_over(daemon):
    """Waits at the end until the daemon has executed itself anew, and serves again."""
    starts = daemon.log().count(" serves ")
    yield
    wait_until(lambda: daemon.log().count(" serves ") > starts, 60, "the handover")


def hand_over(daemon):
    with handing_over(daemon):
        daemon.process.send_signal(signal.SIGUSR2)
    assert "cannot keep" not in daemon.log()
