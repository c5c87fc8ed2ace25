"""gpuopsctl stores the values that it was given, and only over the generation that it was told."""

import json
import os
import subprocess

import pytest
from harness import PREFIX


def failure(daemon, *args, **options):
    done = daemon.ctl(*args, check=False, **options)
    return done.returncode, done.stderr


def stored(daemon, name):
    return daemon.ctl("get", name).stdout.split()


def generation(daemon, name):
    listed = json.loads(daemon.ctl("--json", "ls").stdout)
    [number] = [array["generation"] for array in listed if array["name"] == name]
    assert str(number) in daemon.ctl("ls").stdout.split()
    return number


def test_64_bit_integers_stay_exact(start_daemon):
    daemon = start_daemon()
    large, odd = str(2**63 + 5), "12345678901234567"
    daemon.ctl("put", "ids", "u64:0,")
    daemon.ctl("append", "ids", f"{large},{odd},2.0")
    daemon.ctl("append", "ids", "-", input=f"{odd}.0\n1.2345678901234567e16\n")
    daemon.ctl("set", "ids", "0,3", f"{odd},1e3")
    assert stored(daemon, "ids") == [odd, large, odd, "1000", odd, odd]
    assert daemon.ctl("eval", "x", f"x={large},{odd}").stdout.split() == [large, odd]
    assert "would change as f64" in failure(daemon, "eval", "x", f"x={odd},0.5")[1]
    assert daemon.ctl("eval", "x[1]", f"x=f64:{odd},0.5").stdout == "0.5\n"
    assert "does not fit" in failure(daemon, "append", "ids", f"{odd}.5")[1]


@pytest.mark.parametrize(
    ("dtype", "fits", "misfit"),
    [
        ("f16", "65504", "70000"),
        ("f16", "-inf", "-65520.0"),
        ("bf16", "3e38", "3.4e38"),
        ("f32", "3e38", "1e39"),
        ("i8", "-128", "128"),
        ("i32", "2.0", "2.5"),
        ("i32", "2.0", "nan"),
        ("u64", "0", "-1"),
        ("i64", str(2**63 - 1), str(2**63)),
        ("i64", f"{-(2**63)}.0", f"{2**63}.0"),
        ("u64", str(2**64 - 1), f"{2**64}.0"),
        ("bool", "1", "2"),
    ],
)
def test_narrowing_is_checked_at_the_ends(daemon, dtype, fits, misfit):
    daemon.ctl("put", "wide", f"{fits},1")
    daemon.ctl("put", "narrow", f"{dtype}:@wide")
    daemon.ctl("append", "narrow", f"{fits},1")
    before = stored(daemon, "narrow")
    assert before[:2] == before[2:]
    daemon.ctl("put", "wide", f"{misfit},1")
    for args in (
        ["append", "narrow", f"{misfit},1"],
        ["append", "narrow", "-"],
        ["set", "narrow", "0", misfit],
        ["put", "narrow", f"{dtype}:{misfit}"],
        ["put", "narrow", f"{dtype}:@wide"],
    ):
        status, message = failure(daemon, *args, input=f"1\n{misfit}\n")
        assert status == 1 and f"does not fit {dtype}" in message, args
    assert stored(daemon, "narrow") == before
    daemon.ctl("rm", "wide")
    daemon.ctl("rm", "narrow")


def test_a_store_may_name_the_generation_that_it_expects(start_daemon):
    daemon = start_daemon()
    for name in "ab":
        daemon.ctl("put", name, "1,", "--if-generation", 0)
    assert failure(daemon, "put", "a", "9,", "--if-generation", 0)[0] == 4
    for verb, *operands in (["put", "2,"], ["set", "0", "3"]):
        seen = generation(daemon, "a")
        daemon.ctl(verb, "a", *operands, "--if-generation", seen)
        assert failure(daemon, verb, "a", *operands[:-1], "9,", "--if-generation", seen)[0] == 4
    append = ["append", "a", "4", "b", "5", "--if-generation", generation(daemon, "a")]
    assert failure(daemon, *append)[0] == 2
    assert failure(daemon, *append, "--if-generation", "-1")[0] == 2
    assert failure(daemon, *append, "--if-generation", generation(daemon, "b") + 1)[0] == 4
    daemon.ctl(*append, "--if-generation", generation(daemon, "b"))
    assert (stored(daemon, "a"), stored(daemon, "b")) == (["3", "4"], ["1", "5"])


def test_a_converted_name_is_not_written_over_a_later_change(start_daemon, tmp_path):
    daemon = start_daemon()
    daemon.ctl("put", "n", "1,")
    os.mkfifo(tmp_path / "step")
    job = ["eval", "n + step", "n=i32:@n", f"step={tmp_path / 'step'}", "-o", "@n"]
    with (
        subprocess.Popen([PREFIX / "bin/gpuopsctl", "--socket", daemon.socket, *job]) as slow,
        open(tmp_path / "step", "w") as step,  # it has read n by the time that it opens this
    ):
        daemon.ctl("put", "n", "5,")
        step.write("1\n")
    assert (slow.returncode, stored(daemon, "n")) == (4, ["5"])
    daemon.ctl("eval", "n + 1", "n=i32:@n", "-o", "@n")
    daemon.ctl("put", "n", "f32:@n")
    assert stored(daemon, "n") == ["6.0"]
