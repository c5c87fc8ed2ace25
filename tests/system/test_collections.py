"""Collections: records, text, filters, expressions, sharing, and what they refuse."""

import itertools
import pickle
import signal

import gpuops
import numpy as np
import pytest
from gpuops import Status
from gpuops._errors import job_options
from harness import wait_until
from test_between_users import ALICE, BOB, acting_as
from wire import Wire

COLUMNS = {"id": "S12", "vector": ("f32", 2), "lang": "S4", "year": "i16"}


@pytest.fixture
def gpu(daemon):
    with daemon.connect() as connection:
        yield connection
        for listed in connection.ls():
            connection.remove(listed["name"])


@pytest.fixture
def docs(gpu):
    """Live: a, é and a-long-key-c. Dead: a first a, and gone, which would win every search."""
    made = gpu.collection("docs", key="id", columns=COLUMNS, sync=False)
    made.upsert(
        id=["a", "gone", "é", "a-long-key-c", "a"],
        vector=[[50, 50], [90, 90], [0, 2], [3, 4], [1, 0]],
        lang=["xx", "en", "fr", "en", "en"],
        year=[1, 2, 2001, 2002, 2000],
    )
    assert made.delete(["gone", "never", "gone"]) == 1
    return made


def refusal(status, words, call, *args, **options):
    with pytest.raises(gpuops.Error, match=words) as caught:
        call(*args, **options)
    assert caught.value.status == status


def test_records_are_got_by_key(gpu, docs):
    assert len(docs) == 3
    got = docs.get(["é", "a", "é"])
    assert {name: values.tolist() for name, values in got.items()} == {
        "id": ["é", "a", "é"],
        "vector": [[0, 2], [1, 0], [0, 2]],
        "lang": ["fr", "en", "fr"],
        "year": [2001, 2000, 2001],
    }
    assert type(got["id"][0]) is str and got["year"].dtype == np.int16
    refusal(Status.NOT_FOUND, "no record 'gone'", docs.get, ["a", "gone"])
    assert docs.get(["gone", "a"], ["year"], missing_ok=True)["id"].tolist() == ["a"]
    assert docs.get([])["vector"].shape == (0, 2)
    docs.upsert(id="gone", vector=[7, 7], lang="", year=5)
    docs.upsert(id=[], vector=[], lang=[], year=[])
    assert pickle.loads(pickle.dumps(docs)).get("gone")["lang"].tolist() == [""]
    (listed,) = gpu.ls()
    assert (listed["name"], listed["kind"], listed["shape"]) == ("docs", "collection", [4])


def test_opening(gpu, docs):
    assert gpu.collection("docs").columns == COLUMNS
    assert len(gpu.collection("docs", "id", dict(reversed(COLUMNS.items())))) == 3
    for key, columns, words in [
        ("id", {**COLUMNS, "year": "i32"}, "'year' is i16, not i32"),
        ("id", {**COLUMNS, "lang": ("uint8", 4)}, "'lang' is S4"),
        ("id", {**COLUMNS, "more": "f32"}, "no column 'more'"),
        ("id", {"id": "S12"}, "4 columns"),
        ("year", COLUMNS, "its key is 'id'"),
    ]:
        refusal(Status.EXISTS, words, gpu.collection, "docs", key, columns)
    refusal(Status.EXISTS, "not temporary", gpu.collection, "docs", "id", COLUMNS, temporary=True)
    refusal(Status.NOT_FOUND, "new", gpu.collection, "new")
    for columns, words in [
        ({"id": "f32"}, "integer or text"),
        ({"id": "i64", "score": "f32"}, "means something else"),
        ({"id": "i64", "a-b": "f32"}, "needs a name"),
        ({"id": "i64", "v": ("f32", 0)}, "hold nothing"),
        ({"key": "i64"}, "one of the columns"),
    ]:
        refusal(Status.INVALID, words, gpu.collection, "new", "id", columns)
    refusal(Status.LIMIT, "1024 bytes", gpu.collection, "new", "id", {"id": "S1025"})
    gpu.put("plain", [1])
    refusal(Status.INVALID, "not a collection", gpu.collection, "plain", "id", COLUMNS)


def test_the_most_columns_and_the_longest_name(gpu):
    names = [f"c{number}" for number in range(32)]
    wide = gpu.collection("n" * 64, "c0", dict.fromkeys(names, "i16"), sync=False)
    for shift in 0, 1:
        wide.upsert({name: np.arange(2000) + shift * int(name[1:]) for name in names})
    assert [values[0] for values in wide.get(5).values()] == list(range(5, 37))
    refusal(Status.LIMIT, "32", gpu.collection, "x", "c0", dict.fromkeys([*names, "x"], "i16"))


