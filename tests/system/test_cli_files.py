"""gpuopsctl reads files as people have them, and writes files that read back."""

import csv
import hashlib
import io
import os
import pty
import resource
import struct

import ml_dtypes
import numpy as np
import pytest
from harness import SAMPLES

DTYPES = ["?", "i1", "i2", "i4", "i8", "u1", "u2", "u4", "u8", "f2", "f4", "f8"]


@pytest.fixture(autouse=True)
def in_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def read(daemon, spec, *flags, **options):
    daemon.ctl("eval", "x", f"x={spec}", "-o", "out.npy", *flags, **options)
    return np.load("out.npy")


def refusal(daemon, spec, *flags):
    done = daemon.ctl("eval", "x", f"x={spec}", *flags, check=False)
    assert (done.returncode, done.stdout) == (1, "")
    return done.stderr


def write(name, content):
    with open(name, "wb") as file:
        file.write(content if isinstance(content, bytes) else content.encode())
    return name


def assert_same(actual, expected):
    np.testing.assert_array_equal(actual, np.array(expected), strict=True)


def npy_with_header(header, data):
    return b"\x93NUMPY\x01\x00" + struct.pack("<H", len(header)) + header.encode() + data


def test_files_that_other_projects_wrote(daemon):
    if not (SAMPLES / "npy").exists():
        pytest.skip("there are no sample files")
    with open(SAMPLES / "npy/manifest.tsv") as file:
        samples = list(csv.DictReader(file, delimiter="\t"))
    assert samples
    for sample in samples:
        path = SAMPLES / "npy" / sample["file"]
        if sample["descr"].startswith("["):
            assert "structured" in refusal(daemon, path)
        elif sample["descr"].endswith("c16"):
            assert "complex128" in refusal(daemon, path)
        else:
            array = read(daemon, path)
            assert str(array.shape) == sample["shape"]
            assert hashlib.sha256(array.tobytes()).hexdigest() == sample["sha256_c_order_le"], path


@pytest.mark.parametrize("dtype", DTYPES)
def test_npy_in_any_version_order_and_byte_order(daemon, dtype):
    array = (np.arange(24) % 7).astype(dtype).reshape(2, 3, 4)
    for major, order, byte_order in [(1, "F", ">"), (2, "C", ">"), (3, "F", "<")]:
        stored = array.astype(array.dtype.newbyteorder(byte_order), order=order)
        with open("in.npy", "wb") as file:
            np.lib.format.write_array(file, stored, version=(major, 0))
        assert_same(read(daemon, "in.npy"), array)


@pytest.mark.parametrize("shape", [(), (0,), (3, 0, 2), (1,) * 16])
def test_npy_of_odd_shapes(daemon, shape):
    np.save("in.npy", np.full(shape, 2.5))
    assert_same(read(daemon, "in.npy"), np.full(shape, 2.5))


@pytest.mark.parametrize(
    "header",
    [
        '{"shape":(2,),"fortran_order":False,"descr":"<f8"}',
        "{u'descr': u'float64', 'fortran_order': True, 'shape': (2L,), }\n",
        "{ 'descr' : '=d',\n 'fortran_order' : False, # note\n 'shape' : ( 2 , ) }  ",
    ],
)
@pytest.mark.filterwarnings("ignore:Reading `.npy`")
def test_any_npy_header_that_numpy_reads(daemon, header):
    write("in.npy", npy_with_header(header, struct.pack("<2d", 1.5, -2)))
    assert_same(read(daemon, "in.npy"), np.load("in.npy"))


def test_bad_npy_files_are_refused_with_the_cause(daemon):
    for array, name in [(["a"], "str"), ([None], "object"), (np.zeros(1, "M8[s]"), "datetime64")]:
        np.save("in.npy", array)
        assert name in refusal(daemon, "in.npy")
    np.savez("in.npz", np.zeros(1))
    assert "FILE[KEY]" in daemon.ctl("eval", "x", "x=in.npz", check=False).stderr
    header = "{'descr': '<f8', 'fortran_order': False, 'shape': %s}"
    for content, cause in [
        (npy_with_header(header % "(3,)", bytes(16)), "cut short"),
        (npy_with_header(header % "(4294967296, 4294967296)", b""), "too large"),
        (npy_with_header(header % str((1,) * 17), bytes(8)), "at most 16 axes"),
        (npy_with_header("{'descr': '<f8'}", b""), "header"),
        (b"1,2,3\n", "not a .npy file"),
    ]:
        assert cause in refusal(daemon, write("in.npy", content))


