"""The verbs of gpuopsctl, its flags and its exit statuses."""

import json
import os
import pty
import re
import select
import shutil
import signal
import subprocess

import numpy as np
import pytest
from harness import BACKEND, PREFIX, ROOT, wait_until

CTL = PREFIX / "bin/gpuopsctl"
READS = " --delimiter --decimal --header --row-names --total-row --escaped --missing --ndmin"
WRITES = " --output-header --output-delimiter --output-decimal"
JOB = " --priority --deadline"
FLAGS = {
    "": "--socket --device --json --timeout --help --version",
    "status": "",
    "ops": "",
    "run": "-o" + JOB + WRITES + READS,
    "eval": "-o" + JOB + " --by --merge-labels" + WRITES + READS,
    "explain": READS,
    "put": "--if-absent --temporary --if-generation" + READS,
    "get": "-o --select" + WRITES,
    "ls": "--all",
    "rm": "",
    "append": "--if-generation" + READS,
    "set": "--if-generation" + READS,
    "share": "",
    "sync": "",
    "backup": "",
    "restore": "",
    "create": "--temporary --no-sync",
    "upsert": "--no-sync --delimiter --decimal --total-row --escaped --missing",
    "delete": "--no-sync",
    "search": "-o -k --metric --where --bias --ids --prefix --column --select"
    + JOB
    + " --merge-labels"
    + WRITES
    + READS,
    "define": "--if-absent --if-generation --arrays" + READS,
    "call": "-o" + JOB + WRITES + READS,
    "launch": "--grid --block --shared --symbol --read --array --trusted -I -D --nvcc"
    + JOB
    + READS,
    "module": "--trusted -I -D --nvcc",
    "compile": "-o --arch -I -D --nvcc",
    "clients": "",
    "top": "--interval",
    "metrics": "",
    "bench": "-k --metric --where --bias --ids --prefix --column"
    " --clients --size --duration --warmup --rate --no-spin --priority",
}
DAEMON_FLAGS = "--socket --backend --device --config --check --version --help"


@pytest.fixture(autouse=True)
def in_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def listed(pattern, *command):
    text = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    return re.findall(pattern, text, re.MULTILINE)


def as_json(daemon, *args):
    return json.loads(daemon.ctl("--json", *args).stdout)


def test_the_verbs_and_flags_are_pinned():
    assert listed(r"^  ([a-z]+) ", CTL, "--help") == list(FLAGS)[1:]
    for verb, flags in FLAGS.items():
        assert listed(r"^  (-\S+)", CTL, *verb.split(), "--help") == flags.split(), verb
    assert listed(r"^  (-\S+)", PREFIX / "bin/gpuopsd", "--help") == DAEMON_FLAGS.split()


@pytest.mark.parametrize(
    ("page", "words"),
    [
        (ROOT / "docs/cli.md", " ".join([*FLAGS, *FLAGS.values()])),
        (PREFIX / "share/man/man1/gpuopsctl.1", " ".join([*FLAGS, *FLAGS.values()])),
        (PREFIX / "share/man/man8/gpuopsd.8", DAEMON_FLAGS),
    ],
    ids=["docs", "gpuopsctl.1", "gpuopsd.8"],
)
def test_every_verb_and_flag_is_documented(page, words):
    assert set(words.split()) <= set(re.findall(r"[-\w]+", page.read_text().replace("\\-", "-")))
    if page.suffix != ".md" and shutil.which("groff"):
        assert (
            subprocess.run(["groff", "-man", "-ww", "-z", page], capture_output=True).stderr == b""
        )


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("se", "set search"),
        ("--json search x q --m", "--metric --merge-labels --missing"),
        ("search x q --metric ", "dot cosine l2 hamming"),
        ("eval x -o ", ""),
        ("--socket SOCKET run vector", "vector_add"),
    ],
)
def test_bash_completion(daemon, line, expected):
    script = """source "$0"; COMP_WORDS=("$@"); COMP_CWORD=$(($# - 1))
        _gpuopsctl "$1" "${@: -1}" "${@: -2:1}"; echo "${COMPREPLY[@]}" """
    words = line.replace("SOCKET", daemon.socket).split(" ")
    completion = PREFIX / "share/bash-completion/completions/gpuopsctl"
    assert listed(r"\S+", "bash", "-c", script, completion, CTL, *words) == expected.split()


