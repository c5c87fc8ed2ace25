"""The soak's checked work. Each task takes a connection, a generator and its client's ledgers."""

import asyncio
import contextlib
import importlib
import mmap

from harness import BACKEND

# isort: split
import gpuops
import gpuops.aio
import numpy as np
from workloads import LONG, LONG_INPUT

try:
    borrower = importlib.import_module("cupy" if BACKEND == "cuda" else "numpy")
except ImportError:
    borrower = None

WIDTH = 32
KEYS = 2048
REDEFINED_SHARE = 0.1
WEIGHTS = (np.arange(WIDTH * WIDTH).reshape(WIDTH, WIDTH) % 7 - 3).astype(np.float32)
DOUBLE = "__global__ void twice(int *x, int n) { if (threadIdx.x < n) x[threadIdx.x] *= 2; }"


def shared_integers(*shape):
    """Zeroes that forked processes share."""
    return np.frombuffer(mmap.mmap(-1, 8 * int(np.prod(shape))), np.int64).reshape(shape)


class Ledger:
    """What a name with one writer must hold: a number for each key, as last acknowledged or as the
    change in flight leaves it. One of the two is right wherever the writer is killed."""

    def __init__(self, name):
        self.name = name
        self.acknowledged, self.in_flight = shared_integers(2, KEYS)

    def check(self, found):
        is_known = any(np.array_equal(found, each) for each in (self.acknowledged, self.in_flight))
        assert is_known, f"@{self.name} lost a change, or has part of one"
        self.acknowledged[:] = self.in_flight[:] = found

    @contextlib.contextmanager
    def changing(self, keys, number):
        self.in_flight[keys] = number
        yield
        self.acknowledged[keys] = number


@contextlib.contextmanager
def unless_it_exists():
    try:
        yield
    except gpuops.Error as error:
        if error.status != gpuops.Status.EXISTS:
            raise


def small(gpu, random, _):
    for _ in range(100):
        x = random.integers(0, 1000, 1024, np.int32)
        assert np.array_equal(gpu.eval("x + 1", x=x), x + 1)


def large(gpu, random, _):
    x = random.integers(-1000, 1000, random.integers(1, 3_000_000))
    t = int(random.integers(100))
    kept, total = gpu.eval("x[x > t] * 3, sum(x * t)", x=x, t=t)
    assert np.array_equal(kept, x[x > t] * 3) and total == x.sum() * t


def shared(gpu, random, _):
    x = gpu.shared(random.integers(1, 1_000_000), "f32")
    x[:] = values = random.random(x.size, np.float32)
    gpu.eval("sort(x)", x=x, out=x)
    assert np.array_equal(x, np.sort(values))


def pipelined(gpu, random, _):
    values = random.integers(0, 9, (random.integers(1, 200), 100)).astype(np.float32)
    x, step = gpu.device(values), gpu.prepare("x + 1")
    for job in [step.submit(x=x, out=x) for _ in range(20)]:
        job.wait()
    assert np.array_equal(gpu.eval("x @ x.T", x=x), (values + 20) @ (values + 20).T)


def cancelled(gpu, *_):
    job = gpu.prepare(LONG).submit(x=LONG_INPUT, deadline=0.01)
    try:
        job.wait()
    except gpuops.Error as error:
        if error.status == gpuops.Status.DEADLINE:
            return
        raise
    raise AssertionError("a long job met its deadline")


def names(gpu, random, _):
    """Each row of `rows` holds its `tags` entry throughout, whatever the uid's others are doing."""
    tags = random.integers(1, 1000, random.integers(1, 3000))
    both = {"rows": np.repeat(tags[:, None], WIDTH, 1).astype(np.float32), "tags": tags}
    rows, stored = gpu.named("rows"), gpu.named("tags")
    try:
        gpu.put_all(both, if_absent=random.random() < 0.9)
    except gpuops.Error as error:
        if error.status != gpuops.Status.EXISTS:
            raise
        gpu.append(both)
    query = np.ones(WIDTH, np.float32)
    text = "all(r == t[:, None]), search(r, q, 1)[0], max(t)"
    whole, best, largest = gpu.eval(text, r=rows, t=stored, q=query)
    assert whole and best[0] == WIDTH * largest


def overwritten(gpu, random, _):
    """Every change leaves all of `even` with one value."""
    values = np.full((500, WIDTH), random.integers(1000))
    try:
        gpu.set("even", random.permutation(500), values)
    except gpuops.Error as error:
        if error.status != gpuops.Status.NOT_FOUND:
            raise
        gpu.put("even", values)
    assert gpu.eval("min(x) == max(x)", x=gpu.named("even"))


def kernel(gpu, random, _):
    x = random.integers(0, 1000, 100, np.int32)
    doubled = x.copy()
    gpu.kernel(DOUBLE, "twice")(doubled, np.int32(100), grid=1, block=128)
    assert np.array_equal(doubled, x * 2)


def batched(gpu, random, _):
    with unless_it_exists():
        gpu.put("weights", WEIGHTS, if_absent=True)
    program = gpu.prepare("y = relu(x @ w) + n; cumsum(sort(y)), y[i]")
    inputs, weights = random.integers(-9, 9, (48, WIDTH)).astype(np.float32), gpu.named("weights")
    picks = random.integers(WIDTH, size=(len(inputs), 2))
    jobs = [program.submit(x=x, w=weights, n=n, i=picks[n]) for n, x in enumerate(inputs)]
    for n, job in enumerate(jobs):
        sums, picked = job.wait()
        y = np.maximum(inputs[n] @ WEIGHTS, 0) + n
        assert np.array_equal(sums, np.cumsum(np.sort(y))) and np.array_equal(picked, y[picks[n]])


