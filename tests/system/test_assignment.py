"""assign against NumPy's x[index] = values, over random indices."""

import numpy as np
import pytest
from oracle import DTYPES, check, evaluate, gpuops, values

JACOBI = "assign(u, s_[1:-1, 1:-1], (u[2:, 1:-1] + u[:-2, 1:-1] + u[1:-1, 2:] + u[1:-1, :-2]) / 4)"


@pytest.fixture(scope="module")
def gpu(daemon):
    with daemon.connect() as connection:
        yield connection


def random_index(rng, shape, variables):
    """The text of a subscript. The arrays that it names are added to the variables."""
    items, axis = [], 0
    while axis < len(shape) and rng.random() < 0.85:
        length, name = shape[axis], f"i{len(items)}"
        kind = rng.choice(["slice", "slice", "integer", "array", "mask", "None", "..."])
        if kind == "slice":
            bounds = [rng.choice(["", str(rng.integers(-length - 1, length + 2))]) for _ in "ab"]
            items.append(":".join([*bounds, rng.choice(["", "", "2", "-1", "-2"])]))
        elif kind == "integer" and length:
            items.append(str(rng.integers(-length, length)))
        elif kind == "array" and length:
            variables[name] = rng.integers(
                -length, length, [(3,), (3,), (2, 1), ()][rng.integers(4)]
            )
            items.append(name)
        elif kind == "mask":
            variables[name] = np.asarray(rng.random(shape[axis : axis + rng.integers(1, 3)]) < 0.5)
            axis += variables[name].ndim - 1
            items.append(name)
        elif kind == "None":
            items.append("None")
            continue
        else:
            return ", ".join([*items, "...", *["::-1"] * int(rng.integers(2))])
        axis += 1
    return ", ".join(items) or "()"


@pytest.mark.parametrize("group", range(4))
def test_random_indices(gpu, group):
    accepted = 0
    for seed in range(group * 200, group * 200 + 200):
        rng = np.random.default_rng(seed)
        shape = tuple(rng.choice([0, 1, 2, 3, 4, 5, 5, 6, 7], rng.integers(1, 5)).tolist())
        dtype = rng.choice(list(DTYPES.values()))
        variables = {"x": values(rng, shape, dtype)}
        index = random_index(rng, shape, variables)
        picked = evaluate(f"x[{index}]", variables)
        if isinstance(picked, Exception):
            continue
        given = [length if rng.random() < 0.7 else 1 for length in picked.shape]
        variables["v"] = values(rng, given[rng.integers(len(given) + 1) :], dtype)
        text = f"assign(x, s_[{index}], v), x"
        accepted += check(gpu, text, variables, note=f"seed {seed}:") is not None
    assert accepted > 150


@pytest.mark.parametrize(
    "text",
    [
        "assign(x, x > 4, 0), assign(x, (1, 0), 2.7), assign(x, [0, 0], [[1], [2]])",
        "assign(x, np.s_[:, ::-1], x), assign(x, s_[0], x[None, None, 1]), assign(x, True, 1)",
        "assign(x, x > 4, x[x > 4] * 2), assign(x + 1, s_[1:], x[:-1] * 1.5), assign(3, (), 4)",
        "y = assign(x, s_[0], 7); assign(y, s_[:, 0], y[:, 3] + 1), y, assign(x, False, 1)",
        "assign(x, s_[:2], x)",
        "assign(x, x > 4, [1, 2])",
        "assign(x, s_[[3]], 0)",
        "assign(x, s_[0], 2**40)",
    ],
)
def test_forms_and_mistakes(gpu, text):
    check(gpu, text, {"x": np.arange(12, dtype="i4").reshape(3, 4)})


def test_s_is_still_a_name(gpu):
    assert gpu.eval("s_[1]", s_=np.arange(3)) == 1


@pytest.mark.parametrize("side", [9, 600])
def test_a_stencil_may_overwrite_its_input(gpu, side):
    u = np.random.default_rng(0).random((side, side + 1), "f4")
    check(gpu, JACOBI, {"u": u})
    check(gpu, "assign(u, s_[:0:-1, 3:], u[1:, 3:]), assign(u, s_[::2], 0)", {"u": u})
    placed = gpu.device(u)
    gpu.eval(JACOBI, u=placed, out=placed)
    np.testing.assert_array_equal(gpu.eval("u", u=placed), evaluate(JACOBI, {"u": u}))


def test_a_large_stencil_writes_each_element_once(gpu):
    plan = gpu.explain(JACOBI, u=np.zeros((600, 600), "f4"))
    # The first and last rows, the first and last columns, and the inside.
    assert [line.split()[1] for line in plan.splitlines()[:5]] == ["copy"] * 2 + ["map"] * 3
    assert plan.count("-> result 1") == plan.count("->") == 5


def test_a_mask_with_one_value_is_one_step_for_any_number(daemon, gpu):
    x = np.arange(9.0)
    gpu.eval("assign(x, x > 4, c)", x=x, c=0.5)
    before = daemon.counter("plan_cache_misses")
    assert gpu.eval("assign(x, x > 4, c)", x=x[::-1], c=1.5).tolist() == [1.5] * 4 + [4, 3, 2, 1, 0]
    assert daemon.counter("plan_cache_misses") == before


def test_the_statement_points_to_the_function(gpu):
    with pytest.raises(gpuops.Error, match="see assign"):
        gpu.eval("x[0] = 1; x", x=np.arange(3))
