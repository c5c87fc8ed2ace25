"""The C files of a folder depend on each other one way, but for the calls named here."""

import graphlib
import re

import pytest
from harness import ROOT

FOLDERS = ["client/lib"] + [
    str(path.parent.relative_to(ROOT)) for path in sorted(ROOT.glob("server/*/**/CMakeLists.txt"))
]

# (user, used): each closes a circle.
BACK_EDGES = {
    "server/plan/language": [
        # An expression may be a call, and a call's arguments are expressions.
        ("calls", "parser"),
        # A store writes a formula, and a formula that grows too long stores an operand.
        ("fusion", "lowering"),
    ],
    # Memory is charged to accounts, and the allocator takes some back when they run short.
    "server/memory": [("region", "allocator"), ("span", "allocator"), ("span", "pool")],
    # A lane hands its messages to its connection.
    "server/net": [("lanes", "connection")],
    # A request that had to wait is undone and dispatched again.
    "server/requests": [("request", "dispatch")],
}

DEFINITION = re.compile(r"^(static )?(?:\w[\w \n]*[ *]+)(\w+)(?:\([^;{]*\) \{|\[\w*\] =| =)", re.M)


def dependencies(texts):
    """For each file, the others that define a function or an object that it names."""
    code = {
        file: re.sub(r'/\*.*?\*/|\'(?:\\.|[^\'])\'|"(?:\\.|[^"\\])*"', "", text, flags=re.S)
        for file, text in texts.items()
    }
    defined = {file: DEFINITION.findall(text) for file, text in code.items()}
    owners = {name: file for file in code for static, name in defined[file] if not static}
    graph = {}
    for file, text in code.items():
        named = set(re.findall(r"(?<![\w.])(?<!->)(?<!struct )\w+", text))
        named -= {name for _, name in defined[file]}
        graph[file] = {owners[name] for name in named & owners.keys()}
    return graph


def test_calls_and_objects_are_found():
    texts = {
        "a": "void one(void) {\n    two();\n}\n",
        "b": "const int *two(void) {\n    return table;\n}\n",
        "c": "const int table[] = {0};\nstatic void three(void) {\n    one();\n}\n",
        "d": "void four(void) {\n    one();\n}\n",
    }
    assert dependencies(texts) == {"a": {"b"}, "b": {"c"}, "c": {"a"}, "d": {"a"}}


@pytest.mark.parametrize("folder", FOLDERS)
def test_files_depend_one_way(folder):
    files = [*(ROOT / folder).glob("*.c")]
    for part in ("executors", "functions"):
        files += (ROOT / folder / part).glob("*.c")
    graph = dependencies({file.stem: file.read_text() for file in files})
    assert len(graph) == len(files) > 0
    for user, used in BACK_EDGES.get(folder, []):
        graph[user].discard(used)
    graphlib.TopologicalSorter(graph).prepare()  # raises CycleError, with the circle's files
