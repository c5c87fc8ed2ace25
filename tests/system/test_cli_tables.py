"""Tables as other programs write them give the clean table's values, or an error with a remedy."""

import csv
import io
import json
import re

import numpy as np
import pytest

LABELS = [
    ["pen", "ink", "nib"],
    ["#1001", "#1002", "R-17"],
    ["#WERT!", "#red", "#N/A"],
    ['"Big" Al', "Bea", '"Cy"'],
    ['5" nail', 'say "hi" now', '6"'],
    ["a, b", "c; d", "e|f"],
    ["two\nlines", "x\ty", " padded "],
    ["", "NA", "Zürich"],
    ["Unit 5 #3", "C:\\dir", "it's"],
    ["2024-03-01", "2024-03-02", "2024-03-03"],
]
QUANTITIES = [50, 70, -20]
PRICES = [1.5, 1234.25, 1e-07]
CLEAN = [list(row) for row in zip(QUANTITIES, PRICES, strict=True)]


def run(daemon, text, columns="", *flags):
    arguments = ["--json", "eval", "x", f"x=-{columns}", *flags]
    return daemon.ctl(*arguments, input=text.encode(), text=False, check=False)


def values(daemon, text, columns="", *flags):
    done = run(daemon, text, columns, *flags)
    assert (done.returncode, done.stderr) == (0, b""), text
    [result] = json.loads(done.stdout)
    return np.reshape(result["data"], result["shape"]).tolist()


def refusal(daemon, text, columns=""):
    done = run(daemon, text, columns)
    assert (done.returncode, done.stdout) == (1, b""), text
    return done.stderr.decode()


def by_csv_module(rows, **options):
    text = io.StringIO()
    csv.writer(text, **options).writerows(rows)
    return text.getvalue()


def by_r(header, rows, names, *, sep):
    """write.table, or for a comma write.csv: text and row names are quoted, and numbers are not."""
    escaped = '""' if sep == "," else '\\"'
    lines = [[""] * (sep == ",") + header, *([n, *row] for n, row in zip(names, rows, strict=True))]
    return "".join(
        sep.join(
            '"' + c.replace('"', escaped) + '"' if isinstance(c, str) else str(c) for c in line
        )
        + "\n"
        for line in lines
    )


@pytest.mark.parametrize("labels", LABELS, ids=lambda labels: labels[0])
def test_pandas(daemon, labels):
    pandas = pytest.importorskip("pandas")
    frame = pandas.DataFrame({"item": labels, "qty": QUANTITIES, "price": PRICES})
    for text in (frame.to_csv(), frame.to_csv(index=False), frame.to_csv(sep="\t")):
        assert values(daemon, text, "[qty,price]") == CLEAN
    assert values(daemon, frame[["qty", "price"]].set_axis(labels).to_csv()) == CLEAN


def test_the_index_of_pandas_is_not_data(daemon):
    pandas = pytest.importorskip("pandas")
    frame = pandas.DataFrame({"qty": QUANTITIES, "price": PRICES})
    for same in (
        frame,
        pandas.DataFrame(CLEAN),
        frame.set_axis([7, 3, 11]),
        frame.set_axis(pandas.date_range("2024-03-01", periods=3)),
        frame.set_axis(pandas.MultiIndex.from_tuples([(1, "a"), (1, "b"), (2, "a")])),
    ):
        assert values(daemon, same.to_csv()) == CLEAN
    assert values(daemon, pandas.Series(QUANTITIES).to_csv()) == QUANTITIES
    assert values(daemon, frame.to_csv(), "[0,1]") == [[0, 50], [1, 70], [2, -20]]
    frame.loc["Summe"] = frame.sum()
    assert re.search("line 5.*--total-row", refusal(daemon, frame.to_csv()))
    frame.loc["Summe"] = np.nan
    assert re.search("line 5.*--missing", refusal(daemon, frame.to_csv()))


@pytest.mark.parametrize("labels", LABELS, ids=lambda labels: labels[0])
def test_the_csv_module(daemon, labels):
    rows = [["item", "qty", "price"], *zip(labels, QUANTITIES, PRICES, strict=True)]
    for options in (
        {},
        {"dialect": "excel-tab"},
        {"dialect": "unix"},
        {"quoting": csv.QUOTE_NONNUMERIC},
    ):
        assert values(daemon, by_csv_module(rows, **options), "[qty,price]") == CLEAN
    assert values(daemon, by_csv_module(row[::-1] for row in rows), "[qty,price]") == CLEAN


