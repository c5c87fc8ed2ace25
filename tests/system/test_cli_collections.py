"""gpuopsctl's verbs for collections, and the tables that upsert reads."""

import json

import numpy as np
import pytest

EXPECTED = [
    {"id": "007", "v": [0.5, 1.5], "note": "#1 of 12 # all", "year": 2001},
    {"id": "#x", "v": [2.0, -3.0], "note": "NA", "year": 2002},
]


@pytest.fixture
def ctl(daemon):
    daemon.ctl("create", "docs", "id:S4", "v:f32:2", "note:S16", "year:i16", "--no-sync")
    yield daemon.ctl
    daemon.ctl("rm", "docs")


@pytest.mark.parametrize(
    "table",
    [
        'id,v,note,year\n007,"[0.5,1.5]",#1 of 12 # all,2001\n#x,"[2, -3]",NA,2002\n',
        '\ufeff,year,note,v,id\r\n0,2001,#1 of 12 # all,"[ 0.5\n 1.5]",007\r\n'
        "1,2002,NA,[2. -3.],#x",
        "Exported id list\n\nid;v_1;v_0;note;year\n007;1,5;0,5;#1 of 12 # all;2001\n"
        "#x;-3;2;NA;2002",
        "id\tv1\tv2\tnote\tyear\tmore\n007\t.5\t1.5\t#1 of 12 # all\t2001\ta,b\n# remark\n"
        "#x\t2\t-3\tNA\t2002\t\n",
        "ID,V_0,V_1,Note,YEAR\n007,.5,1.5,#1 of 12 # all,2001\n#x,2,-3,NA,2002\n",
    ],
)
def test_tables_as_people_save_them(ctl, table):
    ctl("upsert", "docs", "-", input=table)
    assert json.loads(ctl("--json", "get", "docs", "007", "#x").stdout) == EXPECTED


@pytest.mark.parametrize(
    ("table", "words"),
    [
        ("a,[1 2],n,1\n", 'no header with the key column "id"'),
        ("id,v,note\na,[1 2],n\n", 'no column "year"'),
        ("id,v,note,year,year\na,[1 2],n,1,2\n", "several columns"),
        ("id,v0,v1,v2,note,year\na,1,2,3,n,1\n", "has 3 of that form"),
        ("id,v0,v2,note,year\na,1,2,n,1\n", "numbered in turn"),
        ("id,v,note,year\na,[1,2],n,1\n", "line 2, column 5"),
        ("id,v,note,year\na,[1 2 3],n,1\n", "has 3 numbers"),
        ("id,v,note,year\na,[1 ... 2],n,1\n", "not a number"),
        ("id,v,note,year\na,[1 2],n,1\nlonger,[1 2],n,1\n", "line 3, column 1: the text has 6"),
        ("id,v,note,year\na,[1 2],n,1\nSum,[1 2],n,1\n", "may be the total"),
        ("id,v,note,year\n,[1 2],n,1\n", "key is empty"),
        ("id,v,note,year\na,[1 2],n,70000\n", "does not fit i16"),
        ("id,v,note,year\na,[1 2],n,\n", "missing"),
        ("id,v,note,year\na,[1 2],n,soon\n", "not a number: mend it\n"),
        ("id,v,note,year\n'-5,[1 2],n,1\n", "--escaped yes"),
        ("id,v,note,year\na,[1 2],caf\xe9,1\n", "not UTF-8"),
    ],
)
def test_a_bad_table_changes_nothing(ctl, table, words):
    done = ctl("upsert", "docs", "-", input=table, encoding="latin-1", check=False)
    assert done.returncode == 1 and words in done.stderr
    assert json.loads(ctl("--json", "ls").stdout)[0]["shape"] == [0]


def test_records_are_printed_as_text(ctl):
    ctl("upsert", "docs", "-", input='id,v,note,year\na,[1 0],=1+1,1\nb,[0 1]," x,""y""",2\n')
    printed = ctl("search", "docs", "-", "-k", 3, "--select", "note", input="2,1\n1,3\n").stdout
    assert printed.splitlines() == [
        "score,id,note,query",
        "2.0,a,'=1+1,0",
        '1.0,b," x,""y""",0',
        '3.0,b," x,""y""",1',
        "1.0,a,'=1+1,1",
    ]
    assert ctl("delete", "docs", "a", "c").stdout == "1\n"
    assert ctl("bench", "records", "docs", "--duration", 0.01, "--warmup", 0).returncode == 0
    assert "no record 'a'" in ctl("get", "docs", "a", check=False).stderr
    assert ctl("create", "other", "id:text", check=False).returncode == 2


