"""ONNX models with seeded random weights, spelt as PyTorch's exporter spells them for opset 11."""

import numpy as np
from onnx import helper, numpy_helper


class Builder:
    """`b.Add(x, 1.0)` adds a node, and gives its output's name. Other inputs become constants."""

    def __init__(self, opset=11):
        self.nodes, self.constants, self.inputs, self.opset = [], [], [], opset
        self.random = np.random.default_rng(0)

    def __getattr__(self, operator):
        def add(*inputs, outputs=1, **attributes):
            names = [f"/{operator}_{len(self.nodes)}:{i}" for i in range(outputs)]
            inputs = [each if isinstance(each, str) else self.constant(each) for each in inputs]
            self.nodes.append(helper.make_node(operator, inputs, names, **attributes))
            return names[0] if outputs == 1 else names

        return add

    def constant(self, values):
        array = np.asarray(values)
        array = array.astype(np.float32) if array.dtype == np.float64 else array
        self.constants.append(numpy_helper.from_array(array, f"onnx::c{len(self.constants)}"))
        return self.constants[-1].name

    def weights(self, *shape, scale=0.1):
        return self.constant((self.random.random(shape, np.float32) - 0.5) * (scale * 12**0.5))

    def input(self, name, dtype, *shape):
        element = helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
        self.inputs.append(helper.make_tensor_value_info(name, element, shape))
        return name

    def model(self, **outputs):
        for name, value in outputs.items():
            self.nodes.append(helper.make_node("Identity", [value], [name]))
        infos = [helper.make_empty_tensor_value_info(name) for name in outputs]
        graph = helper.make_graph(self.nodes, "model", self.inputs, infos, self.constants)
        opsets = [helper.make_opsetid("", self.opset)]
        return helper.make_model(graph, opset_imports=opsets, ir_version=10)

    def linear(self, x, inputs, outputs):
        product = self.MatMul(x, self.weights(inputs, outputs, scale=inputs**-0.5))
        return self.Add(self.weights(outputs), product)

    def layer_norm(self, x, width):
        centred = self.Sub(x, self.ReduceMean(x, axes=[-1]))
        root = self.Sqrt(self.Add(self.ReduceMean(self.Pow(centred, 2.0), axes=[-1]), 1e-12))
        weight = self.random.uniform(0.5, 1.5, width)
        return self.Add(self.Mul(self.Div(centred, root), weight), self.weights(width))

    def length(self, x, axis):
        return self.Unsqueeze(self.Gather(self.Shape(x), axis), axes=[0])

    def reshape_end(self, x, *lengths):
        return self.Reshape(x, self.Concat(self.length(x, 0), self.length(x, 1), lengths, axis=0))

    def attention(self, x, mask, width, heads):
        q, k, v = (self.reshape_end(self.linear(x, width, width), heads, -1) for _ in "qkv")
        q, v = (self.Transpose(each, perm=[0, 2, 1, 3]) for each in (q, v))
        scores = self.MatMul(q, self.Transpose(k, perm=[0, 2, 3, 1]))
        weights = self.Softmax(self.Add(self.Div(scores, (width / heads) ** 0.5), mask), axis=3)
        return self.reshape_end(self.Transpose(self.MatMul(weights, v), perm=[0, 2, 1, 3]), width)

    def convolution(self, x, inputs, outputs, size, stride=1, gain=2):
        weights = self.weights(outputs, inputs, size, size, scale=(gain / inputs) ** 0.5 / size)
        window = {"strides": [stride] * 2, "pads": [size // 2] * 4}
        return self.Conv(x, weights, self.weights(outputs), **window)


def encoder(layers=6, width=384, heads=12, words=30522):
    """BERT, with the mean of its tokens as the output. The defaults are MiniLM-L6's."""
    b = Builder()
    ids, mask = (b.input(name, np.int64, "batch", "tokens") for name in ("input_ids", "mask"))
    mask = b.Cast(mask, to=1)
    added = b.Mul(b.Sub(1.0, b.Unsqueeze(mask, axes=[1, 2])), float(np.finfo(np.float32).min))
    places = b.Slice(np.arange(512)[None], [0], b.length(ids, 1), [1])
    x = b.Add(b.Gather(b.weights(words, width), ids), b.Gather(b.weights(512, width), places))
    x = b.layer_norm(x, width)
    for _ in range(layers):
        attended = b.linear(b.attention(x, added, width, heads), width, width)
        x = b.layer_norm(b.Add(attended, x), width)
        up = b.linear(x, width, 4 * width)
        up = b.Mul(b.Mul(up, b.Add(b.Erf(b.Div(up, 2**0.5)), 1.0)), 0.5)
        x = b.layer_norm(b.Add(b.linear(up, 4 * width, width), x), width)
    return b.model(embedding=b.ReduceMean(x, axes=[1], keepdims=0))


def resnet(blocks=(3, 4, 6, 3), width=64, classes=1000):
    """From bytes of shape (batch, height, width, 3). The defaults are ResNet-50's."""
    b = Builder()
    x = b.Transpose(b.input("image", np.uint8, "batch", "h", "w", 3), perm=[0, 3, 1, 2])
    x = b.Relu(b.convolution(b.Div(b.Cast(x, to=1), 255.0), 3, width, 7, 2))
    x, channels = b.MaxPool(x, kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4), width
    for stage, count in enumerate(blocks):
        for block in range(count):
            inner, stride = width << stage, 2 if stage and not block else 1
            y = b.Relu(b.convolution(x, channels, inner, 1))
            y = b.Relu(b.convolution(y, inner, inner, 3, stride))
            y = b.convolution(y, inner, 4 * inner, 1, gain=0.2)
            x = x if block else b.convolution(x, channels, 4 * inner, 1, stride)
            x, channels = b.Relu(b.Add(y, x)), 4 * inner
    features = b.Flatten(b.GlobalAveragePool(x))
    weights = b.weights(classes, channels, scale=channels**-0.5)
    return b.model(scores=b.Gemm(features, weights, b.weights(classes), transB=1))


def tokens(batch, length, words, seed=0):
    """Ids, and a mask that hides the end of each row but the first."""
    random = np.random.default_rng(seed)
    used = np.append(length, random.integers(1, length + 1, batch - 1))
    return random.integers(words, size=(batch, length)), (np.arange(length) < used[:, None]) * 1