@pytest.mark.parametrize("sep", [" ", "\t", ","])
@pytest.mark.parametrize("labels", LABELS, ids=lambda labels: labels[0])
def test_r(daemon, labels, sep):
    rows = [[label, *row] for label, row in zip(labels, CLEAN, strict=True)]
    text = by_r(["item", "qty", "price"], rows, "123", sep=sep)
    assert values(daemon, text, "[qty,price]") == CLEAN
    assert values(daemon, by_r(["qty", "price"], CLEAN, labels, sep=sep)) == CLEAN


@pytest.mark.parametrize("sep", [" ", "\t", ","])
def test_the_row_numbers_of_r_are_not_data(daemon, sep):
    assert values(daemon, by_r(["a", "b"], CLEAN, "123", sep=sep)) == CLEAN
    assert values(daemon, by_r(["x"], [[100], [200]], "12", sep=sep)) == [100, 200]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ('who,n\n"Big" Al,1\nBea,2\n"Cy",17\n', [1, 2, 17]),
        ('what,n\n5" nail,1\nnut,2\n6" nail,17\n', [1, 2, 17]),
        ("#,n\n1,5\n2,7\n", [5, 7]),
        ("# of items, by shop\nitem,n\npen,5\n# checked\nink,7\n", [5, 7]),
        ("id,who,n\n1,Al,50\n2,Bea,20\n3,Cy,11\n", [50, 20, 11]),
        ("who,n\nAl,0\nBea,0\n", [0, 0]),
        ("firm,n\nShell,1\nTotalEnergies,5\n", [1, 5]),
    ],
)
def test_rows_that_only_look_special_are_data(daemon, text, expected):
    assert values(daemon, text, "[n]") == expected


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('who,n\n"Big Al,1\nBea,2\n"Cy",17\n', "line 2.*remove it"),
        ('who,n\nAl,1\n",2\n",17\n', "line 3.*stray"),
        ("n\n2023;2024\n1;2\n", "line 2.*--row-names"),
        ("who,n\nAl,1\n# 2,2\nCy,17\n", "line 3.*comment or a row"),
        ("item,n\npen,4\nink,2\nTotal,6\n", "line 4.*--total-row"),
        ("item,n\npen,4\nink,2\n合計,6\n", "line 4.*--total-row"),
        ("item,n\npen,4\nink,2\n,6\n", "line 4.*--total-row"),
        ("item;n\npen;33,33\nink;33,33\nnib;33,33\n\nGesamt;100,00\n", "line 6.*--total-row"),
        ("item,a,b,n\npen,1,2,4\nink,3,4,2\nAlle,4,6,3\n", "line 4.*--total-row"),
        ("item,n\npen,4\nSubtotal,4\nink,2\nGrand total,6\n", "line 5.*--total-row"),
        ("item,n\nTotal,6\npen,4\nink,2\n", "line 2.*remove such rows"),
        ("item,n\npen,4\nink,2\nTotal,6\nAverage,3\n", "line 4.*remove such rows"),
        ("item,n\npen,4\nink,2\nWest Total,6\nnib,1\n", "line 4.*remove such rows"),
    ],
)
def test_rows_in_doubt_are_errors(daemon, text, message):
    assert re.search(message, refusal(daemon, text, "[n]"))


def test_subtotals_are_in_doubt_even_without_the_last_total(daemon):
    text = "item,n\npen,4\nink,2\nSubtotal,6\nnib,1\nSubtotal,1\nTotal,7\n"
    assert b"line 4" in run(daemon, text, "[n]", "--total-row=yes").stderr
    assert values(daemon, text, "[n]", "--total-row=no") == [4, 2, 6, 1, 1, 7]
    assert values(daemon, "film,n\nUp,4\nTotal Recall,5\nJaws,2\n", "[n]") == [4, 5, 2]


def test_a_total_row_that_is_left_out_may_have_any_form(daemon):
    assert values(daemon, "item,n\npen,4\nink,2\nTotal: 6\n\n", "[n]", "--total-row=yes") == [4, 2]


def test_what_follows_the_first_rows_is_checked_too(daemon):
    text = "item,n\n" + "pen,1\n" * 1000
    assert re.search("line 1002.*--total-row", refusal(daemon, text + "Summe,1000\n", "[n]"))
    assert re.search("line 1002.*3 cells", refusal(daemon, text + "ink,1,2\n", "[n]"))
    assert re.search("line 1002.*quote", refusal(daemon, text + '"ink,1\n', "[n]"))
