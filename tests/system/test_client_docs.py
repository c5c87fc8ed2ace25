"""The examples of the README and the manual, but for Rust's and those of expressions.md."""

import os
import re
import subprocess
import sys

import pytest
from harness import BACKEND, PREFIX, PRIVATE, ROOT

KERNELS = pytest.param("docs/kernels.md", marks=pytest.mark.gpu)


def examples(page, language):
    found = re.findall(rf"```{language}\n(.*?)```", (ROOT / page).read_text(), re.S)
    assert found
    return found


@pytest.fixture
def run(start_daemon, tmp_path):
    """Gives what a command prints, in a folder that stands for the root of a clone."""
    (tmp_path / "client").symlink_to(ROOT / "client")
    env = {**os.environ, "GPUOPS_SOCKET": start_daemon().socket}
    env |= {"PYTHONPATH": str(PRIVATE / "python"), "PATH": f"{PREFIX / 'bin'}:{env['PATH']}"}
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}

    def run(*command, check=True, **options):
        done = subprocess.run(command, env=env, cwd=tmp_path, timeout=120, **pipes, **options)
        assert not check or done.returncode == 0, done.stdout
        return done.stdout

    return run


@pytest.mark.parametrize(
    "page",
    [
        "README.md",
        "docs/cli.md",
        "docs/named-arrays.md",
        "docs/search.md",
        "docs/collections.md",
        KERNELS,
    ],
)
def test_console(run, page):
    for example in re.split(r"^\$ ", "".join(examples(page, "console")), flags=re.M)[1:]:
        command, expected = example.split("\n", 1)
        assert run("sh", "-c", command, check=False) == expected, command


@pytest.mark.skipif("GPUOPS_SANITIZE" in os.environ, reason="links no sanitizer")
@pytest.mark.parametrize("page", ["docs/c-api.md", "docs/collections.md", KERNELS])
def test_c(run, page):
    library = next(PREFIX.glob("lib*/**/libgpuops.so.0"))
    flags = ["-std=c11", "-Wall", "-Wextra", "-Werror", "-Iclient/include"]
    for code in examples(page, "c"):
        run("cc", "-xc", "-", "-xnone", *flags, library, f"-Wl,-rpath,{library.parent}", input=code)
        assert run("./a.out").splitlines() == re.findall(r"// prints (.*)", code)


@pytest.mark.parametrize("page", ["docs/c-api.md", "docs/collections.md", "docs/kernels.md"])
def test_c_examples_are_also_cpp(page):
    command = ["c++", "-std=c++20", "-fsyntax-only", f"-I{ROOT / 'client/include'}", "-xc++", "-"]
    for code in examples(page, "c"):
        subprocess.run(command, input=code, text=True, check=True, timeout=120)


@pytest.mark.parametrize(
    "page",
    [
        "README.md",
        "docs/python-and-rust.md",
        "docs/search.md",
        "docs/collections.md",
        "docs/numpy.md",
        KERNELS,
    ],
)
def test_python(run, page, flags=()):
    parts = examples(page, "python")
    code = "".join(part for part in parts if BACKEND == "cuda" or "__global__" not in part)
    printed = run(sys.executable, *flags, "-c", code)
    assert printed.splitlines() == re.findall(r"# prints (.*)", code)


def test_integration(run):
    pytest.importorskip("fastapi")
    test_python(run, "docs/integration.md", ["-Wignore"])  # FastAPI warns of its own dependencies


@pytest.mark.gpu
def test_integration_with_pytorch(run):
    pytest.importorskip("torch")
    before = """
import gpuops, numpy as np, torch
gpu, module = gpuops.connect(), torch.nn.Linear(2, 2, device="meta")
gpu.put("rows", np.eye(2, dtype=np.float32))
gpu.put("model", {"weight": np.eye(2, dtype=np.float32), "bias": np.ones(2, np.float32)})
images = np.arange(8 * 9, dtype=np.uint8).reshape(8, 3, 3)
"""
    after = "print(module(matrix).sum().item(), [round(b.max().item(), 3) for b in loader])"
    code = before + "".join(examples("docs/integration.md", "py")) + after
    assert run(sys.executable, "-Wignore", "-c", code) == "6.0 [1.549, 1.549]\n"


def test_protocol(run):
    run("protoc", f"-I{ROOT / 'proto'}", "--python_out=.", "gpuops.proto")
    assert run(sys.executable, "-c", *examples("docs/protocol.md", "python")) == ""
