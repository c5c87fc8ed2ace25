"""The daemon package's scripts, called as dpkg calls them, under a real systemd manager."""

import contextlib
import os
import shutil

import pytest
from harness import ROOT
from manager import Manager

pytestmark = [
    pytest.mark.root,
    pytest.mark.skipif("GPUOPS_SANITIZE" in os.environ, reason="the unit confines the sanitizer"),
]


def test_installing_again_starts_what_removing_stopped():
    with contextlib.ExitStack() as stack:
        manager = Manager(stack)
        shutil.copytree(ROOT / "deploy/debian", manager.folder / "debian")

        def script(name, *args):
            manager.output("sh", f"/mnt/debian/{name}", *args)

        def states():
            units = "gpuopsd.socket", "gpuopsd@0.socket", "gpuopsd@1.socket", "gpuopsd.service"
            return [manager.show("ActiveState", unit) for unit in units]

        manager.output("systemctl", "stop", "gpuopsd.socket")
        script("postinst", "configure", "")
        manager.output("gpuopsctl", "put", "kept", "1,2")
        manager.output("systemctl", "enable", "gpuopsd@1.socket")
        script("prerm", "remove")
        script("postrm", "remove")
        assert states() == ["inactive"] * 4
        script("postinst", "configure", "0.1.0")
        assert states() == ["active", "inactive", "active", "inactive"]
        assert manager.output("gpuopsctl", "get", "kept") == "1\n2\n"