@pytest.mark.parametrize("order", "CF")
def test_two_arrays_in_one_npy_file_are_refused(daemon, order):
    content = io.BytesIO()
    for _ in range(2):
        np.save(content, np.ones((2, 3), order=order))
    assert "twice" in refusal(daemon, write("in.npy", content.getvalue()))
    piped = daemon.ctl("eval", "x", "x=-", input=content.getvalue(), text=False, check=False)
    assert piped.returncode == 1 and b"twice" in piped.stderr


def test_npy_on_standard_input_and_with_a_prefix(daemon):
    array = np.asfortranarray(np.arange(6, dtype="i2").reshape(2, 3) * 100)
    content = io.BytesIO()
    np.save(content, array)
    assert_same(read(daemon, "f64:-", input=content.getvalue(), text=False), array.astype("f8"))
    assert "200 does not fit i8" in refusal(daemon, "i8:" + write("in.npy", content.getvalue()))


def test_bf16_is_saved_as_numpy_saves_it(daemon):
    array = np.array([1.5, -3e38, 0.1], ml_dtypes.bfloat16)
    np.save("in.npy", array)
    assert read(daemon, "in.npy").tobytes() == array.tobytes()
    assert daemon.ctl("eval", "x", "x=out.npy").stdout == "1.5\n-3e+38\n0.1\n"


def test_a_large_file_streams_with_a_progress_bar_on_a_terminal(daemon):
    array = np.asfortranarray(np.arange(3001 * 1500, dtype=">i4").reshape(3001, 1500))
    np.save("in.npy", array)
    screen, terminal = pty.openpty()
    options = {"capture_output": False, "stderr": terminal}
    assert_same(read(daemon, "f64:in.npy", **options), array.astype("f8"))
    shown = os.read(screen, 4096).decode()
    os.close(screen)
    os.close(terminal)
    assert "in.npy [" in shown and "out.npy [" in shown and "100%" in shown
    assert daemon.ctl("eval", "sum(x > 0)", "x=in.npy").stderr == ""


@pytest.mark.skipif("GPUOPS_SANITIZE" in os.environ, reason="a sanitizer needs more memory")
def test_a_file_larger_than_the_memory_of_the_client(daemon):
    large = np.lib.format.open_memmap("in.npy", "w+", np.uint8, (192 << 20,))
    large[-1] = 7
    large.flush()

    def limit():
        resource.setrlimit(resource.RLIMIT_DATA, (96 << 20, 96 << 20))

    assert daemon.ctl("eval", "sum(x)", "x=in.npy", preexec_fn=limit).stdout == "7\n"


@pytest.mark.skipif("GPUOPS_SANITIZE" in os.environ, reason="a sanitizer needs more memory")
def test_a_table_needs_little_more_memory_than_its_array_and_an_archive_none(daemon):
    def limit():
        resource.setrlimit(resource.RLIMIT_DATA, (48 << 20, 48 << 20))

    write("t.csv", "1\n" * (1 << 20))
    assert daemon.ctl("eval", "sum(x)", "x=t.csv", preexec_fn=limit).stdout == f"{1 << 20}\n"
    os.truncate(write("in.npz", b"PK\x03\x04"), 900 << 20)
    assert "whole .npz" in daemon.ctl("eval", "x", "x=in.npz", preexec_fn=limit, check=False).stderr