def test_a_refused_change_changes_nothing(gpu, docs):
    good = {"id": ["a", "b"], "vector": np.ones((2, 2)), "lang": ["en", "de"], "year": [1, 2]}
    for change, words in [
        ({"year": [1, 70000]}, "'year' holds i16"),
        ({"year": [1]}, "'year' 1"),
        ({"lang": ["en", "ééé"]}, "at most 4 bytes"),
        ({"lang": ["en", "a\0"]}, "null"),
        ({"lang": ["en", 5]}, "holds text"),
        ({"vector": np.ones((2, 3))}, "'vector' has shape"),
        ({"other": [1, 2]}, "no column 'other'"),
    ]:
        refusal(Status.INVALID, words, docs.upsert, good | change)
    refusal(Status.INVALID, "no values for the column 'vector'", docs.upsert, id="a")
    for call in (
        lambda: gpu.put("docs", [1]),
        lambda: gpu.append({"docs": [1]}),
        lambda: gpu.set("docs", [0], [1]),
        lambda: gpu.get("docs"),
        lambda: gpu.eval("c + 1", c=docs),
        lambda: gpu.eval("x", x=[1], out=docs),
    ):
        refusal(Status.INVALID, "collection", call)
    refusal(Status.INVALID, "not a name", gpu.remove, "docs:0")
    assert len(docs) == 3 and docs.get("a")["year"].tolist() == [2000]


def test_integer_keys_keep_their_values(gpu):
    small = gpu.collection("small", "id", {"id": "int8", "v": ("f16", 1)}, sync=False)
    small.upsert(id=[-1, 127, 0], v=[[3], [2], [1]])
    assert small.delete([255, 383, -257]) == small.delete([2**64 - 1]) == 0
    assert small.search("v", [1], 5)["id"].tolist() == [-1, 127, 0]
    refusal(Status.INVALID, "not f64", small.delete, [0.5])
    refusal(Status.NOT_FOUND, "no record -5", small.get, -5)
    assert small.delete(np.int32([-1, 0])) == 2


@pytest.mark.parametrize(
    ("where", "variables", "expected"),
    [
        (None, {}, "cae"),
        ("lang == l", {"l": "en"}, "ca"),
        ("'fr' != lang", {}, "ca"),
        ("lang == l", {"l": "english"}, ""),
        ("lang == l", {"l": "e"}, ""),
        ("id == 'a-long-key-c'", {}, "c"),
        ("id == 'a-long-key-cc'", {}, ""),
        ("(lang == l) & isin(id, mine)", {"l": "en", "mine": {"a", "é", "gone"}}, "a"),
        ("isin(id, ['a-long-key-c', 'a-long-key-d', 'é'])", {}, "ce"),
        ("isin(id, mine)", {"mine": ["a-long-key-d", "a-long-key-c and more"]}, ""),
        ("isin(id, mine)", {"mine": []}, ""),
        ("recent = year > y; recent & (vector[:, 0] < 2)", {"y": 2000}, "e"),
        ("norm(vector, axis=1) > 1.5", {}, "ce"),
        ("isin(year - 2000, few)", {"few": np.uint8([1, 2])}, "ce"),
        ("known[year % 3]", {"known": [True, False, True]}, "ae"),
        # The dead rows' years would make these fail.
        ("known[year - 2000]", {"known": [True, False, True]}, "ca"),
        ("any(take(known, year - 2000, 0), axis=1)", {"known": np.eye(3)[:, :2] > 0}, "ae"),
        ("2 ** (year - 2000) > 1", {}, "ce"),
    ],
)
def test_filters(docs, where, variables, expected):
    keys = {"a": "a", "c": "a-long-key-c", "e": "é"}
    for select in [], ["year"]:
        hits = docs.search("vector", [3, 1], 9, where=where, variables=variables, select=select)
        assert hits["id"].tolist() == [keys[letter] for letter in expected]


