"""gpuops outside its checkout: built from a clone, installed, packaged, and built against."""

import os
import re
import shlex
import shutil
import subprocess
import sys
import zipfile

import pytest
from harness import PREFIX, ROOT

pytestmark = pytest.mark.skipif("GPUOPS_SANITIZE" in os.environ, reason="makes a build of its own")

PROGRAM = r"""
#include <gpuops.h>
#include <stdio.h>

int main(void) {
    int32_t x[3] = {1, 2, 3};
    gpuops_value value = gpuops_memory("x", x, GPUOPS_I32, 1, &(int64_t){3});
    gpuops_connection *gpu;
    if (gpuops_connect(NULL, &gpu) || gpuops_eval(gpu, "mul2(x)", &value, 1, &value, 1, NULL))
        return 1;
    printf("%d %d %d\n", x[0], x[1], x[2]);
}
"""
PROJECT = """
cmake_minimum_required(VERSION 3.22)
project(user C)
find_package(gpuops 0.1 REQUIRED)
add_executable(user user.c)
target_link_libraries(user gpuops::gpuops)
"""


def run(*command, env=None, **options):
    env = {**os.environ, **(env or {})}
    done = subprocess.run(command, capture_output=True, text=True, env=env, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def need(*programs):
    for program in programs:
        if not shutil.which(program):
            pytest.skip(f"{program} is not installed")


@pytest.fixture(scope="module")
def build(tmp_path_factory):
    """As on a machine with no CUDA Toolkit, and unoptimised to be quick."""
    need("git", "cmake", "ninja", "protoc-c")
    if not (ROOT / ".git").exists():
        pytest.skip("this is not a git checkout")
    clone = tmp_path_factory.mktemp("install") / "a clone"
    run("git", "clone", "--depth=1", ROOT.as_uri(), clone)
    options = ["-DGPUOPS_CUDA=OFF", "-DCMAKE_BUILD_TYPE=None", "-GNinja"]
    run("cmake", "-S", clone, "-B", clone / "the build", *options)
    run("cmake", "--build", clone / "the build")
    return clone / "the build"


@pytest.fixture(scope="module")
def packages(build):
    need("cpack", "dpkg", "dpkg-shlibdeps", "file")
    run("cpack", cwd=build)
    return {path.name.split("_")[0]: path for path in build.glob("*.deb")}


def dpkg(root, *args):
    """Its scripts get DPKG_ROOT, and so leave the machine's own users and services alone."""
    flags = [f"--root={root}", f"--log={root}/log", "--force-script-chrootless", "--force-depends"]
    return run("dpkg", *flags, *args)


def install_packages(packages, root):
    if os.geteuid():
        pytest.skip("dpkg needs root")
    need("systemd-sysusers")
    for folder in ("updates", "info"):
        (root / "var/lib/dpkg" / folder).mkdir(parents=True)
    dpkg(root, "--install", *packages.values())


@pytest.fixture(scope="module", params=["cmake --install", "packages"])
def prefix(request, build, tmp_path_factory):
    """While it is in use, the clone and its build are out of reach."""
    root = tmp_path_factory.mktemp("installed") / "a prefix"
    if request.param == "packages":
        install_packages(request.getfixturevalue("packages"), root)
        root /= "usr"
    else:
        run("cmake", "--install", build, "--prefix", root)
    hidden = build.parent.rename(build.parent.with_name("hidden"))
    yield root
    hidden.rename(build.parent)


def test_it_runs_the_main_job(prefix):
    output = run(ROOT / "deploy/demo", env={"GPUOPS_PREFIX": str(prefix)})
    assert output.split()[-100:] == [str(2 * i) for i in range(100)]


def test_a_program_builds_by_pkg_config_and_by_find_package(prefix, daemon, tmp_path):
    (tmp_path / "user.c").write_text(PROGRAM)
    (tmp_path / "CMakeLists.txt").write_text(PROJECT)
    found = next(prefix.glob("lib*/**/pkgconfig"))
    flags = run("pkg-config", "--cflags", "--libs", "gpuops", env={"PKG_CONFIG_PATH": str(found)})
    run("cc", "user.c", *shlex.split(flags), f"-Wl,-rpath,{found.parent}", cwd=tmp_path)
    run("cmake", "-S", tmp_path, "-B", tmp_path / "build", f"-DCMAKE_PREFIX_PATH={prefix}")
    run("cmake", "--build", tmp_path / "build")
    for program in ("a.out", "build/user"):
        assert run(tmp_path / program, env={"GPUOPS_SOCKET": daemon.socket}) == "2 4 6\n"


@pytest.mark.parametrize("prefix", ["packages"], indirect=True)
def test_the_packages_set_up_the_service(prefix):
    etc = prefix.parent / "etc"
    assert (etc / "passwd").read_text().startswith("gpuops:")
    assert (etc / "systemd/system/sockets.target.wants/gpuopsd.socket").is_symlink()
    run(prefix / "bin/gpuopsd", "--check", "--config", etc / "gpuops/gpuopsd.conf")
    client = dpkg(prefix.parent, "--status", "gpuops-client")
    assert "libjansson" in client and not re.search("^Depends:.*(cuda|nvidia|blas)", client, re.M)
    assert "gpuopsd" not in dpkg(prefix.parent, "--listfiles", "gpuops-client")
    assert "Conffiles:\n /etc/gpuops/" in dpkg(prefix.parent, "--status", "gpuops-daemon")


def test_the_licences_of_what_is_linked_in_are_installed(prefix):
    for file, holder in [
        ("client/protobuf-c", "Dave Benson"),
        ("daemon/protobuf-c", "Dave Benson"),
        ("daemon/xxhash", "Yann Collet"),
    ]:
        text = (prefix / f"share/doc/gpuops-{file}.txt").read_text()
        assert holder in text and "Redistributions in binary form" in text and "DAMAGE." in text


def test_a_wheel_builds_from_the_sdist(daemon, tmp_path):
    pytest.importorskip("build.env")
    need("protoc-c")
    options = ["--no-isolation", "-Ccmake.build-type=None", "--outdir", tmp_path]
    run(sys.executable, "-m", "build", *options, ROOT / "client/python", cwd=tmp_path)
    zipfile.ZipFile(next(tmp_path.glob("*.whl"))).extractall(tmp_path / "site")
    code = "import gpuops; print(gpuops.connect().eval('x * 2', x=[21]), gpuops.__file__)"
    env = {"GPUOPS_SOCKET": daemon.socket, "PYTHONPATH": str(tmp_path / "site")}
    assert run(sys.executable, "-c", code, env=env) == f"[42] {tmp_path}/site/gpuops/__init__.py\n"
    assert "Dave Benson" in next(tmp_path.glob("site/*/licenses/protobuf-c.txt")).read_text()


def test_the_config_and_its_reference_show_every_key_with_its_default(tmp_path):
    source = (ROOT / "server/service/config.c").read_text()
    defaults = dict(re.findall(r'"(\w+)", [A-Z]+, [A-Z]+\([^()]*\), "([^"]*)"', source))
    docs = (ROOT / "docs/service.md").read_text()
    assert dict(re.findall(r"^\| `(\w+)` \| `?([^`|]*)`? ?\|.*\|$", docs, re.M)) == defaults

    example = (PREFIX / "share/gpuops/gpuopsd.conf").read_text()
    uncommented = re.sub(r"^#(?=[\w[])", "", example, flags=re.M)
    shown = dict(re.findall(r"^(\w+) = ?(.*)$", uncommented.split("\n[")[0], re.M))
    assert shown | {"cache_folder": ""} == defaults
    for text in (uncommented, re.search(r"```ini\n(.*?)```", docs, re.DOTALL)[1]):
        (tmp_path / "config").write_text(text)
        run(PREFIX / "bin/gpuopsd", "--check", "--config", tmp_path / "config")