TABLE = [[1.5, -2], [1234.5, np.inf]]
SAME_TABLE = {
    "plain": "1.5,-2\n1234.5,inf\n",
    "windows": "\ufeffa,b\r\n1.5,-2\r\n1234.5,Inf",
    "old mac": "a,b\r1.5,-2\r1234.5,inf\r",
    "semicolons": "a;b\n1,5;-2\n1.234,5;inf\n",
    "semicolons with points": "1.5;-2\n1234.5;inf\n",
    "excel's hint": "sep=|\na|b\n1.5|-2\n1234.5|inf\n",
    "tabs": "a one\tb, two\n1,5\t\u22122\n1\u00a0234,5\tinf\n",
    "spaces": "   1.5   -2\n1.2345e3 \t +Infinity \n",
    "padding": "a, b\n1.5 , -2\n1234.5, inf\n",
    "quotes": '"a ""x""","b\nc"\n"1.5","-2"\n"1,234.5","inf"\n',
    "quoted decimal commas": '"1,5",-2\n"1234,5",inf\n',
    "empty rows": "\n\na,b\n\n1.5,-2\n,\n  \n1234.5,inf\n\n",
    "comments": '# made by "x; y\n1.5,-2 # first, second\n  # 7,7\n1234.5,inf\n',
    "title": "Sales 2024\n\na,b\n1.5,-2\n1234.5,inf\n",
    "title with a comma": "Sales, in euros\na,b\n1.5,-2\n1234.5,inf\n",
    "title with a number": "Run 7 again\na b\n1.5 -2\n1234.5 inf\n",
    "padded title": "Sales;;\n2024-03-01;;\n;;\na;b;\n1,5;-2;\n1234,5;inf;\n",
    "title without a header": "Sales\n1.5,-2\n1234.5,inf\n",
    "csv module on windows": "a,b\r\r\n1.5,-2\r\r\n1234.5,inf\r\r\n",
    "empty column": "a,,b\n1.5,,-2\n1234.5,,inf\n",
    "pandas": ",a,b\n0,1.5,-2\n1,1234.5,inf\n",
    "pandas, saved twice": ",Unnamed: 0,a,b\n0,0,1.5,-2\n1,1,1234.5,inf\n",
    "write.table": '"a" "b"\n"1" 1.5 -2\n"2" 1234.5 Inf\n',
    "write.table with decimal commas": '"a" "b"\n"1" 1,5 -2\n"2" 1234,5 Inf\n',
    "write.csv2": '"";"a";"b"\n"1";1,5;-2\n"2";1234,5;Inf\n',
    "old msvc": "1.5,-2\n1234.5,1.#INF00\n",
    "comments without a blank": "#made here\n####\n1.5,-2 #first\n#second\n1234.5,inf\n",
    "margin": ",a,b\n,1.5,-2\n,1234.5,inf\n",
}


@pytest.mark.parametrize("form", SAME_TABLE)
def test_forms_of_one_table(daemon, form):
    assert_same(read(daemon, write("t.csv", SAME_TABLE[form])), TABLE)


@pytest.mark.parametrize(
    ("text", "flags", "expected"),
    [
        ("1\n2\n", [], [1, 2]),
        ("1,2\n", [], [1, 2]),
        ("7\n", [], [7]),
        ("a,b\n1,2\n", [], [[1, 2]]),
        ("Report 2024\n\nx1\n1\n2.0\n", [], [1.0, 2.0]),
        ("1\n2\n", ["--ndmin", "2"], [[1], [2]]),
        ("1 2\n", ["--ndmin=2"], [[1, 2]]),
        ("TRUE\nfalse\n", [], [True, False]),
        ("9007199254740993\n", [], [9007199254740993]),
        ("18446744073709551615\n", [], np.array([2**64 - 1], "u8")),
        ("1,5\n2\n", ["--decimal", ","], [1.5, 2]),
        ("2023,2024\n1,2\n", ["--header", "yes"], [[1, 2]]),
        ("1:2\n3:4\n", ["--delimiter", ":"], [[1, 2], [3, 4]]),
        ("a,b\n,\n1,NA\n", ["--missing", "nan"], [[np.nan, np.nan], [1, np.nan]]),
        ("-nan(ind)\n1\n2\n", [], [np.nan, 1, 2]),
        ("Sales\n\nx\n1\n# note\n2\n\n", [], [1, 2]),
        ("x\r\r\n1\r\r\n2\r\r\n", [], [1, 2]),
        ("1\n  \n2\n", [], [1, 2]),
        ("\n1,2\n", [], [1, 2]),
        (",a\n0,1\n1,3\n", ["--row-names", "no"], [[0, 1], [1, 3]]),
        ("id,a\nx,1\ny,3\n", ["--row-names", "yes"], [1, 3]),
    ],
)
def test_shape_and_dtype_of_a_table(daemon, text, flags, expected):
    assert_same(read(daemon, "-", *flags, input=text), expected)


