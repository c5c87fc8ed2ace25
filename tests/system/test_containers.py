"""The pods of deploy/container, with their commands, users and mounts, under bubblewrap.

The build and this machine's programs stand in for the images, and a folder for the node.
"""

import contextlib
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from harness import BACKEND, PREFIX, PRIVATE, ROOT, wait_until

yaml = pytest.importorskip("yaml")
pytestmark = [
    pytest.mark.root,
    pytest.mark.skipif(not shutil.which("bwrap"), reason="needs bubblewrap"),
    pytest.mark.skipif("GPUOPS_SANITIZE" in os.environ, reason="the pods confine the sanitizer"),
]

FOLDER = ROOT / "deploy/container"
OBJECTS = {
    each["kind"]: each
    for file in FOLDER.glob("*.yaml")
    for each in yaml.safe_load_all(file.read_text())
}
DAEMON_POD, CLIENT_POD = OBJECTS["DaemonSet"]["spec"]["template"]["spec"], OBJECTS["Pod"]["spec"]
DAEMON_STAGE = (FOLDER / "Dockerfile").read_text().split("AS daemon")[1].replace("\\\n", "")
IMAGE_ENVIRONMENTS = {
    "gpuops-daemon": dict(re.findall(r"(\w+)=(\S+)", re.search("^ENV .*", DAEMON_STAGE, re.M)[0])),
    "gpuops-client": {"PYTHONPATH": PRIVATE / "python"},
}


class Node:
    def __init__(self, stack, folder):
        self.stack, self.folder = stack, folder
        self.tenant_volume = OBJECTS["PersistentVolume"]["spec"]["hostPath"]

    def _source(self, volume):
        if "emptyDir" in volume:
            (source := self.folder / volume["name"]).mkdir(exist_ok=True)
            source.chmod(0o777)
        elif "configMap" in volume:
            (source := self.folder / volume["name"]).mkdir(exist_ok=True)
            for name, text in OBJECTS["ConfigMap"]["data"].items():
                (source / name).write_text(text)
        else:
            host = volume.get("hostPath", self.tenant_volume)
            source = self.folder / host["path"].lstrip("/")
            if host["type"] == "DirectoryOrCreate":
                source.mkdir(parents=True, exist_ok=True)
        return source

    def command(self, pod, container, *program):
        line = ["bwrap", "--unshare-pid", "--unshare-net", "--unshare-ipc", "--die-with-parent"]
        line += ["--proc", "/proc", "--dev-bind", "/dev", "/dev"]
        system = "/usr", "/bin", "/lib", "/lib64", "/sys", "/etc/ld.so.cache", "/etc/alternatives"
        image = *system, sys.base_prefix, sys.prefix, PREFIX
        volumes = {volume["name"]: volume for volume in pod["volumes"]}
        mounts = []
        for mount in container["volumeMounts"]:
            kind = "--ro-bind" if mount.get("readOnly") else "--bind"
            mounts.append((kind, self._source(volumes[mount["name"]]), mount["mountPath"]))
        mounts += [("--ro-bind-try", path, path) for path in image]
        for kind, source, path in mounts:
            for parent in reversed(Path(path).parents[:-1]):
                line += ["--dir", parent]
            line += [kind, source, path]

        security = pod["securityContext"] | container["securityContext"]
        assert security["readOnlyRootFilesystem"] and security["capabilities"]["drop"] == ["ALL"]
        kept = "".join(f",+{name.lower()}" for name in security["capabilities"].get("add", []))
        line += ["--remount-ro", "/", "--chdir", "/", "--cap-add", "ALL", "setpriv"]
        line += [f"--reuid={security['runAsUser']}", f"--regid={security['runAsGroup']}"]
        line += ["--clear-groups", "--inh-caps=-all", f"--bounding-set=-all{kept}", "env", "-i"]
        environment = {"PATH": f"{PREFIX}/bin:{sys.prefix}/bin:/usr/bin:/bin"}
        environment |= IMAGE_ENVIRONMENTS[container["image"]]
        environment |= {each["name"]: each["value"] for each in container.get("env", [])}
        line += [f"{name}={value}" for name, value in environment.items()]
        own = [*container.get("command", ["gpuopsd"]), *container["args"]]
        return line + list(program or (BACKEND if word == "cuda" else word for word in own))

    def run(self, pod, container, *program):
        command = self.command(pod, container, *program)
        return subprocess.run(command, capture_output=True, text=True, timeout=120)

    def output(self, pod, container, *program):
        done = self.run(pod, container, *program)
        assert done.returncode == 0, done.stderr
        return done.stdout

    def start_daemon(self):
        self.output(DAEMON_POD, *DAEMON_POD["initContainers"])
        (container,) = DAEMON_POD["containers"]
        process = self.stack.enter_context(subprocess.Popen(self.command(DAEMON_POD, container)))
        self.stack.callback(process.kill)

        def passes(probe):
            assert process.poll() is None
            return not self.run(
                DAEMON_POD, container, *container[probe]["exec"]["command"]
            ).returncode

        wait_until(lambda: passes("startupProbe"), 60)
        assert passes("readinessProbe") and passes("livenessProbe")
        return process


@pytest.fixture
def node(tmp_path):
    probe = ["bwrap", "--unshare-pid", "--unshare-net", "--dev-bind", "/", "/", "--proc", "/proc"]
    if subprocess.run([*probe, "true"]).returncode:
        pytest.skip("cannot make namespaces here")
    with contextlib.ExitStack() as stack:
        yield Node(stack, tmp_path)


def test_tenants_pods_are_served_apart_and_outlive_the_daemons(node):
    client = CLIENT_POD, *CLIENT_POD["containers"]
    first = node.start_daemon()
    assert node.output(*client) == "[1. 1. 5.]\n"
    assert node.output(*client, "ls", "/run/gpuops").split()[0] == "gpuops.sock"

    shop = node.tenant_volume
    node.tenant_volume = shop | {"path": "/run/gpuops/lab"}
    assert "vectors" not in node.output(*client, "gpuopsctl", "ls")
    node.tenant_volume = shop

    # This pod has its folder mounted from before the next daemon's start.
    script = "gpuopsctl sync && echo saved && read go && gpuopsctl eval 'sum(v)' v=@vectors"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen(node.command(*client, "sh", "-c", script), **pipes) as lasting:
        assert lasting.stdout.readline() == "saved\n"
        first.kill()
        wait_until(lambda: "no daemon" in node.run(*client, "gpuopsctl", "status").stderr)
        node.start_daemon()
        assert lasting.communicate("\n", 60)[0] == "9.0\n"


@pytest.mark.toolkit
def test_the_compiler_works_in_the_daemons_pod(node):
    node.start_daemon()
    source = "__global__ void f(float *x) { *x = 1; }"
    script = f"echo '{source}' >/tmp/f.cu && gpuopsctl compile /tmp/f.cu --arch=sm_80 -o /tmp/f.ptx"
    node.output(DAEMON_POD, *DAEMON_POD["containers"], "sh", "-c", script)
    assert ".entry" in (node.folder / "scratch/f.ptx").read_text()