def functions(gpu, random, _):
    """A call sees the text and the weights of one definition, as the uid's others replace it."""
    k = int(random.integers(1, 100))
    if random.random() < REDEFINED_SHARE or "model" not in [each["name"] for each in gpu.ls()]:
        gpu.define("model", f"x @ w, {k}", ["x"], {"w": WEIGHTS * k})
    for x in random.integers(-9, 9, (30, WIDTH)).astype(np.float32):
        y, k = gpu.function("model")(x)
        assert np.array_equal(y, x @ WEIGHTS * k)


def saved_rows(gpu, random, ledgers):
    """Each row holds its key's number throughout."""
    ledger = ledgers["rows"]
    if not ledger.acknowledged.any() and not ledger.in_flight.any():
        gpu.put(ledger.name, np.zeros((KEYS, WIDTH), np.int64))
    rows = gpu.get(ledger.name)
    assert (rows == rows[:, :1]).all()
    ledger.check(rows[:, 0])
    for number in random.integers(1, 1000, 3):
        keys = random.integers(KEYS, size=random.choice([1, 30, KEYS]))
        rows[keys] = number
        with ledger.changing(keys, number):
            if random.random() < 0.2:
                gpu.put(ledger.name, rows)
            else:
                gpu.set(ledger.name, keys, rows[keys])
        if random.random() < 0.2:
            gpu.sync()


def saved_records(gpu, random, ledgers):
    """A key whose number is 0 has no record."""
    ledger, columns = ledgers["records"], {"id": "i32", "number": "i64", "vector": ("f16", WIDTH)}
    records = gpu.collection(ledger.name, "id", columns, sync=random.random() < 0.5)
    got, numbers = records.get(np.arange(KEYS), missing_ok=True), np.zeros(KEYS, np.int64)
    assert (got["vector"] == got["number"][:, None]).all()
    numbers[got["id"]] = got["number"]
    ledger.check(numbers)
    for number in random.integers(1, 1000, 3) * (random.random(3) < 0.7):
        keys = random.integers(KEYS, size=random.choice([1, 30, KEYS // 2]))
        with ledger.changing(keys, number):
            if number:
                vectors = np.full((len(keys), WIDTH), number)
                records.upsert(id=keys, number=vectors[:, 0], vector=vectors)
            else:
                assert records.delete(keys) == np.count_nonzero(numbers[np.unique(keys)])
        numbers[keys] = number
        hits = records.search("vector", np.ones(WIDTH), 5, where="id % 2 == 0")
        best = [each for each in np.sort(numbers[::2])[:-6:-1] if each]
        assert (hits["score"] / WIDTH).tolist() == numbers[hits["id"]].tolist() == best
    assert len(records) == np.count_nonzero(numbers)


def common_records(gpu, random, _):
    """The uid's clients write the same keys, and each record stays whole."""
    records = gpu.collection("common", "id", {"id": "S8", "a": "i64", "b": ("i32", WIDTH)})
    keys = random.integers(KEYS, size=random.integers(1, 500)).astype(str)
    values = random.integers(1000, size=len(keys))
    records.upsert(id=keys, a=values, b=np.repeat(values[:, None], WIDTH, 1))
    records.delete(keys[::3])
    assert gpu.eval('all(c["b"] == c["a"][:, None])', c=records)


def loans(gpu, random, _):
    """A loan keeps its values when the name is replaced, and when the daemon goes."""
    number, size = int(random.integers(1000)), int(random.integers(1, 1_000_000))
    read = getattr(borrower, "asnumpy", np.asarray)
    private = borrower.from_dlpack(gpu.device(np.full(size, number)))
    gpu.put("lent", np.full(size, number))
    named = borrower.from_dlpack(gpu.named("lent"))
    first = int(read(named)[0])
    gpu.put("lent", np.full(size, -1))
    assert (read(private) == number).all() and (read(named) == first).all()


def named_shared(gpu, random, ledgers):
    """The name is temporary, so after a stop it is a new array, of zeroes."""
    name, values = f"shared-{ledgers['rows'].name}", random.integers(1000, size=4096)
    pid = gpu.query("status")["pid"]
    gpu.shared(4096, "i64", name=name)[:] = values
    total = gpu.eval("sum(x)", x=gpu.shared(4096, "i64", name=name))
    assert total == values.sum() or gpu.query("status")["pid"] != pid


def awaited(gpu, random, _):
    async def sort_all(rows):
        async with await gpuops.aio.connect(gpu.socket) as shared:
            return await asyncio.gather(*(shared.eval("sort(x)", x=x) for x in rows))

    rows = random.random((16, 500), np.float32)
    assert np.array_equal(asyncio.run(sort_all(rows)), np.sort(rows))


TASKS = [small, large, shared, pipelined, cancelled, names, overwritten, batched, functions]
TASKS += [saved_rows, saved_records, common_records, named_shared, awaited]
TASKS += [kernel] * (BACKEND == "cuda") + [loans] * bool(borrower)