@pytest.mark.parametrize(
    ("text", "place", "remedy", "expected"),
    [
        ("1,2\n3,\n", "line 2, column 2", "--missing nan", [[1, 2], [3, np.nan]]),
        ("x\n#N/A\n2\n", "line 2, column 1", "--missing nan", [np.nan, 2]),
        ('x\n1\n""\n', "line 3, column 1", "--missing nan", [1, np.nan]),
        ('x\n""\n1\n', "line 2, column 1", "--missing nan", [np.nan, 1]),
        ("NA,NA\n1,2\n", "line 1, column 1", "--missing nan", [[np.nan, np.nan], [1, 2]]),
        ("x,2024\n1,2\n", "line 1, column 1", "--header yes", [[1, 2]]),
        ("sensor 1\n5\n", "line 1, column 1", "--header yes", [5]),
        ("a\tb\n1,234\t2\n", "line 2, column 1", "--decimal .", [[1234, 2]]),
        ("a;b\n1.234;2\n", "line 2, column 1", "--decimal ,", [[1234, 2]]),
        ("x\n\n1\n2\n", "line 2, column 1", "--missing nan", [np.nan, 1, 2]),
        ("1\r\n\r\n2\r\n\r\n", "line 2, column 1", "--missing nan", [1, np.nan, 2]),
        ("\n1\n2\n", "line 1, column 1", "--missing nan", [np.nan, 1, 2]),
        ("#WERT!\n2\n", "line 1, column 1", "--missing nan", [np.nan, 2]),
        ("a,b\nkg,m\n1,2\n", "line 2, column 1", "--header yes", [[1, 2]]),
        ("2023,2024\n1,2\n", "line 1, column 1", "--header yes", [[1, 2]]),
        ("0,1\n1.5,2\n", "line 1, column 1", "--header yes", [[1.5, 2]]),
        ("0,1\n1.5,2\n", "line 1, column 1", "--header no", [[0, 1], [1.5, 2]]),
        ("a b\n1 10 20\n2 30 40\n", "line 2, column 1", "--row-names yes", [[10, 20], [30, 40]]),
        ("Sales\n1;10\n2;30\n", "line 2, column 1", "--row-names no", [[1, 10], [2, 30]]),
        ('"1" 10 20\n"2" 30 40\n', "line 1, column 1", "--row-names yes", [[10, 20], [30, 40]]),
        (",a\n0.5,1\n1.5,3\n", "line 2, column 1", "--row-names yes", [1, 3]),
        (",a\nx,1\ny,3\nAll,4\n", "line 4, column 1", "--total-row yes", [1, 3]),
        (",a\nx,1\ny,3\nz,4\n", "line 4, column 1", "--total-row no", [1, 3, 4]),
        ("1,05\n2,25\n", "line 2, column 1", "--decimal ,", [1.05, 2.25]),
        ("price\n1,5\n2,25\n", "line 3, column 1", "--decimal ,", [1.5, 2.25]),
    ],
)
def test_an_ambiguous_table_names_the_place_and_the_option(daemon, text, place, remedy, expected):
    message = refusal(daemon, write("t.csv", text))
    assert place in message and remedy.split()[0] in message
    assert_same(read(daemon, "t.csv", *remedy.split()), expected)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("1,2\n3\n4,5\n", "line 2, column 2"),
        ("1\n2,3\n4,5\n", "line 2, column 2"),
        ("a,b\n1,2\n3,4,5\n", "line 3, column 3"),
        ("1,2\na,b\n3,4\n", "line 2, column 1"),
        ("a,b\nx,\n3,4\n", "line 2, column 1"),
        ("12kg\n13\n", "line 1, column 1"),
        ("1 2\n3\n4\n", "line 1, column 1"),
        ("1.5;2,5\n", "decimal mark"),
        ('1,2\n"3,4\n5,6\n', "line 2, column 1: the quote"),
        ("", "no data"),
        ("error: not found\n", "line 1, column 1: there is no data"),
        ("id,p\n1700000000123456789,0.5\n", "pick the columns apart"),
        ("1\n1e999\n", "does not fit f64"),
        ("1,2\n#3,4\n", "line 2, column 1"),
        ("1\n0x10\n", "line 2, column 1"),
        ("1\n99999999999999999999\n", "does not fit i64"),
        ("1,2\n".encode("utf-16"), "UTF-8"),
    ],
)
def test_a_damaged_row_is_never_dropped(daemon, text, cause):
    assert cause in refusal(daemon, write("t.csv", text))


