"""The Rust crate builds offline in a path with spaces, and its tests and examples pass."""

import json
import os
import re
import shutil
import subprocess

import pytest
from harness import BACKEND, PREFIX, ROOT
from kernel_harness import kernel_daemon


def has_cargo():
    wanted = re.search(r'rust-version = "1\.(\d+)"', (ROOT / "client/rust/Cargo.toml").read_text())
    found = re.match(r"cargo 1\.(\d+)", subprocess.getoutput("cargo --version"))
    return found and int(found[1]) >= int(wanted[1])


pytestmark = [
    pytest.mark.skipif(not has_cargo(), reason="needs a cargo of the crate's rust-version"),
    pytest.mark.skipif(bool(os.environ.get("GPUOPS_SANITIZE")), reason="links no sanitizer"),
]
DOUBLED = str(list(range(0, 200, 2)))


@pytest.fixture(scope="module")
def crate(tmp_path_factory):
    folder = tmp_path_factory.mktemp("rust") / "a path with spaces"
    shutil.copytree(ROOT / "client/examples", folder / "examples")
    shutil.copytree(ROOT / "client/rust", folder / "rust", ignore=shutil.ignore_patterns("target"))
    (folder / "lib").mkdir()
    for library in PREFIX.glob("lib*/**/libgpuops.so*"):
        shutil.copy(library, folder / "lib")
    return folder / "rust"


@pytest.fixture
def cargo(crate, start_daemon):
    env = {**os.environ, "GPUOPS_LIB_DIR": str(crate.parent / "lib")}
    own_socket = start_daemon().socket

    def run(*args, check=True, socket=own_socket):
        env["GPUOPS_SOCKET"] = socket
        command = ["cargo", "--offline", "--quiet", *args]
        done = subprocess.run(command, cwd=crate, env=env, capture_output=True, text=True)
        assert not check or done.returncode == 0, done.stdout + done.stderr
        return done

    return run


def test_its_own_tests(cargo):
    assert re.search(r"ok\. [1-9]\d* passed", cargo("test").stdout)


def test_builtin_example(cargo):
    printed = cargo("run", "--example", "builtin").stdout
    assert printed.splitlines() == [DOUBLED, "[1.5, 2.25, 3.125]"]


def test_kernel_example(cargo):
    done = cargo("run", "--example", "mul2", check=BACKEND == "cuda")
    if BACKEND == "cuda":
        assert done.stdout.strip() == DOUBLED
    else:
        assert "Unsupported" in done.stderr


@pytest.mark.toolkit
def test_module_example(cargo):
    with kernel_daemon() as daemon:
        printed = cargo("run", "--example", "convolution", socket=daemon.socket).stdout
    rows = [[0, 1, 2, 1, 0], [0, 2, 4, 2, 0], [6, 24, 36, 24, 6]]
    assert [json.loads(line) for line in printed.splitlines()] == rows


def test_the_manuals_example(crate, cargo):
    manual = (ROOT / "docs/python-and-rust.md").read_text()
    (program,) = re.findall(r"```rust\n(.*?)```", manual, re.S)
    (crate / "examples/manual.rs").write_text(program)
    cargo("run", "--example", "manual")
