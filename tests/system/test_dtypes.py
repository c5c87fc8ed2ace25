"""Every list of dtypes that cannot be made from proto/dtypes.def agrees with it."""

import re

from gpuops._values import NAMES
from harness import ROOT


def between(path, start, end):
    return (ROOT / path).read_text().split(start, 1)[1].split(end, 1)[0]


ROWS = re.findall(r'ROW\(with, (\w+), +(\d+),.*?"(\w+)"', (ROOT / "proto/dtypes.def").read_text())
CODES = [code for code, _, _ in ROWS]


def test_every_language_has_the_same_numbers():
    assert [int(number) for _, number, _ in ROWS] == list(range(1, len(ROWS) + 1))
    assert ("", *(name for _, _, name in ROWS)) == NAMES
    in_protocol = re.findall(r"(\w+) = (\d+);", between("proto/gpuops.proto", "enum Dtype {", "}"))
    assert in_protocol[1:] == [(code, number) for code, number, _ in ROWS]
    in_rust = between("client/rust/src/element.rs", "enum Dtype {", "}")
    assert re.findall(r"[A-Z]\w+", in_rust) == [code.title() for code in CODES]


def test_npy_files_have_a_spelling_for_each():
    table = between("proto/npy.c", "descriptions[", "};")
    assert re.findall(r"GPUOPS_(\w+)", table) == CODES


def test_the_gpus_interpreter_takes_each():
    """It has an order of its own, with the commonest first."""
    cases = between("kernels/cuda/formula/interpreter.cuh", "void with_dtype(", "}")
    assert sorted(re.findall(r"GPUOPS_(\w+)", cases)) == sorted(CODES)