def test_columns_by_name_or_index(daemon):
    assert "no data" in refusal(daemon, write("t.csv", "") + "[qty]")
    write("t.csv", 'Shop\nitem,unit price,qty\n"pen, red",1.5,4\nink,2,3\n')
    assert_same(read(daemon, "t.csv[QTY,unit price]"), [[4, 1.5], [3, 2]])
    assert_same(read(daemon, "u8:t.csv[-1]"), np.array([4, 3], "u1"))
    assert "item, unit price, qty" in refusal(daemon, "t.csv[cost]")
    assert "line 3, column 2" in refusal(daemon, "i32:t.csv[1]")
    write("t.csv", "item,qty\npen,lots\nink,3\n")
    assert "line 2, column 2" in refusal(daemon, "t.csv[qty]")
    write("t.csv", ",0,2024\n7,8,9\n")
    assert_same(read(daemon, "t.csv[0,2024]", "--header", "yes"), [[7, 9]])
    assert_same(read(daemon, write("t[1]", "5\n")), [5])


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("name", ["t.csv", "t.tsv"])
def test_text_reads_back_to_the_same_values(daemon, dtype, name):
    bits = np.random.default_rng(1).integers(0, 2 if dtype == "?" else 256, 4800, "u1")
    array = bits.view(dtype).reshape(-1, 3)
    np.save("in.npy", array)
    daemon.ctl("eval", "x", "x=in.npy", "-o", name)
    assert_same(read(daemon, f"{array.dtype.name}:{name}"), array)


def test_a_file_is_replaced_only_by_a_whole_result(daemon):
    def limit():
        resource.setrlimit(resource.RLIMIT_FSIZE, (16 << 20, 16 << 20))

    os.chmod(write("kept.npy", "old"), 0o640)
    os.symlink("kept.npy", "link.npy")
    for job, options in [("x +", {}), ("zeros(3000000)", {"preexec_fn": limit})]:
        assert daemon.ctl("eval", job, "-o", "link.npy", check=False, **options).returncode != 0
        assert sorted(os.listdir()) == ["kept.npy", "link.npy"]
        assert os.path.getsize("kept.npy") == len("old")
    daemon.ctl("eval", "arange(2)", "-o", "link.npy")
    assert_same(np.load("kept.npy"), [0, 1])
    assert os.stat("kept.npy").st_mode & 0o777 == 0o640


def test_several_files_are_replaced_together_or_not_at_all(daemon):
    os.mkdir("folder.npy")
    os.symlink("/dev/full", "full.npy")
    os.symlink(write("a.npy", "old"), "link.npy")
    before = sorted(os.listdir())
    for first, second, status in [
        ("a.npy", "folder.npy", 1),
        ("a.npy", "full.npy", 1),
        ("new.npy", "full.npy", 1),
        ("a.npy", "link.npy", 2),
        ("new.npy", "folder.npy/../new.npy", 2),
    ]:
        done = daemon.ctl("eval", "x, -x", "x=1,2", "-o", first, "-o", second, check=False)
        assert done.returncode == status and second in done.stderr
        assert sorted(os.listdir()) == before and os.path.getsize("a.npy") == len("old")
    daemon.ctl("eval", "x, -x", "x=1,2", "-o", "a.npy", "-o", "b.npy")
    assert [np.load(name).tolist() for name in ("a.npy", "b.npy")] == [[1, 2], [-1, -2]]
    assert sorted(os.listdir()) == sorted([*before, "b.npy"])


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can give a file away")
def test_a_replaced_file_keeps_its_owner(daemon):
    os.chown(write("a.npy", "old"), 1234, 5678)
    daemon.ctl("eval", "arange(2)", "-o", "a.npy")
    assert_same(np.load("a.npy"), [0, 1])
    assert (os.stat("a.npy").st_uid, os.stat("a.npy").st_gid) == (1234, 5678)