def test_what_a_filter_may_not_do(docs):
    for where, words in [
        ("year > mean(year)", "one record at a time"),
        ("cumsum(year) > 5", "one record at a time"),
        ("year[::-1] > 5", "one record at a time"),
        ("isin(5, year)", "one record at a time"),
        ("year > norm(vector, axis=0)[0]", "one record at a time"),
        ("lang < 'f'", "only be compared"),
        ("lang == 5", "compared with text"),
        ("yaer > 5", "no column 'yaer'"),
    ]:
        refusal(Status.INVALID, words, docs.search, "vector", [1, 1], 1, where=where)
    refusal(Status.INVALID, "read 'l'", docs.search, "vector", [1, 1], 1, variables={"l": "en"})
    for where, variables, words in [
        ("year == year", {"year": 2000}, "both a column and a variable"),
        ("year == y", {"y": "7"}, "column of numbers"),
        ("isin(year, y)", {"y": ["2000"]}, "column of numbers"),
    ]:
        refusal(
            Status.INVALID,
            words,
            docs.search,
            "vector",
            [1, 1],
            1,
            "l2",
            where,
            variables=variables,
        )
    refusal(Status.INVALID, "cannot be searched", docs.search, "lang", [1, 1, 1, 1], 1)


@pytest.mark.parametrize(
    ("where", "variables"),
    [
        ("year == y", {"y": [2000] * 5}),
        ("maximum(y, year) > 0", {"y": [2000] * 5}),
        ("y > 0", {"y": [2000] * 5}),
        ("year == [1, 2, 3, 4, 5]", {}),
        ("id == t", {"t": ["a"] * 5}),
    ],
)
def test_a_list_is_not_matched_with_the_records_by_position(docs, where, variables):
    """Not even one that happens to have an item for each stored row."""
    refusal(
        Status.INVALID, "isin", docs.search, "vector", [1, 0], 5, where=where, variables=variables
    )


def test_a_column_cannot_be_taken_for_a_variable_of_the_search(gpu):
    own = gpu.collection("own", "id", {"id": "i32", "v": ("f32", 1), "search_mask": "i32"})
    own.upsert(id=[1, 2], v=[[1], [2]], search_mask=[0, 1])
    assert own.search("v", [1], 2, where="search_mask == 1")["id"].tolist() == [2]
    refusal(Status.INVALID, "something else", gpu.collection, "c", "__mask", {"__mask": "i32"})


def test_keys_that_were_found_can_filter_the_next_search(docs):
    def among(keys):
        return docs.search("vector", [1, 0], 5, where="isin(id, k)", variables={"k": keys})["id"]

    assert among(among({"a": 1}.keys())).tolist() == ["a"]
    assert among(among(["nobody"])).tolist() == among(np.array([], str)).tolist() == []
    assert docs.shape == (3,)


def test_search_gives_selected_columns(gpu, docs):
    first, second = docs.search("vector", [[0, 2], [3, 4]], 2, "l2", select=["lang", "vector"])
    assert first["lang"].tolist() == ["fr", "en"] and first["vector"].tolist() == [[0, 2], [1, 0]]
    assert second["id"].tolist() == ["a-long-key-c", "é"] and second["score"][0] == 0
    assert docs.search("vector", [-1, -1], 1, bias="year")["score"].tolist() == [1999]
    assert docs.search("vector", [-1], 1, columns=1)["id"].tolist() == ["é"]
    empty = gpu.collection("empty", "id", COLUMNS | {"seen": "bool"}, sync=False)
    hits = empty.search("vector", [1, 1], 3, where="lang == 'en'", select=["seen"])
    assert [len(values) for values in hits.values()] == [0, 0, 0]


def test_search_of_bytes_and_bits_and_with_a_filter_for_each_query(gpu):
    columns = {"id": "i64", "bytes": ("int8", 2), "bits": ("uint8", 2), "tenant": "i32"}
    docs = gpu.collection("docs", "id", columns, sync=False)
    docs.upsert(
        id=[10, 20, 30, 40],
        bytes=[[1, 0], [2, 9], [3, 0], [4, 0]],
        bits=[[0, 0], [1, 0], [3, 0], [3, 1]],
        tenant=[0, 1, 0, 1],
    )
    docs.delete([40])
    assert docs.search("bytes", [1, 0], 2)["id"].tolist() == [30, 20]
    assert docs.search("bits", np.uint8([3, 1]), 3, "hamming")["score"].tolist() == [1, 2, 3]
    where, variables = "tenant == mine[:, None]", {"mine": [0, 1]}
    hits = docs.search("bytes", [[1, 0], [1, 0]], 2, where=where, variables=variables)
    assert [found["id"].tolist() for found in hits] == [[30, 10], [20]]


