"""A socket for each tenant: whoever connects there is the user that the config names."""

import contextlib
import fcntl
import json
import os
import pwd
import signal
import socket
import stat
import subprocess
import tempfile
from pathlib import Path
from types import SimpleNamespace

import gpuops
import numpy as np
import pytest
from descriptor_store import DaemonWithStore, handing_over
from harness import PREFIX, Daemon, wait_until
from kernel_harness import refused
from test_fair_shares import assert_first_has_about_half, searcher
from test_parking import park, reload
from wire import Wire, status_name

SHOP, MAIL, STRANGER = 61001, 61002, 61003
NOBODY = pwd.getpwnam("nobody")


@pytest.fixture
def folder():
    with tempfile.TemporaryDirectory(prefix="gpuops-") as made:
        yield Path(made)


def path_of(folder, name):
    return f"{folder}/{name}/gpuops.sock"


def sections(folder, more="", **users):
    return "".join(f"[socket {path_of(folder, n)}]\nuser = {u}\n{more}" for n, u in users.items())


def uid_at(path):
    with Wire(path) as wire:
        (user,) = json.loads(wire.call(query={"topic": "clients"}).text)["users"]
        return user["uid"]


def in_container(folder, namespaces, *args):
    """Runs gpuopsctl as a stranger, who sees only that folder of the daemon's, and at /mnt."""
    script = f"""
        mount --bind -o ro "$1" /mnt && mount --bind "$2" /opt &&
        mount -t tmpfs tmpfs /tmp && shift 2 &&
        exec setpriv --reuid={STRANGER} --regid={STRANGER} --clear-groups {namespaces} \
            /opt/bin/gpuopsctl --socket /mnt/gpuops.sock "$@"
    """
    command = ["unshare", "--mount", "sh", "-c", script, "sh", folder, PREFIX, *args]
    env = os.environ | {"LD_LIBRARY_PATH": "/opt/lib"}
    return subprocess.run(command, capture_output=True, text=True, env=env)


@pytest.mark.root
@pytest.mark.parametrize("namespaces", ["", "unshare --user --map-root-user --pid --fork"])
def test_containers_of_one_uid_have_their_own_names_and_quotas(start_daemon, folder, namespaces):
    if subprocess.run(["unshare", "--mount", "--user", "true"]).returncode:
        pytest.skip("needs namespaces")
    tenants = sections(folder, "socket_mode = 0666\n", shop=SHOP, mail=MAIL)
    daemon = start_daemon(sections=f"[user {SHOP}]\nnames = 1\n{tenants}")

    def ctl(name, *args):
        done = in_container(folder / name, namespaces, *args)
        return done.stdout + done.stderr

    assert ctl("shop", "put", "x", "1") == ctl("mail", "put", "x", "2") == ""
    assert (ctl("shop", "get", "x"), ctl("mail", "get", "x")) == ("1\n", "2\n")
    assert "shared with you" in ctl("mail", "get", f"{SHOP}/x")
    assert "quota" in ctl("shop", "put", "y", "1")
    assert ctl("mail", "put", "y", "1") == ""
    names = {user["uid"]: user["names"] for user in daemon.query("clients")["users"]}
    assert names == {0: 0, SHOP: 1, MAIL: 2}


def test_tenants_of_one_uid_have_their_own_shares(start_daemon, folder):
    start_daemon(sections=sections(folder, shop=SHOP, mail=MAIL))
    tenants = [SimpleNamespace(socket=path_of(folder, name)) for name in ["shop"] + ["mail"] * 8]
    with contextlib.ExitStack() as stack:
        assert_first_has_about_half([searcher(stack, tenant, os.getuid()) for tenant in tenants])


def test_a_peer_brings_none_of_its_own_rights_and_gets_the_users_groups(start_daemon, folder):
    trust = f"[user {os.geteuid()}]\ntrusted = yes\n"
    tenants = sections(folder, shop="nobody")
    daemon = start_daemon(trusted_folder=folder, sections=trust + tenants)
    path, me = path_of(folder, "shop"), os.geteuid()
    assert stat.S_IMODE(os.stat(path).st_mode) == 0o600, "the main socket's mode is 0666"
    assert uid_at(path) == NOBODY.pw_uid
    with daemon.connect() as own, gpuops.connect(path) as gpu, Wire(path) as wire:
        for name, group in ("theirs", NOBODY.pw_gid), ("mine", os.getegid()):
            own.put(name, np.arange(3))
            own.share(name, f"group:{group}")
        assert gpu.get(f"{me}/theirs").tolist() == [0, 1, 2]
        listed = json.loads(wire.call(query={"topic": "all-arrays"}).text)
        assert [each["name"] for each in listed] == ["theirs"]
        with refused("NOT_FOUND"):
            gpu.get(f"{me}/mine")
        with refused("DENIED"):
            gpu.remove(f"{me}/theirs")
        with refused("DENIED", "owner can borrow"):
            gpu.named(f"{me}/theirs").__dlpack__()
        with refused("DENIED", "may not use trusted"):
            gpu.kernel("any.cu", "any", trusted=True)


