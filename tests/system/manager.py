"""A real systemd manager with the shipped units, in namespaces of its own.

Its root is an unprivileged uid outside, and its /etc, /run, /tmp and /var are private, so it can
neither see nor change the machine's services.
"""

import contextlib
import os
import shutil
import subprocess
import tempfile
from pathlib import Path

import pytest
from harness import BACKEND, PREFIX, PRIVATE, wait_until

FIRST_UID = 2_000_000
SYSTEMD = Path("/lib/systemd/systemd")
ENVIRONMENT = {"PATH": "/usr/local/bin:/usr/bin:/usr/sbin:/bin:/sbin", "SYSTEMD_PAGER": ""}

BOOT = """
set -e
mount --bind "$1" /mnt
mount --bind /mnt/etc /etc
mount --bind /mnt/bin /usr/local/bin
mount --bind /mnt/lib /usr/local/lib
for folder in /run /tmp /var; do mount -t tmpfs tmpfs $folder; done
chmod 755 /run /var
mkdir -m 1777 /var/tmp
# Linux refuses to mount cgroup2 directly over itself.
mount -t tmpfs tmpfs /sys/fs/cgroup
mount -t cgroup2 cgroup2 /sys/fs/cgroup
mount --make-rshared /
systemd-sysusers /usr/local/lib/sysusers.d/gpuops.conf
export container=test SYSTEMD_GENERATOR_PATH=/none SYSTEMD_ENVIRONMENT_GENERATOR_PATH=/none
export SYSTEMD_UNIT_PATH=/etc/systemd/system:/mnt/units:/usr/local/lib/systemd/system
exec "$2" --system --unit=test.target
"""

AT_BOOT = "systemd-journald.service gpuopsd.socket gpuopsd@0.socket"
TARGET = "[Unit]\nDefaultDependencies=no\n"
OVERRIDE = f"""
[Service]
Environment=GPUOPSD_BACKEND={BACKEND}
WatchdogSec=3s
RestartSec=50ms
"""
UNITS = {
    "sysinit.target": TARGET,
    "basic.target": TARGET,
    "test.target": f"{TARGET}Wants={AT_BOOT}\nAfter={AT_BOOT}\n",
    "gpuopsd.service.d/test.conf": OVERRIDE,
    "gpuopsd@.service.d/test.conf": OVERRIDE,
    "gpuops-devices.service.d/test.conf": "[Service]\nExecStart=\nExecStart=true\n",
}


def unified_cgroup():
    mounts = [line.split() for line in Path("/proc/mounts").read_text().splitlines()]
    roots = [fields[1] for fields in mounts if fields[2] == "cgroup2"]
    if not roots:
        pytest.skip("there is no cgroup2 hierarchy")
    own = Path("/proc/self/cgroup").read_text().split("0::")[1].strip()
    return Path(roots[0] + own)


def give_away(folder):
    for path in [folder, *folder.rglob("*")]:
        os.lchown(path, FIRST_UID, FIRST_UID)


def remove_cgroup(cgroup):
    wait_until(lambda: "populated 0" in (cgroup / "cgroup.events").read_text())
    for folder, _, _ in os.walk(cgroup, topdown=False):
        os.rmdir(folder)


