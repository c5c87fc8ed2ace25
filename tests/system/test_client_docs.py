"""The C and Python examples of the manual's pages for programmers. test_rust.py runs Rust's."""

import os
import re
import subprocess
import sys

import pytest
from harness import BACKEND, PREFIX, PRIVATE, ROOT


def examples(page, language):
    found = re.findall(rf"```{language}\n(.*?)```", (ROOT / "docs" / page).read_text(), re.S)
    assert found
    return found


def run(daemon, *command, **options):
    env = {**os.environ, "GPUOPS_SOCKET": daemon.socket, "PYTHONPATH": str(PRIVATE / "python")}
    return subprocess.check_output(command, env=env, text=True, **options)


@pytest.mark.skipif("GPUOPS_SANITIZE" in os.environ, reason="links no sanitizer")
@pytest.mark.parametrize("code", examples("c-api.md", "c"), ids=lambda _: "example")
def test_c(daemon, tmp_path, code):
    library = next(PREFIX.glob("lib*/**/libgpuops.so.0"))
    program = tmp_path / "example"
    flags = ["-std=c11", "-Wall", "-Wextra", "-Werror", f"-I{ROOT / 'client/include'}"]
    flags += [library, f"-Wl,-rpath,{library.parent}", "-o", program]
    run(daemon, "cc", "-xc", "-", "-xnone", *flags, input=code)
    assert run(daemon, program).splitlines() == re.findall(r"// prints (.*)", code)


def test_python(daemon):
    parts = examples("python-and-rust.md", "python")
    code = "".join(part for part in parts if BACKEND == "cuda" or "__global__" not in part)
    run(daemon, sys.executable, "-c", code)


def test_protocol(daemon, tmp_path):
    run(daemon, "protoc", f"-I{ROOT / 'proto'}", f"--python_out={tmp_path}", "gpuops.proto")
    run(daemon, sys.executable, "-c", *examples("protocol.md", "python"), cwd=tmp_path)
