"""The C files of a folder depend on each other one way, but for the circles named here."""

import re

import pytest
from harness import ROOT

FOLDERS = ["client/lib"] + [
    str(path.parent.relative_to(ROOT)) for path in sorted(ROOT.glob("server/*/**/CMakeLists.txt"))
]

CIRCLES = {
    "server/plan/language": [
        # A call's arguments are expressions, and an expression may be a call.
        "calls parser",
        # A formula that grows too long stores an operand, and a store writes a formula.
        "fusion lowering",
    ],
    # These have no such reason. They may shrink, but not grow.
    "server/engine": ["deferred engine execution express job search stream"],
    "server/memory": ["allocator pool region span staging"],
    "server/net": ["connection lanes"],
    "server/requests": [
        "arrays client dispatch kernels launch launch_arguments named query request results run "
        "session store"
    ],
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


def circles(graph):
    reach = {file: set(used) for file, used in graph.items()}
    for middle in graph:
        for reached in reach.values():
            if middle in reached:
                reached |= reach[middle]
    found = {frozenset(other for other in reach[file] if file in reach[other]) for file in graph}
    return found - {frozenset()}


def test_a_circle_is_found():
    texts = {
        "a": "void one(void) {\n    two();\n}\n",
        "b": "const int *two(void) {\n    return table;\n}\n",
        "c": "const int table[] = {0};\nstatic void three(void) {\n    one();\n}\n",
        "d": "void four(void) {\n    one();\n}\n",
    }
    assert circles(dependencies(texts)) == {frozenset("abc")}


@pytest.mark.parametrize("folder", FOLDERS)
def test_files_depend_one_way(folder):
    files = [*(ROOT / folder).glob("*.c")]
    for part in ("executors", "functions"):
        files += (ROOT / folder / part).glob("*.c")
    graph = dependencies({file.stem: file.read_text() for file in files})
    assert len(graph) == len(files) > 0
    allowed = [set(names.split()) for names in CIRCLES.get(folder, [])]
    for circle in circles(graph):
        assert any(circle <= each for each in allowed), " ".join(sorted(circle))
