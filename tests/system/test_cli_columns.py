"""A table's columns by name, its groups, and output for spreadsheets."""

import csv
import io
import json
import re

import pytest

SALES = "region,item,amount\nWest,pen,5\nEast,ink,12.5\nWest,ink,7\n"
REPORT = ("bincount(group, t['amount'])", "t=-", "--by", "region")


def results(daemon, table, *words):
    return json.loads(daemon.ctl("--json", "eval", *words, input=table).stdout)


@pytest.mark.parametrize(
    ("table", "expression", "expected"),
    [
        (SALES, 'sum(t["amount"] * (t["item"] == "ink"))', [19.5]),
        (SALES, "t['amount'][('West' != t [ 'region' ])]  # t", [12.5]),
        (SALES, 't__amount__ = 2; t["amount"] * t__amount__', [10, 25, 14]),
        ('a b,a_b,"c,""d"""\n1,2,4\n', r't["a b"] + t["a_b"] + t["c,\"d\""]', [7]),
        ("name,1,0\na,5,6\nb,7,9\n", 't["0"]', [6, 9]),
        ("größe,n\n1,x\n2,y\n", 't["größe"]', [1, 2]),
        ("#id,n\n1,5\n2,7\n", 't["id"] * t["n"]', [5, 14]),
        ("#id,n\nA,5\nB,7\n", 't["#id"] == "B"', [0, 1]),
        ("# made today\n# x y\n1 2\n3 4\n", 't["y"]', [2, 4]),
        ("tag;who\n#red;al\nblue;bo\n", 't["tag"] == "#red"', [1, 0]),
        ("a,p\nx,12%\ny,-0.7 %\nz,0\n", 't["p"]', [0.12, -0.007, 0]),
        ('a,p\nx,$5\ny,"-$1,200.50"\nz,($3)\n', 't["p"]', [5, -1200.5, -3]),
        ("a;p\nx;1.200,50\u00a0€\ny;-3 €\n", 't["p"]', [1200.5, -3]),
        (',a,v\n0,x,"[0.5,1.5]"\n1,y,"[2, -3]"\n', 't["v"][:, 1]', [1.5, -3]),
        ('a,v\nx,[0.5 1.5 2.5]\ny,"[1. 2.\n 3.]"\n', 'sum(t["v"], axis=1)', [4.5, 6]),
        (',v\n0,"[1,2]"\n1,"[3,4]"\n', "t[1]", [3, 4]),
    ],
)
def test_columns_by_name(daemon, table, expression, expected):
    assert results(daemon, table, expression, "t=-")[0]["data"] == expected


def test_each_column_has_its_own_dtype(daemon):
    table, expression = "id,p,ok\n1700000000123456789,0.5,true\n", 't["id"], t["p"], t["ok"]'
    found = results(daemon, table, expression, "t=-")
    assert [each["dtype"] for each in found] == ["i64", "f64", "bool"]
    assert found[0]["data"] == [1700000000123456789]
    assert {each["dtype"] for each in results(daemon, table, expression, "t=f32:-")} == {"f32"}


def test_picked_names_with_commas_and_brackets(daemon, tmp_path):
    (path := tmp_path / "a[1].csv").write_text('"price, net",mass [kg],0\n1,2,3\n4,5,6\n')
    found = results(daemon, "", "t", f"t={path}[mass [kg],\"price, net\",'0',0]")
    assert found[0]["data"] == [2, 1, 3, 1, 5, 4, 6, 4]
    assert results(daemon, "#id,n\n1,5\n2,7\n", "t", "t=-[n]")[0]["data"] == [5, 7]