def test_expressions_see_live_records(gpu, docs):
    assert gpu.eval("sum(c['year']), len(c['id'])", c=docs) == (6003, 3)
    assert sorted(gpu.eval("c['year'][c['lang'] == 'en']", c=docs)) == [2000, 2002]
    text = "s, r = search(c['vector'], q, 4, where=c['year'] != 2002); take(c['year'], r, fill=0)"
    assert gpu.eval(text, c=docs, q=[1, 1]).tolist() == [2001, 2000, 0, 0]
    text = "search(c['vector'], q, 2, bias=-10 * (c['year'] - mean(c['year'])), ids=c['year'])"
    assert gpu.eval(text, c=docs, q=[1, 1])[1].tolist() == [2000, 2001]
    found = gpu.eval("search(c['vector'], q, 1, ids=c['id'])", c=docs, q=[1, 1])[1]
    assert found.tobytes() == b"a-long-key-c"
    refusal(Status.INVALID, "no column 'x'", gpu.eval, "c['x']", c=docs)


def test_a_collection_is_no_array(gpu, docs):
    gpu.define("twice", "x * 2", parameters=["x"])
    refusal(Status.INVALID, "argument 'x' cannot be a collection", gpu.function("twice"), docs)
    for text, words in [
        ("call(c, 1)", "'c' is a collection, not a named function"),
        ("c + 1", r'not take a collection \(its columns are read as c\["name"\]\)$'),
    ]:
        refusal(Status.INVALID, words, gpu.eval, text, c=docs)
    assert gpu.eval('max(call(f, c["year"]))', f=gpu.named("twice"), c=docs) == 4004


@pytest.mark.root
def test_sharing(daemon, gpu):
    with acting_as(ALICE):
        alice = daemon.connect()
    with acting_as(BOB):
        bob = daemon.connect()
    name = f"{ALICE}/docs"
    with alice, bob:
        own = alice.collection("docs", "id", {"id": "i32", "v": ("f32", 1)})
        own.upsert(id=[1, 2, 1], v=[[9], [2], [1]])
        refusal(Status.NOT_FOUND, "shared with you", bob.collection, name)
        alice.share("docs", "all")
        theirs = bob.collection(name)
        reads = [
            lambda: theirs.search("v", [1], 3)["id"],
            lambda: theirs.get([2, 1])["id"],
            lambda: bob.eval("c['id']", c=theirs),
        ]
        assert [read().tolist() for read in reads] == [[2, 1]] * 3
        refusal(Status.DENIED, "only its owner", theirs.upsert, id=3, v=[3])
        refusal(Status.DENIED, "only its owner", theirs.delete, 1)
        alice.share("docs", "none")
        for read in reads:
            refusal(Status.NOT_FOUND, "shared with you", read)
        gpu.remove(name)
        assert alice.ls() == []


def test_no_expression_shows_a_dead_row(gpu, docs):
    """Whoever a collection is shared with can name its stored columns, as the library does."""
    other = gpu.collection("other", "id", {"id": "i32"}, sync=False)
    other.upsert(id=range(5))
    stored = {name: gpu.named(f"docs:{name}") for name in ("vector", "year")}
    live = gpu.named("docs:=live")

    def run(text, **changed):
        return gpu.eval(f"mask = live | False\n{text}", {**stored, "live": live, **changed})

    found = "s, r = search(vector, [1, 1], 5, where=mask | True)\n"
    assert run(found + "take(year, r, 0, fill=0)").tolist() == [2002, 2001, 2000, 0, 0]
    scores = gpu.eval(
        "search(ones((5, 1), f32), [0], 5, bias=year, where=live | ~live)[0]", **stored, live=live
    )
    assert scores.tolist() == [2002, 2001, 2000, -np.inf, -np.inf]
    for text in [
        "year, mask",
        "year + 0, mask",
        "vector[:, 0], mask",
        found + "take(year, r - r, 0)",
        found + "take(year, r, None, fill=0)",
        "s, r = search(ones((5, 1), f32), [1], 5); take(year, r, 0), mask",
        "s, r = search(vector, [1, 1], 5, where=mask, ids=arange(5) * 0); take(year, r, 0)",
        "search(vector, vector, 1, where=mask)",
        "search(vector, [1, 1], 1, where=mask, bias=sum(year[:, None] * 0 + year, axis=1))",
        "search(vector, [1, 1], 1, where=mask, bias=max(year * ones((5, 1), i16), axis=1))",
        "search(vector, [1, 1], 1, where=mask, bias=(vector @ ones((5, 2, 1), f32))[:, 0, 0])",
        "search(vector, [1, 1], 1, where=mask, bias=vector[:, :, None][:, 0, None, [0]][0, :, 0])",
        "search(vector, [1, 1], 1, where=mask, bias=bincount(year))",
    ]:
        refusal(Status.INVALID, "one record at a time|dead rows", run, text)
    refusal(Status.INVALID, "=live", gpu.eval, "search(vector, [1, 1], 1)", **stored)
    refusal(Status.INVALID, "one collection", run, found + "s", live=gpu.named("other:=live"))