@pytest.mark.parametrize(
    ("line", "status", "cause"),
    [
        ("", 2, "verb"),
        ("frobnicate", 2, "frobnicate"),
        ("status extra", 2, "usage"),
        ("ls --grid 1", 2, "--grid"),
        ("--timeout soon status", 2, "--timeout"),
        ("search rows 1,2", 2, "-k"),
        ("search rows 1,2 -k 1 --metric manhattan", 2, "dot|cosine|l2"),
        ("launch k.cu k --grid 0 --block 1", 2, "--grid"),
        ("append a 1 b", 2, "pairs"),
        ("eval x x", 2, "NAME=INPUT"),
        ("eval x,x x=1 -o a.npy", 2, "one -o for each"),
        ("eval x x=1 -o a.txt", 2, ".npy"),
        ("eval x+y x=- y=-", 2, "only once"),
        ("eval x x=1 -o absent/a.npy", 1, "absent/a.npy"),
        ("run mul2 absent.csv", 1, "absent.csv"),
        ("run mul3 1", 1, "mul2"),
        ("run vector_add 1,2 1,2,3", 1, "(3,)"),
        ("run mul2 u8:300", 1, "does not fit"),
        ("get absent", 1, "absent"),
        ("--socket absent.sock status", 3, "absent.sock"),
        ("--socket absent.sock bench --clients 3", 3, "absent.sock"),
    ],
)
def test_exit_statuses(daemon, line, status, cause):
    done = daemon.ctl(*line.split(), check=False, input="1\n")
    assert (done.returncode, done.stdout) == (status, "")
    assert cause in done.stderr and done.stderr.count("gpuopsctl: ") == 1


def test_a_full_disk_under_standard_output_is_a_failure(daemon):
    with open("/dev/full", "w") as full:
        done = daemon.ctl("run", "mul2", "1", check=False, capture_output=False, stdout=full)
    assert done.returncode == 1


def test_a_timeout_ends_the_wait_for_a_stopped_daemon(start_daemon):
    daemon = start_daemon()
    daemon.process.send_signal(signal.SIGSTOP)
    done = daemon.ctl("--timeout", "0.1", "status", check=False)
    daemon.process.send_signal(signal.SIGCONT)
    assert done.returncode in (1, 3) and daemon.socket in done.stderr


def test_the_four_named_operations(daemon):
    doubled = daemon.ctl("run", "mul2", "-", input="\n".join(map(str, range(100))))
    assert doubled.stdout.split() == [str(2 * i) for i in range(100)]
    random = np.random.default_rng(0)
    for operation, shape in [
        ("increment", 65536),
        ("increment", 65537),
        ("vector_add", 1001),
        ("matrix_add", (32, 32)),
        ("matrix_add", (1000, 777)),
    ]:
        a, b = random.random(shape, "f4"), random.random(shape, "f4")
        np.save("a.npy", a)
        np.save("b.npy", b)
        inputs = ["a.npy"] if operation == "increment" else ["a.npy", "b.npy"]
        daemon.ctl("run", operation, *inputs, "-o", "c.npy")
        expected = a + (1 if operation == "increment" else b)
        np.testing.assert_array_equal(np.load("c.npy"), expected, strict=True)
    assert re.search(r"^matrix_add\(", daemon.ctl("ops").stdout, re.MULTILINE)


