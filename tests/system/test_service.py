"""The shipped units, under a real systemd manager."""

import contextlib
import json
import os
import re
import shutil

import numpy as np
import pytest
from harness import BACKEND, ROOT, wait_until
from manager import Manager

pytestmark = [
    pytest.mark.root,
    pytest.mark.skipif("GPUOPS_SANITIZE" in os.environ, reason="the unit confines the sanitizer"),
]

VALUES = "1.5\n-2.0\n3.25\n"


@pytest.fixture
def manager():
    with contextlib.ExitStack() as stack:
        yield Manager(stack)


@pytest.fixture
def serving(manager):
    manager.output("gpuopsctl", "put", "kept", "-", input=VALUES)
    return manager


def status(manager, *flags):
    return json.loads(manager.output("gpuopsctl", *flags, "--json", "status"))


def wait_for_next_daemon(manager, pid):
    wait_until(lambda: manager.show("MainPID") not in ("0", pid), 60, "a new daemon")


def journal(manager):
    lines = manager.output("journalctl", "-o", "json", "_COMM=gpuopsd").splitlines()
    return [json.loads(line) for line in lines]


def test_a_client_activates_an_unprivileged_daemon(manager):
    assert manager.show("ActiveState") == "inactive"
    assert manager.output("gpuopsctl", "run", "mul2", "1,2,3") == "2\n4\n6\n"
    assert manager.show("SubState") == "running"
    assert f"{BACKEND} backend" in manager.show("StatusText")
    process = manager.output("cat", f"/proc/{status(manager)['pid']}/status")
    uid = manager.output("id", "-u", "gpuops").strip()
    for line in (f"Uid:\t{uid}\t", "CapBnd:\t0000000000000000", "NoNewPrivs:\t1", "Seccomp:\t2"):
        assert line in process
    started = wait_until(lambda: [e for e in journal(manager) if "serves" in e["MESSAGE"]])
    assert started[0]["_TRANSPORT"] == "journal"


def test_access_is_by_the_group(manager):
    stranger = ["setpriv", "--reuid=60001", "--regid=60001"]
    job = ["gpuopsctl", "run", "increment", "1"]
    refused = manager.run(*stranger, "--clear-groups", *job)
    assert refused.returncode != 0
    assert "no permission" in refused.stderr
    assert manager.output(*stranger, "--groups=gpuops", *job) == "2\n"


def test_the_template_serves_one_gpu(manager):
    answer = status(manager, "--device", "0")
    assert answer["socket"] == "/run/gpuops/0.sock"
    assert str(answer["pid"]) == manager.show("MainPID", "gpuopsd@0.service")
    assert manager.show("ActiveState") == "inactive"


def test_a_tenants_socket_unit_is_added_to_a_running_service(manager):
    path = "/run/gpuops/shop/gpuops.sock"
    shop = ["gpuopsctl", "--socket", path]
    manager.output("gpuopsctl", "put", "kept", "-", "--temporary", input=VALUES)
    manager.config.write_text(f"[socket {path}]\nuser = nobody\n")
    manager.output("systemctl", "enable", "gpuopsd-tenant@shop.socket")
    manager.output("systemctl", "restart", "gpuopsd")
    manager.output(*shop, "put", "kept", "7")
    assert status(manager)["healthy"]
    assert manager.output("gpuopsctl", "get", "kept") == VALUES
    stranger = ["setpriv", "--reuid=60001", "--regid=60001", "--groups=gpuops"]
    assert "no permission" in manager.run(*stranger, *shop, "ls").stderr

    manager.output("systemctl", "stop", "gpuopsd.service")
    assert manager.output(*shop, "get", "nobody/kept") == "7\n"
    manager.config.write_text("")
    for command in ("reload", "restart"):
        manager.output("systemctl", command, "gpuopsd")
        wait_until(lambda: "no [socket" in manager.run(*shop, "ls").stderr)
    manager.output("systemctl", "disable", "--now", "gpuopsd-tenant@shop.socket")
    assert manager.show("ActiveState") == "active"