def test_a_restart_keeps_records_and_deletions(start_daemon):
    daemon = start_daemon()
    with daemon.connect() as gpu:
        docs = gpu.collection("docs", "id", {"id": "S4", "v": ("f32", 1)})
        docs.upsert(id=["a", "b", "c", "a"], v=[[9], [8], [1], [2]])
        docs.delete("b")
        daemon.process.send_signal(signal.SIGUSR2)
        wait_until(lambda: "restored" in daemon.log())
        assert docs.search("v", [1], 5)["id"].tolist() == ["a", "c"]
        assert docs.delete(["b", "c"]) == 1
        docs.upsert(id="d", v=[0])
        daemon.kill()
        daemon.start()
        assert docs.get(["a", "b", "c", "d"], missing_ok=True)["v"].tolist() == [[2], [0]]


def test_a_put_of_a_collection_checks_its_columns(daemon, gpu):
    def column(name, *shape, dtype="I32"):
        return {
            "name": name,
            "dtype": dtype,
            "shape": shape,
            "data": bytes(4 * int(np.prod(shape))),
        }

    gpu.put("plain", [1])
    with Wire(daemon.socket) as wire:
        for name, values, is_text, words in [
            ("c", [], [], "needs a key"),
            ("c", [column("id", 1)], [], "an is_text for each"),
            ("c", [column("id")], [False], "a row for each key"),
            ("c", [column("id", 1), column("v", 2)], [False] * 2, "a row for each key"),
            ("c", [column("id", 1), column("id", 1)], [False] * 2, "given twice"),
            ("c", [column("id", 1, dtype="F32")], [False], "an integer or text"),
            ("c", [column("id", 1)], [True], "must be u8"),
            ("c", [column("id", 2)], [False], "the same key"),
            ("c", [column(f"c{i}", 1) for i in range(33)], [False] * 33, "at most 32"),
            ("plain", [column("id", 1)], [False], "not a collection"),
        ]:
            put = {"named": name, "values": values, "is_text": is_text}
            assert words in wire.ask(put_collection=put).message
    assert [each["name"] for each in gpu.ls()] == ["plain"]


@pytest.mark.parametrize(("count", "width"), [(1, 2), (1, 9), (3, 2), (3, 9), (70000, 9)])
def test_text_with_bytes_after_its_null_is_refused(daemon, gpu, count, width):
    made = gpu.collection("made", "id", {"id": f"S{width}", "tag": f"S{width}"}, sync=False)
    good = np.zeros((count, width), np.uint8)
    good[:, 0] = ord("a")
    bad = good.copy()
    bad[-1, -2:] = 0, ord("x")

    def value(name, rows):
        return {"name": name, "dtype": "U8", "shape": rows.shape, "data": rows.tobytes()}

    with Wire(daemon.socket) as wire:
        for column, other in [("id", "tag"), ("tag", "id")]:
            words = f"the column '{column}' is given text with more bytes after its null"
            values = [value(column, bad), value(other, good)]
            assert words in wire.ask(upsert={"named": "made", "values": values}).message
            put = {"named": "made", "values": values, "is_text": [True, True]}
            assert words in wire.ask(put_collection=put).message
            on_device = {column: gpu.eval("x", x=bad, place="device"), other: ["a"] * count}
            refusal(Status.INVALID, words, made.upsert, on_device)
        assert len(made) == 0
        # A text that ends in zeroes, and then one that starts without.
        wire.call(upsert={"named": "made", "values": [value("id", good), value("tag", good)]})
        for request in "delete_records", "get_records":
            reply = wire.ask(**{request: {"named": "made", "keys": value("", bad)}})
            assert "the key 'id' is given text with more bytes after its null" in reply.message
    assert made.get("a")["tag"].tolist() == ["a"]