def test_a_reload_adds_changes_and_removes_tenants(start_daemon, folder):
    daemon = start_daemon()
    shop, mail = path_of(folder, "shop"), path_of(folder, "mail")
    with daemon.leaving_nothing():
        reload(daemon, sections=sections(folder, shop=SHOP, mail=MAIL))
        with Wire(shop) as kept, Wire(mail) as changed, Wire(daemon.socket) as plain:
            reload(daemon, sections=sections(folder, "socket_mode = 0660\n", shop=SHOP, mail=7))
            assert "whose socket" in changed.receive()[1].message
            assert (uid_at(shop), uid_at(mail)) == (SHOP, 7)
            assert stat.S_IMODE(os.stat(shop).st_mode) == 0o660
            os.unlink(shop)
            reload(daemon)
            assert uid_at(shop) == SHOP
            kept.call(query={"topic": "status"})
            reload(daemon, sections="")
            assert status_name(kept.receive()[1]) == "DENIED"
            plain.call(query={"topic": "status"})
    assert not list(folder.glob("*/*"))


def test_tenants_outlast_handovers_and_parking_unless_the_user_changes(folder):
    shop, mail = path_of(folder, "shop"), path_of(folder, "mail")
    daemon = DaemonWithStore(sections=sections(folder, shop=SHOP, mail=MAIL))
    with daemon, gpuops.connect(shop) as gpu, Wire(mail) as changed:
        gpu.put("x", np.arange(3))
        private = gpu.device(np.arange(3))
        with handing_over(daemon):
            daemon.process.send_signal(signal.SIGUSR2)
        park(daemon)
        assert uid_at(mail) == MAIL
        daemon.configure(sections=sections(folder, shop=SHOP, mail=7))
        daemon.process.send_signal(signal.SIGINT)
        assert daemon.process.wait(60) == 0
        daemon.start()
        assert gpu.eval("sum(a + b)", a=private, b=gpu.named("x")) == 6
        assert status_name(changed.receive()[1]) == "DENIED"
        assert (uid_at(shop), uid_at(mail)) == (SHOP, 7)
    assert not list(folder.glob("*/*"))


@pytest.mark.parametrize("name", ["tenant", "unknown"])
def test_a_socket_that_is_passed_in_never_falls_back_to_its_peers_uid(folder, name):
    (folder / "shop").mkdir()
    path = path_of(folder, "shop")
    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind(path)
        listener.listen()
        fd = listener.fileno()
        script = f'LISTEN_PID=$$ LISTEN_FDS=1 LISTEN_FDNAMES={name} exec "$@" 3<&{fd}'
        daemon = Daemon(wrapper=["bash", "-c", script, "bash"])
        if name == "unknown":
            daemon.configure(sections=sections(folder, shop=SHOP))
        with contextlib.ExitStack() as stack:
            stack.push(daemon)
            daemon.start(pass_fds=[fd])
            for _ in range(2):
                reload(daemon, sections="")
                with handing_over(daemon):
                    daemon.process.send_signal(signal.SIGUSR2)
                with refused("DENIED", r"no \[socket"):
                    gpuops.connect(path)
                reload(daemon, sections=sections(folder, shop=SHOP))
                assert uid_at(path) == SHOP
    assert os.path.exists(path)


def test_what_is_in_one_tenants_folder_harms_no_other(start_daemon, folder):
    for name in ("locked", "fifo", "link"):
        (folder / name).mkdir()
    (folder / "file").touch(0o400)
    os.symlink(folder / "file", path_of(folder, "link"))
    os.mkfifo(path_of(folder, "fifo") + ".lock")
    with open(path_of(folder, "locked") + ".lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        daemon = start_daemon(sections=sections(folder, locked=1, fifo=2, link=3, shop=SHOP))
    assert uid_at(path_of(folder, "shop")) == SHOP
    assert stat.S_IMODE((folder / "file").stat().st_mode) == 0o400
    assert "not a socket" in daemon.ctl("status", check=False).stderr
    os.unlink(path_of(folder, "link"))
    reload(daemon)
    assert [uid_at(path_of(folder, name)) for name in ("locked", "fifo", "link")] == [1, 2, 3]
    wait_until(lambda: daemon.query("status")["healthy"])


def test_a_second_path_to_a_socket_is_named_and_changes_nothing(start_daemon, folder):
    alias = f"[socket {folder}/.{path_of(folder, 'shop').removeprefix(str(folder))}]\nuser = 1\n"
    daemon = start_daemon(sections=sections(folder, shop=SHOP) + alias)
    assert "another path to one of this daemon's" in daemon.ctl("status", check=False).stderr
    assert uid_at(path_of(folder, "shop")) == SHOP


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("[socket /a]\n", "line 1: [socket /a] needs a `user`"),
        ("[socket /a]\nuser = no such user\n", "line 2: user takes a user's name"),
        ("[socket a]\nuser = 1\n", "line 1: 'a' is not the absolute path"),
        ("[socket /a/]\nuser = 1\n", "not the absolute path of a file"),
        (f"[socket /{'a' * 107}]\nuser = 1\n", "may have 107 bytes, not 108"),
        ("[socket /a]\nuser = 1\n[socket /a]\n", "line 3: [socket /a] is on line 1 already"),
        ("[socket /a]\nuser = 1\n#[socket /b]\nuser = 2\n", "line 4: this section has `user`"),
        ("[socket /a]\nnames = 1\n", "unknown key 'names'"),
        ("".join(f"[socket /{i}]\nuser = 1\n" for i in range(257)), "more than 256 sockets"),
    ],
    ids=lambda text: text[:20],
)
def test_mistakes_in_a_section_are_named(folder, text, message):
    (folder / "config").write_text(text)
    command = [PREFIX / "bin/gpuopsd", "--check", "--config", folder / "config"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 1
    assert message in done.stderr