@pytest.mark.toolkit
def test_the_compiler_works_inside_the_unit(manager):
    for name in ("mul2.cu", "increment.cu"):
        shutil.copy(ROOT / "client/examples" / name, manager.folder)
        manager.output("gpuopsctl", "compile", f"/mnt/{name}", "--arch=sm_80", "-o", "/mnt/out.ptx")
        assert ".entry" in (manager.folder / "out.ptx").read_text()


def test_named_arrays_survive_a_restart_a_kill_and_a_handover(serving):
    for command in (["restart"], ["kill", "--signal=KILL"]):
        pid = serving.show("MainPID")
        serving.output("systemctl", *command, "gpuopsd")
        wait_for_next_daemon(serving, pid)
        assert serving.output("gpuopsctl", "get", "kept") == VALUES
    pid = serving.show("MainPID")
    serving.output("systemctl", "kill", "--kill-whom=main", "--signal=USR2", "gpuopsd")
    wait_until(lambda: sum("serves" in entry["MESSAGE"] for entry in journal(serving)) == 4)
    assert serving.output("gpuopsctl", "get", "kept") == VALUES
    assert serving.show("MainPID") == pid


def test_a_client_does_not_notice_a_restart(manager):
    """It prints a device array piece by piece, and waits on a full pipe during the restart."""
    script = (
        "gpuopsctl eval 'arange(3000000)' | { read first; systemctl try-restart gpuopsd; tail -1; }"
    )
    assert manager.output("bash", "-o", "pipefail", "-c", script) == "2999999\n"
    wait_until(lambda: sum("serves" in entry["MESSAGE"] for entry in journal(manager)) == 2)
    assert manager.show("NRestarts") == "0"
    wait_until(lambda: manager.show("NFileDescriptorStore") == "1", what="only the catalog")


def test_the_watchdog_replaces_a_daemon_that_hangs(serving):
    pid, first = serving.show("MainPID"), serving.show("WatchdogTimestampMonotonic")
    wait_until(lambda: int(serving.show("WatchdogTimestampMonotonic")) > int(first) + 3e6)
    assert serving.show("MainPID") == pid
    serving.output("systemctl", "kill", "--kill-whom=main", "--signal=STOP", "gpuopsd")
    wait_for_next_daemon(serving, pid)
    assert "Watchdog timeout" in serving.output("journalctl")
    assert serving.output("gpuopsctl", "get", "kept") == VALUES


def test_a_parked_daemon_feeds_the_watchdog_and_reloads(manager):
    manager.config.write_text("park_seconds = 1\n")
    manager.output("gpuopsctl", "put", "kept", "-", "--temporary", input=VALUES)
    pid = manager.show("MainPID")
    wait_until(lambda: manager.show("StatusText").startswith("Parked"))
    first = manager.show("WatchdogTimestampMonotonic")
    wait_until(lambda: int(manager.show("WatchdogTimestampMonotonic")) > int(first) + 1e6)
    manager.output("systemctl", "reload", "gpuopsd")
    assert status(manager)["parked"]
    assert manager.output("gpuopsctl", "get", "kept") == VALUES
    assert manager.show("MainPID") == pid


def test_named_arrays_survive_ten_failed_starts(serving):
    serving.config.write_text("# mistaken\nnames = many\n")
    assert serving.run("systemctl", "restart", "gpuopsd").returncode != 0
    wait_until(lambda: int(serving.show("NRestarts")) >= 10, 60)
    assert any("gpuopsd.conf, line 2" in entry["MESSAGE"] for entry in journal(serving))
    serving.config.write_text("names = 5\n")
    assert serving.output("gpuopsctl", "get", "kept") == VALUES


def drop_in(manager, unit, text):
    folder = manager.folder / f"units/{unit}.d"
    (folder / "z.conf").write_text(f"[Service]\n{text}\n")
    manager.output("systemctl", "daemon-reload")


def test_a_drain_may_outlast_the_stop_timeout(manager):
    drop_in(manager, "gpuopsd.service", "TimeoutStopSec=500ms")
    manager.config.write_text("drain_seconds = 1\n")
    endless = "x = arange(1e6); sum(sin(sin(sin(sin(x[:, None] * x)))))"
    manager.output("sh", "-c", f"gpuopsctl eval '{endless}' >/dev/null 2>&1 &")
    wait_until(lambda: re.search(r" 1 +device ", manager.output("gpuopsctl", "clients")))
    manager.output("systemctl", "stop", "gpuopsd.socket", "gpuopsd.service")
    assert manager.show("Result") == "success"
    assert manager.show("OOMPolicy") == "continue"