class Manager:
    def __init__(self, stack: contextlib.ExitStack):
        if not SYSTEMD.exists():
            pytest.skip("systemd is not installed")
        self.stack = stack
        self.folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="gpuops-")))
        self.config = self.folder / "etc/gpuops/gpuopsd.conf"
        self._lay_out()
        try:
            cgroup, holder = self._make_cgroup(), self._make_user_namespace()
        except OSError as error:
            pytest.skip(f"cannot make a cgroup and a user namespace here: {error}")
        self._boot(cgroup, holder)

    def _lay_out(self):
        files = {f"units/{name}": text for name, text in UNITS.items()} | {
            "etc/passwd": "root:x:0:0::/:/bin/sh\nnobody:x:65534:65534::/:/bin/false\n",
            "etc/group": "root:x:0:\nnogroup:x:65534:\n",
            "etc/machine-id": os.urandom(16).hex() + "\n",
            "etc/gpuops/gpuopsd.conf": (PREFIX / "share/gpuops/gpuopsd.conf").read_text(),
        }
        for name, text in files.items():
            (self.folder / name).parent.mkdir(parents=True, exist_ok=True)
            (self.folder / name).write_text(text)
        for kind in ("service", "socket"):
            shutil.copy(SYSTEMD.parent / f"system/systemd-journald.{kind}", self.folder / "units")
        shutil.copy("/etc/ld.so.cache", self.folder / "etc")
        shutil.copytree("/etc/alternatives", self.folder / "etc/alternatives", symlinks=True)
        for name in ("bin", "lib/systemd", "lib/sysusers.d"):
            shutil.copytree(PREFIX / name, self.folder / name)
        (self.folder / "lib/gpuops").mkdir()
        for module in PRIVATE.glob("gpuops-*"):
            shutil.copy(module, self.folder / "lib/gpuops")
        shutil.copy(next(PREFIX.glob("lib*/**/libgpuops.so.0")), self.folder / "lib")
        self.folder.chmod(0o755)
        give_away(self.folder)

    def _make_cgroup(self):
        cgroup = unified_cgroup() / self.folder.name
        cgroup.mkdir()
        self.stack.callback(remove_cgroup, cgroup)
        give_away(cgroup)
        return cgroup

    def _spawn(self, command, **options):
        process = self.stack.enter_context(subprocess.Popen(command, env=ENVIRONMENT, **options))
        self.stack.callback(process.kill)
        return process

    def _make_user_namespace(self):
        command = ["unshare", "--user", "sh", "-c", "echo; exec sleep 600"]
        holder = self._spawn(command, stdout=subprocess.PIPE)
        if not holder.stdout.readline():
            raise OSError("unshare --user failed")
        for name in ("uid_map", "gid_map"):
            Path(f"/proc/{holder.pid}/{name}").write_text(f"0 {FIRST_UID} 65536")
        return holder

    def _boot(self, cgroup, holder):
        enter = ["nsenter", "--user", f"--target={holder.pid}", "unshare", "--fork", "--kill-child"]
        enter += ["--pid", "--mount-proc", "--net", "--cgroup", "--uts", "--ipc"]
        if subprocess.run([*enter, "true"], cwd="/").returncode:
            pytest.skip("cannot make PID, mount, network and cgroup namespaces here")
        parent = self._spawn(
            [*enter, "sh", "-c", BOOT, "boot", self.folder, SYSTEMD],
            cwd="/",
            stdin=subprocess.DEVNULL,
            preexec_fn=lambda: (cgroup / "cgroup.procs").write_text("0"),
        )

        def first_process():
            assert parent.poll() is None, "the manager did not start"
            for pid in (cgroup / "init.scope/cgroup.procs").read_text().split()[:1]:
                return pid

        wait_until(lambda: parent.poll() is not None or (cgroup / "init.scope").exists())
        self.pid = wait_until(first_process, what="the manager")
        wait_until(lambda: self.run("systemctl", "is-active", "test.target").returncode == 0)

    def run(self, *command, **options):
        """Runs a command inside, as its root."""
        return subprocess.run(
            ["nsenter", "--all", f"--target={self.pid}", "timeout", "60", *map(str, command)],
            env=ENVIRONMENT | {"LD_LIBRARY_PATH": "/usr/local/lib"},
            capture_output=True,
            text=True,
            **options,
        )

    def output(self, *command, **options):
        done = self.run(*command, **options)
        assert done.returncode == 0, done.stderr + self.run("journalctl").stdout
        return done.stdout

    def show(self, name, unit="gpuopsd.service"):
        return self.output("systemctl", "show", "--value", "-p", name, unit).strip()
