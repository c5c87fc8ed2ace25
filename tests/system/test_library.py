"""libgpuops from C: the scenarios of library/, and the promises of its ABI."""

import os
import re
import signal
import subprocess
from pathlib import Path

import gpuops
import pytest
from descriptor_store import handing_over
from harness import PREFIX, PRIVATE, ROOT, wait_until
from wire import messages

PROGRAM = PRIVATE / "library-scenarios"
SCENARIOS = subprocess.check_output([PROGRAM], text=True).split()
SANITIZED = bool(os.environ.get("GPUOPS_SANITIZE"))
HEADER = (ROOT / "client/include/gpuops.h").read_text()

# Released programs depend on these, so a change to one needs a step in docs/changelog.md.
EXPORTS = {
    "0.1": """array_free array_new array_open array_read array_view array_write close compile
connect disconnect error_message eval fd job_cancel job_free job_wait kernel_load kernel_parameter
output prepare process program_free program_result_count query remove run search share socket_path
store submit""",
    "0.2": """array_generation array_kind call collection_delete collection_get collection_open
collection_put collection_search collection_upsert defer define load snapshot sync borrow
job_has_ended loan_end shared_open module_contents module_free module_get module_kernel module_load
module_set sequence_run sequence_submit""",
}
STATUSES = """OK INVALID NOT_FOUND EXISTS DENIED NO_MEMORY LIMIT UNSUPPORTED NO_DAEMON
OUTCOME_UNKNOWN GONE TIMEOUT INTERRUPTED DEADLINE CANCELLED COMPILE_FAILED KERNEL_FAULT
DEVICE_FAILED PROTOCOL UNKNOWN_PROGRAM CHANGED DISK_FAILED"""


def act(daemon, action):
    process = daemon.process
    if action == "pause":
        process.send_signal(signal.SIGSTOP)
        stat = Path(f"/proc/{process.pid}/stat")
        wait_until(lambda: stat.read_text().rsplit(")")[-1].split()[0] == "T")
    elif action == "resume":
        process.send_signal(signal.SIGCONT)
    elif action == "crash":
        daemon.kill()
        daemon.start()
    elif action == "hand-over":
        with handing_over(daemon):
            process.send_signal(signal.SIGUSR2)
            process.send_signal(signal.SIGCONT)
    else:
        process.send_signal(signal.SIGTERM)
        process.send_signal(signal.SIGCONT)
        assert process.wait(60) == 0, daemon.log()
        if action == "restart":
            daemon.start()


def play(daemon, scenario, **env):
    env = {**os.environ, "GPUOPS_SOCKET": daemon.socket, **env}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([PROGRAM, scenario], env=env, **pipes) as program:
        try:
            for action in program.stdout:
                act(daemon, action.strip())
                print(file=program.stdin, flush=True)
            assert program.wait() == 0
        finally:
            program.kill()
            daemon.process.send_signal(signal.SIGCONT)


@pytest.mark.parametrize("scenario", SCENARIOS)
def test_scenario(start_daemon, scenario):
    if SANITIZED and "allocation" in scenario:
        pytest.skip("a sanitizer brings its own allocator")
    play(start_daemon(), scenario)


@pytest.mark.parametrize("pinned_memory", ["0", "64K"])
def test_refused_shared_memory_only_costs_speed(start_daemon, pinned_memory):
    play(start_daemon(pinned_memory=pinned_memory), "every_size")


def test_without_spinning(start_daemon):
    play(start_daemon(), "shared_memory_comes_only_when_busy", GPUOPS_SPIN="0")


def test_exports_are_pinned():
    library = next(PREFIX.glob("lib*/**/libgpuops.so.0"))
    symbols = subprocess.check_output(["nm", "-D", "--defined-only", library], text=True)
    nodes = {f"gpuops_{name}": node for node, names in EXPORTS.items() for name in names.split()}
    assert dict(re.findall(r" T (\w+)@@GPUOPS_(.+)$", symbols, re.M)) == nodes
    assert len(symbols.splitlines()) == len(nodes) + len(EXPORTS)
    expected = set(nodes)
    assert set(re.findall(r"^GPUOPS_API .*?(gpuops_\w+)\(", HEADER, re.M)) == expected
    declared = (ROOT / "client/rust/src/ffi.rs").read_text()
    assert set(re.findall(r"fn (gpuops_\w+)", declared)) == expected
    if not SANITIZED:
        dynamic = subprocess.check_output(["readelf", "-d", library], text=True)
        assert re.findall(r"NEEDED.*\[(.*)\]", dynamic) == ["libc.so.6"]


def test_status_numbers_are_pinned_in_every_language():
    expected = {name: number for number, name in enumerate(STATUSES.split())}
    in_c = re.findall(r"GPUOPS_(\w+) = (\d+)", HEADER.split("enum gpuops_status")[1].split("}")[0])
    assert {name: int(number) for name, number in in_c} == expected
    in_protocol = messages()["gpuops.Reply"].DESCRIPTOR.fields_by_name["status"].enum_type.values
    assert {value.name: value.number for value in in_protocol} == expected
    assert {status.name: status.value for status in gpuops.Status} == expected
    in_rust = re.findall(r"(\w+) = (\d+),", (ROOT / "client/rust/src/error.rs").read_text())
    camel_case = [(name.title().replace("_", ""), str(n)) for name, n in expected.items()]
    assert in_rust == camel_case[1:]
