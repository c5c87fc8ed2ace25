"""Grows random expressions from a seed, out of operations whose results NumPy defines exactly."""

import random

import numpy as np
from oracle import DTYPES, check, evaluate, values

NUMBERS = [0, 1, 2, 3, -1, 7, 200, -129, 2**40, 2**62, True, False, 0.5, -2.25, 0.1, 1e30]
LENGTHS = [0, 1, 1, 2, 2, 3, 3, 4, 5, 7, 8, 17, 33]
MAX_ELEMENTS = 400_000

# Adding False turns -0 into 0, since NumPy leaves open which zero a minimum or a sort picks.
ELEMENTWISE = [
    *[f"{{a}} {op} {{b}}" for op in [*"++--**/%<>&|^", "//", "<=", "==", "!=", ">=", "<<", ">>"]],
    *[f"{{b}} {op} {{a}}" for op in "-/%<"],
    *[f"{name}({{a}})" for name in ["abs", "sign", "sqrt", "floor", "ceil", "isnan", "isfinite"]],
    "-{a}",
    "~{a}",
    "square({a})",
    "{a} + {b} * {c} - {b}",
    "minimum({a}, {b}) + False",
    "maximum({a}, {b}) + False",
    "where({b} > 1, {a}, {array})",
    "logical_or({a}, {array})",
    "astype({a}, {float})",
    "astype(where(abs(astype({a}, f64)) < 99, abs({a}), False), {dtype})",
]
REDUCTIONS = [
    "max({a}, axis={axes}, keepdims={flag}) + False",
    "{a}.min({axes}) + False",
    "any({a}, axis={axes}, keepdims={flag})",
    "all({a}, {axes})",
    "argmax({a}, axis={axis}, keepdims={flag})",
    "argmin({a})",
    "sum({whole}, axis={axes}, keepdims={flag})",
    "prod({whole}, axis={axes})",
    "count_nonzero({a}, axis={axes})",
]
VIEWS = [
    "{a}.T",
    "transpose({a}, {order})",
    "{a}[{basic}]",
    "{a}[{basic}]",
    "reshape({a}, {shape})",
    "ravel({a})",
    "flip({a}, {axes})",
    "broadcast_to({a}, (2,) + {a}.shape)",
]
OTHERS = [
    "{a}[{fancy}]",
    "{a}[{fancy}]",
    "{a}[{a} > 1]",
    "take({a}, {indices}, axis={axis})",
    "concatenate(({a}, {array}, {a}), axis={axis})",
    "stack([{a}, {a} > 0], {axis})",
    "sort({a}, axis={axis}) + False",
    "argsort({a}, axis={axis})",
    "topk({a}, {small}, {axis}, {flag})[1]",
    "cumsum({whole}, axis={axis})",
    "{whole} @ ({array} > 0)",
    "{whole} @ swapaxes({whole}, -1, -2)",
    "nonzero({a})[-1]",
    "arange({a}.size).reshape({a}.shape) + {a}",
]
FUSING = ELEMENTWISE * 2 + REDUCTIONS + VIEWS
EVERYTHING = ELEMENTWISE + (REDUCTIONS + VIEWS + OTHERS) * 2