def test_literals_and_results(daemon):
    assert daemon.ctl("eval", "-x", "x=-1,2").stdout == "1\n-2\n"
    assert daemon.ctl("run", "mul2", "-inf").stdout == "-inf\n"
    assert as_json(daemon, "eval", "x * w, x * s", "x=f32:1,nan", "w=2.5", "s=f64:2") == [
        {"dtype": "f32", "shape": [2], "data": [2.5, "nan"]},
        {"dtype": "f64", "shape": [2], "data": [2.0, "nan"]},
    ]


def test_named_arrays(start_daemon):
    daemon = start_daemon()
    daemon.ctl("put", "m", "f16:-", input="1,2\n3,4\n")
    daemon.ctl("put", "ids", "i32:7,8")
    assert daemon.ctl("put", "m", "0", "--if-absent", check=False).returncode == 1
    assert daemon.ctl("append", "m", "5,6", "ids", "9").stdout == "2\n"
    daemon.ctl("set", "m", "0", "0.5,0")
    daemon.ctl("set", "ids", "2,0", "1,2")
    assert daemon.ctl("get", "@m").stdout == "0.5,0.0\n3.0,4.0\n5.0,6.0\n"
    daemon.ctl("eval", "x * 2", "x=f32:@ids", "-o", "@twice")
    daemon.ctl("get", "twice", "-o", "@copy")
    assert daemon.ctl("get", "copy").stdout == "4.0\n16.0\n2.0\n"
    daemon.ctl("share", "m", "all")
    daemon.ctl("rm", "twice")
    assert {array["name"] for array in as_json(daemon, "ls", "--all")} == {"m", "ids", "copy"}
    row = r"^m +f16 +\(3, 2\) +12 B +\S+ +all +\d+ +array +\w+$"
    assert re.search(row, daemon.ctl("ls").stdout, re.M)


def test_a_large_put_and_get(start_daemon):
    daemon = start_daemon()
    array = np.arange(5_000_000, dtype="f4").reshape(-1, 50)
    np.save("in.npy", array)
    daemon.ctl("put", "large", "in.npy")
    assert daemon.ctl("append", "large", "in.npy").stdout == "100000\n"
    daemon.ctl("get", "large", "-o", "out.npy")
    np.testing.assert_array_equal(np.load("out.npy"), np.concatenate([array, array]), strict=True)


@pytest.fixture
def searchable(start_daemon):
    daemon = start_daemon()
    np.save("rows.npy", np.random.default_rng(0).standard_normal((500, 24), "f4"))
    daemon.ctl("put", "rows", "rows.npy")
    daemon.ctl("eval", "arange(500) % 4", "-o", "@tenants")
    return daemon


def test_search(searchable):
    rows = np.load("rows.npy").astype("f8")
    np.savetxt("queries.csv", rows[:2] + 0.5, delimiter=",")
    where = ["--where", "tenant == t", "tenant=@tenants", "t=1"]
    outputs = ["-o", "scores.npy", "-o", "found.npy"]
    searchable.ctl("search", "rows", "queries.csv", "-k3", "--metric", "l2", *where, *outputs)
    distances = np.linalg.norm(rows[None, 1::4] - (rows[:2, None] + 0.5), axis=2)
    np.testing.assert_array_equal(np.load("found.npy"), np.argsort(distances)[:, :3] * 4 + 1)
    np.testing.assert_allclose(np.load("scores.npy"), np.sort(distances)[:, :3], rtol=1e-3)


@pytest.mark.parametrize(
    "load",
    [
        "add --size 100",
        "connect --no-spin",
        "eval sum(x*s),rows[i] x=1.5,2,3 s=2.5 i=1,0 rows=@rows",
        "elementwise --size 1M --priority batch",
        "search rows --metric cosine",
        "search rows --metric l2 -k 200 --where tenant==client%4 tenant=@tenants",
    ],
)
def test_bench(searchable, load):
    before = searchable.counter("requests")
    report = as_json(
        searchable, "bench", *load.split(), "--clients=3", "--duration=0.5", "--warmup=0"
    )
    assert 0 < report["requests"] < searchable.counter("requests") - before
    assert 3 * report["least_requests"] <= report["requests"] <= 3 * report["most_requests"]
    assert report["rate"] == 2 * report["requests"]
    assert 0 < report["p50_us"] <= report["p99_us"] <= report["max_us"]


