"""A transformer encoder of MiniLM-L6's shape, as one expression with random weights."""

import numpy as np

HEADS = "transpose(reshape(h @ w{n}[{i}] + b{n}[{i}], (-1, {heads}, {size})), (1, 0, 2))"


def encoder(layers=6, width=384, heads=12, words=30522, dtype=np.float16):
    """Gives the text, which takes `ids` and `mask`, and its other arguments."""
    rng = np.random.default_rng(0)
    shapes = {"words": (words, width), "places": (128, width)}
    shapes |= {f"w{n}": (layers, width, width) for n in "qkvo"}
    shapes |= {f"b{n}": (layers, width) for n in "qkvod"}
    shapes |= {"wu": (layers, width, 4 * width), "bu": (layers, 4 * width)}
    shapes |= {"wd": (layers, 4 * width, width)}
    shapes |= dict.fromkeys(["gain", "shift"], (2 * layers + 1, width))
    weights = {n: (rng.random(s, np.float32) - 0.5) / 8 for n, s in shapes.items()}
    weights["gain"] += 1

    def norm(x, place):
        return [f"h = layer_norm({x}, gain[{place}], shift[{place}])"]

    lines = ["m = astype(mask, words.dtype)"]
    lines += norm("take(words, ids, 0) + places[: ids.shape[0]]", 2 * layers)
    for i in range(layers):
        size = width // heads
        lines += [f"{n} = " + HEADS.format(n=n, i=i, heads=heads, size=size) for n in "qkv"]
        lines += ["a = attention(q, k, v, mask)"]
        lines += norm(f"h + reshape(transpose(a, (1, 0, 2)), h.shape) @ wo[{i}] + bo[{i}]", 2 * i)
        lines += [f"u = gelu(h @ wu[{i}] + bu[{i}])"]
        lines += norm(f"h + u @ wd[{i}] + bd[{i}]", 2 * i + 1)
    lines += ["astype(sum(h * m[:, None], 0) / sum(m), f32)"]
    return "; ".join(lines), {name: array.astype(dtype) for name, array in weights.items()}