class Case:
    """`text` and `variables`, which NumPy may refuse. `last` names an array that it accepts."""

    def __init__(self, seed, templates=EVERYTHING, length=None):
        self.seed, self.random, self.rng = seed, random.Random(seed), np.random.default_rng(seed)
        self.variables, self.known, self.statements = {}, {}, []
        shape = [self.random.choice(LENGTHS) for _ in range(self.random.randint(1, 4))]
        if self.random.random() < 0.1:
            shape = [self.random.choice([3, 67, 257]), self.random.choice([129, 512, 1031])]
        self.add_array(shape)
        for _ in range(self.random.randint(0, 11 if length else 3)):
            part = shape[self.random.randint(0, len(shape)) :]
            self.add_array([self.random.choice([n, n, n, 1]) for n in part])
        self.last = "x0"
        refused = None
        for _ in range(length or self.random.randint(1, 8)):
            refused = self.grow(self.random.choice(templates)) or refused
        results = [self.last, *self.random.choices(list(self.known), k=self.random.randint(0, 2))]
        if refused and self.random.random() < 0.15:
            results = [refused]
        self.text = self.giving(", ".join(results))
        self.resident = [name for name in self.known if name in self.variables and self.flip()]

    def giving(self, results):
        return "; ".join([*self.statements, results])

    def check(self, gpu):
        note = f"seed {self.seed}, with {self.resident} on the device:"
        return check(gpu, self.text, self.variables, resident=self.resident, note=note)

    def flip(self):
        return self.random.random() < 0.5

    def add_variable(self, value):
        name = f"x{len(self.variables)}"
        self.variables[name] = value
        return name

    def add_array(self, shape):
        array = values(self.rng, tuple(shape), self.random.choice(list(DTYPES.values())))
        self.known[self.add_variable(array)] = array

    def grow(self, template):
        """Adds a statement, or gives its text if NumPy refuses it."""
        self.a = self.last if self.random.random() < 0.8 else self.pick_array()
        self.shape = self.known[self.a].shape
        if not self.shape and template not in ELEMENTWISE:
            return None
        text = template.format_map(self)
        value = evaluate(text, self.variables | self.known)
        if isinstance(value, Exception):
            return text
        if value.size <= MAX_ELEMENTS and value.ndim <= 8:
            self.last = f"y{len(self.statements)}"
            self.known[self.last] = value
            self.statements.append(f"{self.last} = {text}")
        return None

    def __getitem__(self, field):
        return self.a if field == "a" else getattr(self, f"pick_{field}")()

    def pick_array(self):
        small = MAX_ELEMENTS // max(self.known[self.last].size, 1)
        like = self.known[self.last].shape
        names = [n for n, v in self.known.items() if v.size <= small or v.shape == like]
        return self.random.choice(names)

    def pick_b(self):
        if self.random.random() < 0.7:
            return self.pick_array()
        number = self.random.choice(NUMBERS)
        return self.add_variable(number) if self.flip() else f"({number})"

    pick_c = pick_array
    pick_flag = flip

    def pick_whole(self):
        return f"({self.a} > 0)" if self.known[self.a].dtype.kind == "f" else self.a

    def pick_dtype(self):
        return self.random.choice(list(DTYPES))

    def pick_float(self):
        return self.random.choice(["f16", "f32", "f64"])

    def pick_small(self):
        return self.random.randint(0, 3)

    def pick_axis(self):
        return self.random.randrange(-len(self.shape), len(self.shape))

    def pick_axes(self):
        several = tuple(self.pick_axis() for _ in range(self.pick_small()))
        return self.random.choice([None, self.pick_axis(), several])

    def pick_order(self):
        return tuple(self.random.sample(range(len(self.shape)), len(self.shape)))

    def pick_shape(self):
        shape = [-1, *self.random.sample([*self.shape, 1, 2], self.random.randint(0, 2))]
        return tuple(self.random.sample(shape, len(shape)))

    def pick_indices(self, length=None):
        length = min(self.shape) if length is None else length
        shape = self.random.choice([(3,), (3,), (2, 1), (1,), (), (0,)]) if length else (0,)
        indices = self.rng.integers(-length, max(length, 1), shape)
        return self.add_variable(np.asarray(indices, self.random.choice(["i8", "i4"])))

    def subscript(self, length):
        bounds = [self.random.choice(["", "", self.random.randint(-5, 9)]) for _ in range(2)]
        step = self.random.choice(["", "", 2, -1, -3])
        return self.random.choice([":", "{}:{}:{}".format(*bounds, step), length // 2 - 1])

    def pick_basic(self, fancy=False):
        items, axis = [], 0
        while axis < len(self.shape):
            span, roll = 1, self.random.random() if fancy else 1
            if roll < 0.35:
                items.append(self.pick_indices(self.shape[axis]))
            elif roll < 0.5:
                span = self.random.randint(1, 2)
                items.append(self.add_variable(values(self.rng, self.shape[axis:][:span], bool)))
            else:
                items.append(self.subscript(self.shape[axis]))
            axis += span
        if self.flip():
            items[self.random.randrange(len(items))] = "..."
        if self.flip():
            items.insert(self.random.randint(0, len(items)), None)
        return ", ".join(map(str, items))

    def pick_fancy(self):
        return self.pick_basic(fancy=True)