def test_bench_eval_changes_floats_in_every_request(daemon):
    """The index is out of range once the float is less than it was given."""
    timing = "--duration=0.05", "--warmup=0"
    text = "take(arange(3), astype(where(max(v) < 2, 7, 0), i64))"
    for given, changes in ("v=2.0", True), ("v=2.0,1.0", True), ("v=2", False), ("v=2,1", False):
        done = daemon.ctl("bench", "eval", text, given, *timing, check=False)
        assert ("index 7 is out of range" in done.stderr, done.returncode) == (changes, changes)


def test_bench_at_a_fixed_rate_counts_from_when_a_request_was_due(daemon):
    timing = ["--duration", "0.5", "--warmup", "0", "--clients", "2"]
    report = as_json(daemon, "bench", "--rate", "40", *timing)
    assert 18 <= report["requests"] + report["unsent"] <= 20
    overloaded = as_json(daemon, "bench", "--rate", "1e8", *timing)
    assert overloaded["unsent"] > 1e7 and overloaded["max_us"] > 4e5


def test_bench_notices_a_changed_answer(searchable):
    command = [CTL, "--socket", searchable.socket, "bench", "search", "rows", "--duration=60"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as bench:
        wait_until(lambda: searchable.counter("search_queries") > 10)
        searchable.ctl("eval", "x * 2", "x=@rows", "-o", "@rows")
        assert "another answer" in bench.stderr.read()
    assert bench.returncode == 1


def test_status(daemon):
    status = as_json(daemon, "status")
    assert (status["socket"], status["pid"]) == (daemon.socket, daemon.process.pid)
    text = daemon.ctl("status").stdout
    assert f"backend  {BACKEND}" in text and status["device"] in text


def test_clients_and_top_show_a_label_as_plain_text(start_daemon):
    daemon = start_daemon()
    with daemon.connect(label="web\x1b[2J\x9b%s\nworker"):
        for verb in (["clients"], ["top", "--interval", "0.05"]):
            text = daemon.ctl(*verb).stdout
            assert re.search(rf"^ *{os.getpid()} .*web.*%s.worker$", text, re.MULTILINE)
            assert text.replace("\n", "").isprintable()


def test_top_ranks_a_busy_client_first(start_daemon):
    daemon = start_daemon()
    with subprocess.Popen([CTL, "--socket", daemon.socket, "bench", "--duration=60"]) as bench:
        try:
            wait_until(lambda: daemon.counter("requests") > 2000)
            busy, own = as_json(daemon, "top", "--interval", "0.3")
        finally:
            bench.kill()
    assert busy["rate"] > own["rate"] and busy["latency_us"] > 0


def test_top_on_a_terminal(daemon):
    screen, terminal = pty.openpty()
    env = {**os.environ, "TERM": "vt100", "LINES": "24", "COLUMNS": "100"}
    command = [CTL, "--socket", daemon.socket, "top"]
    with subprocess.Popen(command, stdin=terminal, stdout=terminal, env=env) as top:
        shown = b""
        while b"q quits" not in shown and select.select([screen], [], [], 20)[0]:
            shown += os.read(screen, 4096)
        os.write(screen, b"q")
    os.close(screen)
    os.close(terminal)
    assert top.returncode == 0 and b"REQ/S" in shown and b"gpuopsctl" in shown


def test_metrics(daemon):
    daemon.ctl("run", "mul2", "1")
    text = daemon.ctl("metrics").stdout
    samples = dict(line.split() for line in text.splitlines() if not line.startswith("#"))
    label = f'{{device="{daemon.query("status")["uuid"]}"}}'
    buckets = [int(n) for name, n in samples.items() if "gpuops_request_seconds_bucket" in name]
    assert buckets == sorted(buckets)
    assert buckets[-1] == int(samples["gpuops_request_seconds_count" + label]) > 0
    assert int(samples["gpuops_requests_total" + label]) > 0
    assert all(label[:-1] in name for name in samples)


@pytest.mark.skipif(not shutil.which("promtool"), reason="promtool is not installed")
def test_metrics_pass_promtool(daemon):
    text = daemon.ctl("metrics").stdout
    subprocess.run(["promtool", "check", "metrics"], input=text, text=True, check=True)


KERNEL = """
#include "detail/scale.h"
#ifdef UNUSED
#include "absent.h"
#endif
struct pair { int a, b; };
__constant__ float offset;
extern "C" __global__ void KERNEL(const float *x, int *counts, double *y, pair p, short n) {
    int i = threadIdx.x;
    counts[i] += p.a * p.b + n;
    y[i] += scale(x[i]) + offset;
    if (i == 0) printf("hello\\n");
}
"""
SOURCE = ["src/k.cu", "-I", "include", "-DKERNEL=mix"]


@pytest.fixture
def kernel_files(tmp_path):
    for name, text in {
        "src/k.cu": KERNEL,
        "src/detail/scale.h": '#pragma once\n#include "near.h"\n # include <far.h>\n'
        "__device__ float scale(float x) { return x * NEAR * FAR; }\n",
        "src/detail/near.h": '#define NEAR 2\n#include "scale.h"\n',
        "include/far.h": "#include <stdio.h>\n#define FAR 5\n",
    }.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    return tmp_path


@pytest.mark.toolkit
def test_compile_gathers_the_users_headers(daemon, kernel_files):
    daemon.ctl("compile", *SOURCE, "--arch", "sm_80", "-o", "k.ptx")
    assert ".entry mix(" in (kernel_files / "k.ptx").read_text()
    daemon.ctl("compile", "k.ptx", "--arch", "sm_80", "-o", "k.cubin")
    assert (kernel_files / "k.cubin").read_bytes().startswith(b"\x7fELF")
    done = daemon.ctl("compile", "src/k.cu", "--arch", "sm_80", "-o", "bad.ptx", check=False)
    assert done.returncode == 1 and "far.h" in done.stderr and not os.path.exists("bad.ptx")


def test_two_headers_that_would_be_sent_under_one_name_are_refused(daemon, kernel_files):
    (kernel_files / "near.h").write_text("#define NEAR 3\n")
    (kernel_files / "src/near.h").write_text("#define NEAR 4\n")
    (kernel_files / "src/k.cu").write_text('#include "near.h"\n#include <../near.h>\n')
    done = daemon.ctl("compile", *SOURCE, "-o", "k.ptx", check=False)
    assert done.returncode == 1 and "both src/near.h and include/../near.h" in done.stderr


@pytest.mark.gpu
def test_launch_with_every_kind_of_argument(daemon, kernel_files):
    np.array([3, 4], "i4").tofile("pair")
    launch = ["launch", *SOURCE, "mix", "--grid", "1", "--block", "2,1,1"]
    args = ["in:f32:1,2", "inout:i32:10,20=-", "out:f64:2=y.npy", "bytes:pair", "i16:-2"]
    done = daemon.ctl(*launch, "--symbol", "offset=f32:0.5", *args)
    assert (done.stdout, done.stderr) == ("20\n30\n", "hello\n")
    assert np.load("y.npy").tolist() == [10.5, 20.5]


@pytest.mark.gpu
def test_untyped_text_takes_the_type_of_the_parameter(daemon):
    launch = ["launch", ROOT / "client/examples/mul2.cu", "mul2", "--grid", "1", "--block", "32"]
    assert daemon.ctl(*launch, "inout:1,2,3=-", "2").stdout == "2\n4\n3\n"
    for args in (["inout:i64:1,2,3=-", "3"], ["inout:1.5,2=-", "2"], ["inout:1,2=-", "2.5"]):
        assert daemon.ctl(*launch, *args, check=False).returncode == 1
