"""Runs the load generator and the in-process baseline, which both print JSON."""

import json
import subprocess

from harness import PREFIX, PRIVATE


def start_load(daemon, *args, **options):
    command = [PREFIX / "bin/gpuopsctl", "--socket", daemon.socket, "--json", "bench", *args]
    return subprocess.Popen(list(map(str, command)), stdout=subprocess.PIPE, **options)


def outcome(process):
    output, _ = process.communicate(timeout=120)
    assert process.returncode == 0, f"{process.args} ended with {process.returncode}"
    return json.loads(output)


def load(daemon, *args):
    return outcome(start_load(daemon, *args))


def baseline(*args, env=None):
    command = [PRIVATE / "bench-baseline", *map(str, args)]
    return outcome(subprocess.Popen(command, stdout=subprocess.PIPE, env=env))