@pytest.mark.skipif(os.path.exists("/dev/nvidiactl"), reason="must never reach a real driver")
def test_making_the_device_nodes_is_tried_until_it_works(manager):
    (manager.folder / "units/gpuops-devices.service.d/test.conf").unlink()
    # In place of the unit's look at the nodes.
    (manager.folder / "bin/test").write_text("#!/bin/sh\ntest -e /run/driver\n")
    (manager.folder / "bin/test").chmod(0o755)
    drop_in(manager, "gpuopsd.service", "ExecStartPre=/usr/bin/test -e /run/driver")
    manager.run("systemctl", "start", "gpuopsd")
    wait_until(lambda: int(manager.show("NRestarts")) > 6)
    assert manager.show("ActiveState", "gpuops-devices.service") != "active"
    manager.output("touch", "/run/driver")
    manager.output("systemctl", "restart", "gpuopsd")
    assert manager.show("ActiveState", "gpuops-devices.service") == "active"


def test_the_daemon_sees_the_pipes_of_roots_mps_and_nobody_elses(manager):
    def sees_pipes():
        manager.output("systemctl", "restart", "gpuopsd")
        tmp = f"/proc/{manager.show('MainPID')}/root/tmp"
        return manager.output("find", tmp, "-name", "control") != ""

    manager.output("sh", "-c", "mkdir /tmp/nvidia-mps && mkfifo /tmp/nvidia-mps/control")
    assert sees_pipes()
    manager.output("chown", "nobody", "/tmp/nvidia-mps")
    assert not sees_pipes()


def test_a_reload_takes_a_good_config_and_refuses_a_bad_one(serving):
    pid = serving.show("MainPID")
    serving.config.write_text("names = 1\n")
    serving.output("systemctl", "reload", "gpuopsd")
    wait_until(lambda: any("reloaded" in entry["MESSAGE"] for entry in journal(serving)))
    assert "quota" in serving.run("gpuopsctl", "put", "second", "1").stderr
    serving.config.write_text("names = 9\nnonsense\n")
    assert serving.run("systemctl", "reload", "gpuopsd").returncode != 0
    wait_until(lambda: "gpuopsd.conf, line 2" in serving.output("journalctl"))
    assert "quota" in serving.run("gpuopsctl", "put", "second", "1").stderr
    assert serving.show("MainPID") == pid


def test_a_stop_keeps_all_but_temporary_arrays_and_the_config_loads_its_own(serving):
    serving.output("gpuopsctl", "put", "scratch", "1", "--temporary")
    np.save(serving.folder / "listed.npy", np.arange(3))
    serving.config.write_text("[array listed]\nfile = /mnt/listed.npy\nowner = root\n")
    serving.output("systemctl", "stop", "gpuopsd.service")
    assert serving.show("Result") == "success"
    assert serving.output("gpuopsctl", "get", "listed") == "0\n1\n2\n"
    assert serving.output("gpuopsctl", "get", "kept") == "1.5\n-2.0\n3.25\n"
    assert serving.run("gpuopsctl", "get", "scratch").returncode == 1
    assert serving.output("stat", "-c", "%U %a", "/var/lib/gpuops/manifest") == "gpuops 600\n"
    assert serving.output("gpuopsctl", "ls").splitlines()[2].endswith("temporary")


@pytest.mark.parametrize("unit", ["gpuopsd", "gpuopsd@0"])
def test_the_units_verify_and_are_hardened(manager, unit):
    folder = "/usr/local/lib/systemd/system"
    units = [f"{folder}/{unit}.service", f"{folder}/{unit}.socket"]
    verify = ["systemd-analyze", "verify", "--recursive-errors=no", "--man=no"]
    done = manager.run(
        *verify, *units, f"{folder}/gpuops-devices.service", f"{folder}/gpuopsd-tenant@a.socket"
    )
    assert (done.returncode, done.stderr) == (0, "")
    report = manager.output("systemd-analyze", "security", "--offline=true", units[0])
    assert float(re.search(r"exposure level for \S+ ([\d.]+)", report)[1]) <= 2.5