@pytest.mark.parametrize(
    ("table", "words", "message"),
    [
        (SALES, ['sum(t["region"])'], "line 2, column 1.*--by"),
        (SALES, ['t["amout"]'], "region, item, amount"),
        (SALES, ['t["region"] == "west"'], '"East", "West"'),
        (SALES, ['t = t[t["amount"] > 5]; t["amount"]'], "used whole or assigned"),
        (SALES, ['(t["item"] == "ink") + t["amount"][:2]'], "column 22: add"),
        (SALES, ['bincount(t["amount"])', "--by", "item"], "does not read"),
        (SALES, ["sort(bincount(group))", "--by", "item"], "labels"),
        (SALES, ["bincount(group[1:2])", "--by", "item"], "minlength=group_count"),
        (SALES + "Total,,24.5\n", ["bincount(group)", "--by", "region"], "--total-row"),
        (SALES, ['t["amount"]', "--output-header", "a,b"], "1 here, not 2"),
        (SALES, ['t["amount"], 1', "--output-header", "a,b"], "3 and 1 rows"),
        (SALES, ["1", "--output-decimal", ",", "--output-delimiter", ","], "occurs in numbers"),
        ("p\n$5\n€5\n", ["t"], "line 3.*same unit"),
        ("5%,95%\n1,2\n", ["t"], "--header yes"),
        ("p\n1$2\n", ["t"], "not a number"),
        ('v\n"[1,2]"\n"[3]"\n', ["t"], "line 3.*1 numbers"),
        ('v\n"[1,2]"\n"[3 ... 4]"\n', ["t"], "not a number"),
    ],
)
def test_refusals(daemon, table, words, message):
    done = daemon.ctl("eval", words[0], "t=-", *words[1:], input=table, check=False)
    assert done.returncode in (1, 2) and not done.stdout
    assert re.search(message, done.stderr), done.stderr


def test_groups_have_their_labels(daemon, tmp_path):
    assert daemon.ctl("eval", *REPORT, input=SALES).stdout == "East,12.5\nWest,12.0\n"
    assert results(daemon, SALES, *REPORT)[0]["labels"] == ["East", "West"]
    table = "month,n\n10,1\n9,2\n10,4\n"
    words = ('bincount(group, t["n"] * (t["month"] > 9)), bincount(group)', "t=-", "--by", "month")
    daemon.ctl("eval", *words, "--output-header", "n,rows", "-o", tmp_path / "a.tsv", input=table)
    assert (tmp_path / "a.tsv").read_text() == "month\tn\trows\n9\t0.0\t1\n10\t5.0\t2\n"


def test_labels_that_may_be_one(daemon):
    table = "region,amount\nZürich,1\nZÜRICH.,2\nBern,4\nZÜRICH.,8\n"
    doubt = daemon.ctl("eval", *REPORT, input=table, check=False)
    assert doubt.returncode == 1 and re.search("line 3.*--merge-labels", doubt.stderr)
    assert results(daemon, table, *REPORT, "--merge-labels", "yes")[0]["data"] == [4, 11]
    assert results(daemon, table, *REPORT, "--merge-labels", "no")[0]["data"] == [4, 10, 1]


def test_text_stays_text_in_a_spreadsheet(daemon):
    table = 'region,amount\n=1+1,1\n@x,2\n"a|""b""\nc",4\n'
    words = ("--output-header", '"-a,b"', "--output-delimiter", "|")
    printed = daemon.ctl("eval", *REPORT, *words, input=table).stdout
    assert list(csv.reader(io.StringIO(printed), delimiter="|")) == [
        ["region", "'-a,b"],
        ["'=1+1", "1.0"],
        ["'@x", "2.0"],
        ['a|"b"\nc', "4.0"],
    ]


def test_output_in_the_dialect_of_the_input(daemon):
    table = "a;b\n1,5;-2,25\n3,0;4,0\n"
    words = ("--output-header", "a,b", "--output-decimal", ",")
    assert daemon.ctl("eval", "t", "t=-", *words, input=table).stdout == table
    assert daemon.ctl("eval", "eye(2, dtype=i8)", "--output-delimiter", "tab").stdout == (
        "1\t0\n0\t1\n"
    )


def test_a_table_longer_than_a_piece(daemon):
    expression = "n = arange(2200); n, broadcast_to(i8(n % 7)[:, None], (2200, 1000))"
    printed = daemon.ctl("eval", expression, "--output-header", "n" + ",x" * 1000).stdout
    assert printed.splitlines()[1:] == [f"{n}" + f",{n % 7}" * 1000 for n in range(2200)]


def test_a_search_filters_by_a_label(daemon):
    daemon.ctl("put", "scores", "f32:-", "--ndmin", "2", input="3\n1\n2\n")
    words = ("scores", "1,", "-k", "1", "--where", 't["item"] == "ink"', "t=-")
    assert daemon.ctl("search", *words, input=SALES).stdout == "2.0\n\n2\n"
    daemon.ctl("rm", "scores")