def test_the_most_columns_may_all_be_text(daemon, gpu, tmp_path):
    names = [f"c{number}" for number in range(32)]
    wide = gpu.collection("wide", "c0", dict.fromkeys(names, "S3"), sync=False)
    wide.upsert({name: ["a", name] for name in names})
    daemon.ctl("backup", tmp_path / "wide.safetensors", "wide")
    for _ in range(3):  # Later ones get used slabs, which take one more step each.
        daemon.ctl("restore", tmp_path / "wide.safetensors")
    assert [values[0] for values in wide.get("c0").values()] == names


def test_a_filters_text_with_bytes_after_its_null_is_refused(docs):
    def search(text):  # Python's own methods give only padded text.
        variables = {"l": np.frombuffer(text, np.uint8)}
        arguments = "docs", "vector", [1, 1], 1, 0, "lang == l", variables, None, 0, ("year",)
        return docs._session.search_records(*arguments, job_options("interactive", None))[1]

    assert search(b"fr\0\0").tolist() == [2001]
    refusal(Status.INVALID, "the variable 'l' is given text with more bytes", search, b"fr\0x")


KINDS = [("S4", "abcd"), ("S8", "abcdefgh"), ("i16", 7), ("f32", 0.5), (("uint8", 4), [255] * 4)]


@pytest.mark.parametrize(("old", "new"), list(itertools.permutations(KINDS, 2)))
def test_an_object_that_outlives_its_columns_says_so(gpu, old, new):
    stale = gpu.collection("made", "id", {"id": "i64", "v": ("f32", 1), "x": old[0]}, sync=False)
    gpu.remove("made")
    made = gpu.collection("made", "id", {"id": "i64", "v": ("f32", 1), "x": new[0]}, sync=False)
    made.upsert(id=1, v=[1], x=new[1])
    refusal(Status.CHANGED, "open it again", stale.get, 1)
    for queries in [1], [[1], [2]]:
        refusal(Status.CHANGED, "open it again", stale.search, "v", queries, 2, select=["x"])
    if isinstance(new[1], str) and len(new[1]) > 4:
        refusal(Status.CHANGED, "open it again", stale.upsert, id=2, v=[1], x=new[1])
    assert stale.search("v", [1], 2)["id"].tolist() == [1]


def test_an_object_that_outlives_its_key_gives_no_other_column_for_it(gpu):
    stale = gpu.collection("made", "id", {"id": "i64", "v": ("f32", 1)}, sync=False)
    gpu.remove("made")
    made = gpu.collection("made", "n", {"n": "i64", "id": "i64", "v": ("f32", 1)}, sync=False)
    made.upsert(n=1, id=2, v=[1])
    assert stale.search("v", [1], 1)["id"].tolist() == [2]
    gpu.remove("made")
    gpu.collection("made", "id", {"id": "S8", "v": ("f32", 1)}, sync=False).upsert(id="a", v=[1])
    refusal(Status.CHANGED, "open it again", stale.search, "v", [1], 1)
    refusal(Status.CHANGED, "open it again", stale.delete, "a")


def test_columns_of_pandas_and_iterators(docs):
    pandas = pytest.importorskip("pandas")
    vectors = [np.full(2, 7), np.full(2, 8)]
    frame = pandas.DataFrame({"id": ["p", "q"], "vector": vectors, "lang": "de", "year": [1, 2]})
    docs.upsert(frame)
    assert docs.get(frame["id"])["vector"].tolist() == [[7, 7], [8, 8]]

    def found(where, mine):
        return docs.search("vector", [1, 1], 9, where=where, variables={"m": mine})["id"].tolist()

    ids = frame["id"]
    for mine in (ids, ids.unique(), pandas.Index(ids), ids.astype("category"), iter(ids)):
        assert found("isin(id, m)", mine) == ["q", "p"]
    assert found("isin(id, m)", ids[:0]) == []
    for mine in (frame["year"].astype("uint8"), list(np.uint8([1, 2]))):
        assert found("isin(year, m)", mine) == ["q", "p"]


def test_a_wrong_value_names_its_column_or_variable(docs):
    record = {"id": "p", "vector": [1, 2], "lang": "en", "year": 1}
    refusal(Status.INVALID, "column 'year'", docs.upsert, record | {"year": None})
    refusal(Status.INVALID, "'lang' holds text, not bytes", docs.upsert, record | {"lang": b""})
    options = {"where": "year == y", "variables": {"y": None}}
    refusal(Status.INVALID, "variable 'y'", docs.search, "vector", [1, 1], 1, **options)
