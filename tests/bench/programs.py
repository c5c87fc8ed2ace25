"""The small programs of the benchmark, on 1,024 f32: each as an expression, and for PyTorch."""

WEIGHTS = {"a": (1024, 256), "b": (256, 256), "c": (256, 16)}
PROGRAMS = {
    "sum": ("sum(x * s)", lambda x, s, **_: (x * s).sum()),
    "softmax": ("softmax(x * s)", lambda x, s, **_: (x * s).softmax(0)),
    "top 5": ("topk(x * s, 5)[0]", lambda x, s, **_: (x * s).topk(5)[0]),
    "standardise": (
        "(x * s - mean(x)) / (std(x) + 1) + 1",
        lambda x, s, **_: (x * s - x.mean()) / (x.std(correction=0) + 1) + 1,
    ),
    "perceptron": (
        "relu(relu(x * s @ a) @ b) @ c",
        lambda x, s, a, b, c: ((x * s @ a).relu() @ b).relu() @ c,
    ),
    # These were chosen after the tuning, and have no targets.
    "log-sum-exp": (
        "y = x * s; max(y) + log(sum(exp(y - max(y))))",
        lambda x, s, **_: (x * s).logsumexp(0),
    ),
    "8 rows to unit length": (
        "y = reshape(x * s, (8, 128)); y / norm(y, axis=1, keepdims=True)",
        lambda x, s, **_: (y := (x * s).view(8, 128)) / y.norm(dim=1, keepdim=True),
    ),
    "cumulative distribution": (
        "cumsum(softmax(x * s))",
        lambda x, s, **_: (x * s).softmax(0).cumsum(0),
    ),
}