@pytest.mark.parametrize(
    ("table", "found"),
    [
        ("note\n007\nNew York\nnowhere\n", ["a", "b"]),
        ('\ufeffrank;Note\r\n1;"New York"\r\n2;7\r\n', ["b", "c"]),
        ("note\nNew\n", []),
    ],
)
def test_a_list_of_texts_comes_from_a_file(ctl, tmp_path, table, found):
    records = "id,v,note,year\na,[3 0],007,1\nb,[2 0],New York,2\nc,[1 0],7,3\n"
    ctl("upsert", "docs", "-", input=records)
    (path := tmp_path / "allowed.csv").write_text(table, encoding="utf-8", newline="")
    search = ("--json", "search", "docs", "1,0", "-k", 3, "--where", "isin(note, mine)")
    for width in (8, 40):
        hits = json.loads(ctl(*search, f"mine=S{width}:{path}[note]").stdout)
        assert [hit["id"] for hit in hits] == found


@pytest.mark.parametrize(
    ("spec", "words"),
    [
        ("S4:-", "S36:allowed.csv[id]"),
        ("S0:-[id]", "1 to 65536 bytes"),
        ("S99999999999999999999:-[id]", "1 to 65536 bytes"),
        ("S4:-[other]", 'no header with the key column "other"'),
        ("S4:-[id]", "line 3, column 1: the text has 6"),
    ],
)
def test_a_bad_list_of_texts(ctl, spec, words):
    search = ("search", "docs", "1,0", "-k", 3, "--where", "isin(id, mine)", f"mine={spec}")
    done = ctl(*search, input="id\na\nlonger\n", check=False)
    assert done.returncode and words in done.stderr


def test_printed_records_are_read_back_unchanged(ctl):
    notes = {"-5": "+1 555", "'-5": "'=' assigns", "'a": "@home"}
    table = "id,v,note,year\n" + "".join(f"{key},[1 0],{note},1\n" for key, note in notes.items())
    ctl("upsert", "docs", "-", "--escaped", "no", input=table)
    printed = ctl("get", "docs", "--", *notes).stdout
    assert ctl("delete", "docs", "--", *notes).stdout == "3\n"
    ctl("upsert", "docs", "-", "--escaped", "yes", input=printed)
    records = json.loads(ctl("--json", "get", "docs", "--", *notes).stdout)
    assert {record["id"]: record["note"] for record in records} == notes
    search = ("--json", "search", "docs", "1,0", "-k", 3, "--where", "isin(id, mine)")
    hits = json.loads(ctl(*search, "mine=S4:-[id]", "--escaped", "yes", input=printed).stdout)
    assert {hit["id"] for hit in hits} == set(notes)


def test_keys_that_a_spreadsheet_rounded_are_refused(daemon):
    daemon.ctl("create", "orders", "id:i64", "n:i32", "N:i32", "--temporary")
    table = "id,n,N\n1.23457E+15,1,1\n1.23457E+15,2,2\n"
    assert "lost digits" in daemon.ctl("upsert", "orders", "-", input=table, check=False).stderr
    daemon.ctl("upsert", "orders", "-", input="id,N,n\n1e+05,1,2\n")  # as R writes 100000
    assert daemon.ctl("get", "orders", 100000).stdout == "id,n,N\n100000,2,1\n"
    lacking = daemon.ctl("upsert", "orders", "-", input="id,n\n1,1\n", check=False)
    assert 'no column "N"' in lacking.stderr
    daemon.ctl("rm", "orders")


def test_json_stays_valid_for_text_that_is_not_utf8(daemon, ctl):
    with daemon.connect() as gpu:
        note = gpu.device(np.frombuffer(b"caf\xe9".ljust(16, b"\0"), np.uint8))
        gpu.collection("docs").upsert(id="a", v=[1, 2], note=note, year=1)
    assert json.loads(ctl("--json", "get", "docs", "a").stdout)[0]["note"] == "caf?"
