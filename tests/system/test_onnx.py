"""gpuops.onnx, against ONNX Runtime.

GPUOPS_ONNX=all also runs the node tests of the onnx package, and downloads MiniLM.
"""

import os
import subprocess
import sys
import warnings

import numpy as np
import onnx
import onnxruntime
import pytest
from harness import BACKEND, PRIVATE
from onnx import helper, numpy_helper
from onnx_models import Builder, encoder, resnet, tokens
from oracle import gpuops

from gpuops.onnx import Backend, UnsupportedError, convert  # isort: skip
from gpuops.onnx._model import translate  # isort: skip

TOLERANCE = {None: 2e-5, "f16": 1e-2, "bf16": 5e-2}
long = pytest.mark.skipif(os.environ.get("GPUOPS_ONNX") != "all", reason="needs GPUOPS_ONNX=all")


@pytest.fixture(scope="module")
def gpu(daemon):
    with daemon.connect() as connection:
        yield connection


def assert_agrees(gpu, model, cases, dtype=None):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    providers = ["CPUExecutionProvider"]
    session = onnxruntime.InferenceSession(model.SerializeToString(), options, providers)
    prepared = Backend.prepare(model, connection=gpu, dtype=dtype)
    for inputs in cases:
        feeds = {info.name: x for info, x in zip(session.get_inputs(), inputs, strict=True)}
        for got, expected in zip(prepared.run(feeds), session.run(None, feeds), strict=True):
            if isinstance(expected, list):
                expected = np.float32([list(row.values()) for row in expected])
            assert (got.dtype, got.shape) == (expected.dtype, expected.shape)
            assert abs(got - expected).max() <= TOLERANCE[dtype] * abs(expected).max()
    prepared.close()


def normal(*shape):
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


@pytest.mark.parametrize("dtype", TOLERANCE)
def test_an_encoder(gpu, dtype):
    cases = [tokens(batch, length, 50) for batch, length in ((1, 16), (3, 21), (2, 1))]
    cases[1][1][1] = 0  # -3.4e38 for every key gives equal weights, and no NaN
    assert_agrees(gpu, encoder(2, 32, 2, 50), cases, dtype)


def test_spelt_out_layers_are_recognised():
    text = translate(encoder(2, 32, 2, 50), "f16").expression
    counts = {name: text.count(name) for name in ("attention(", "layer_norm(", "gelu(", " @ ")}
    assert counts == {"attention(": 2, "layer_norm(": 5, "gelu(": 2, " @ ": 8}


@pytest.mark.parametrize("dtype", [None, "f16"])
def test_a_residual_network(gpu, dtype):
    images = np.random.default_rng(0).integers(256, size=(2, 37, 32, 3), dtype=np.uint8)
    assert_agrees(gpu, resnet((3, 1), 8, 10), [[images], [images[:1, :20]]], dtype)


def test_calls_in_flight_together_give_their_own_results(gpu, tmp_path):
    images = np.random.default_rng(0).integers(256, size=(12, 1, 1, 20, 20, 3), dtype=np.uint8)
    texts = [tokens(2, 16, 50, seed) for seed in range(12)]
    for model, calls in (encoder(1, 32, 2, 50), texts), (resnet((2, 1), 8, 10), images):
        convert(model, tmp_path / "f", "f16")
        gpu.load("model", tmp_path / "f")
        function = gpu.function("model")
        alone = [function(*inputs) for inputs in calls]
        for _ in range(5):  # batching starts after some runs
            jobs = [function.submit(*inputs) for inputs in calls]
            assert np.allclose([job.wait() for job in jobs], alone, rtol=0, atol=0.005)
    gpu.remove("model")


@pytest.mark.parametrize("dtype", [None, "f16"])
def test_a_decoder_block(gpu, dtype):
    b = Builder()
    x = b.input("x", np.float32, "batch", "tokens", 16)
    x = b.Mul(x, b.Div(1.0, b.Sqrt(b.Add(b.ReduceMean(b.Mul(x, x), axes=[-1]), 1e-6))))
    q, k, v = (
        b.reshape_end(part, 2, 8) for part in b.Split(b.linear(x, 16, 48), axis=2, outputs=3)
    )
    scores = b.MatMul(b.Transpose(q, perm=[0, 2, 1, 3]), b.Transpose(k, perm=[0, 2, 3, 1]))
    ends = b.Concat(b.length(x, 1), b.length(x, 1), axis=0)
    seen = b.Slice(np.tri(32, dtype=bool), [0, 0], ends)
    weights = b.Softmax(b.Where(seen, b.Mul(scores, 0.3), -3e38), axis=3)
    y = b.MatMul(weights, b.Transpose(v, perm=[0, 2, 1, 3]))
    inner = b.Mul(b.Add(y, b.Mul(b.Pow(y, 3.0), 0.044715)), 0.7978846)
    model = b.model(y=b.Mul(b.Mul(y, 0.5), b.Add(b.Tanh(inner), 1.0)), weights=weights)
    text = translate(model).expression
    assert all(name in text for name in ("rms_norm(", "attention(", "gelu_tanh("))
    assert_agrees(gpu, model, [[normal(2, 7, 16)], [normal(1, 20, 16)]], dtype)


GRAPHS = {
    "reshape": lambda b, x: b.Reshape(x, b.Concat([0, -1], b.Shape(x, start=3), axis=0)),
    "slice": lambda b, x: b.Slice(x, b.Div(b.Neg(b.Shape(x, start=3)), [2]), [-99], [3], [-2]),
    "slice from before": lambda b, x: b.Slice(x, [-7, -5], [-99, -99], [3, 1], [-1, -2]),
    "a bool as index": lambda b, x: b.Gather(x, b.Cast(b.Less(b.Size(x), 200), to=7), axis=1),
    "expand": lambda b, x: b.Expand(b.ReduceMax(x, [1]), b.Shape(x)),
    "pad": lambda b, x: b.Pad(x, [0, 0, -1, 2, 0, 0, 3, 1], mode="reflect"),
    "split": lambda b, x: b.Split(x, axis=3, num_outputs=2, outputs=2)[1],
    "resize": lambda b, x: b.Resize(x, "", [1, 1, 2.5, 0.5], mode="cubic"),
    "nearest": lambda b, x: b.Resize(x, "", "", b.Mul(b.Shape(x), [1, 1, 3, 2])),
    "transposed": lambda b, x: b.ConvTranspose(x, b.weights(4, 3, 3, 2), strides=[2, 3], group=2),
    "same": lambda b, x: b.Conv(x, b.weights(4, 1, 2, 4), group=4, auto_pad="SAME_LOWER"),
    "pool": lambda b, x: b.AveragePool(x, kernel_shape=[3, 2], strides=[2, 2], ceil_mode=1),
    "batch norm": lambda b, x: b.BatchNormalization(x, *np.arange(16.0).reshape(4, 4)),
    "a function": lambda b, x: b.HardSwish(b.MeanVarianceNormalization(x)),
    "scatter": lambda b, x: b.ScatterND(x, [[0], [0]], b.Gather(x, [0, -1]), reduction="add"),
    "pick": lambda b, x: b.GatherElements(x, b.ArgMax(x, axis=2), axis=2),
    "top": lambda b, x: b.TopK(b.CumSum(x, 2, reverse=1), b.Shape(x, end=1), outputs=2)[1],
    "nonzero": lambda b, x: b.NonZero(b.Greater(b.Trilu(x, 1), 1.0)),
}


@pytest.mark.parametrize("name", GRAPHS)
def test_operators_on_dynamic_axes(gpu, name):
    b = Builder(19)
    model = b.model(y=GRAPHS[name](b, b.input("x", np.float32, "n", 4, "h", "w")))
    assert_agrees(gpu, model, [[normal(2, 4, 6, 8)], [normal(1, 4, 8, 7)]])


def run_on(gpu, x, shape, operator, *inputs, opset=20, **attributes):
    b = Builder(opset)
    y = getattr(b, operator)(b.input("x", x.dtype, *shape), *inputs, **attributes)
    return Backend.run_model(b.model(y=y), [x], connection=gpu).y


@pytest.mark.parametrize("length", [0, "n"])
@pytest.mark.parametrize(
    ("operator", "dtype", "expected"),
    [
        ("ReduceMin", np.float16, np.inf),
        ("ReduceMin", np.uint64, 2**64 - 1),
        ("ReduceMin", np.bool_, True),
        ("ReduceMax", np.float32, -np.inf),
        ("ReduceMax", np.int8, -128),
        ("ReduceMax", np.bool_, False),
        ("ReduceLogSumExp", np.float32, -np.inf),
    ],
)
def test_a_reduction_of_no_elements(gpu, operator, dtype, expected, length):
    y = run_on(gpu, np.zeros((2, 0), dtype), (2, length), operator, [1])
    assert (y.dtype, y.tolist()) == (dtype, [[expected]] * 2)


@pytest.mark.parametrize(
    ("operator", "attributes", "expected"),
    [
        ("LpPool", {"kernel_shape": [2]}, [50000]),
        ("GlobalLpPool", {}, [50000]),
        ("LpNormalization", {"p": 1}, [3 / 7, 4 / 7]),
    ],
)
def test_norms_of_f16_do_not_overflow_on_the_way(gpu, operator, attributes, expected):
    y = run_on(gpu, np.float16([[[30000, 40000]]]), (1, 1, 2), operator, **attributes)
    assert y.dtype == np.float16
    np.testing.assert_allclose(y[0, 0], expected, rtol=1e-3)


def test_a_scalar_and_an_empty_tensor_keep_their_shapes(gpu):
    y = run_on(gpu, np.array(-1, np.float32), (), "Celu", alpha=2.0)
    assert y.shape == () and y == pytest.approx(2 * np.expm1(-0.5))
    y = run_on(gpu, normal(3, 0), ("n", "m"), "ScatterND", [[1]], normal(1, 0))
    assert y.shape == (3, 0)


@pytest.mark.parametrize("opset", [11, 20])
@pytest.mark.parametrize("operator", ["Softmax", "LogSoftmax", "Hardmax"])
def test_activations_along_an_axis_that_may_be_empty(gpu, operator, opset):
    for shape in (2, 0, 3), (2, "n", 3):
        y = run_on(gpu, normal(2, 0, 3), shape, operator, opset=opset, axis=1)
        assert (y.dtype, y.shape) == (np.float32, (2, 0, 3))
    b = Builder(opset)
    model = b.model(y=getattr(b, operator)(b.input("x", np.float32, 2, "n", 3), axis=1))
    assert_agrees(gpu, model, [[normal(2, 4, 3)]])


@pytest.mark.parametrize(
    "options", [{"auto_pad": "SAME_LOWER", "output_padding": [1, 0]}, {"output_shape": [7, 3]}]
)
def test_the_shape_of_a_transposed_convolution_is_that_of_its_result(gpu, options):
    b = Builder(19)
    x = b.input("x", np.float32, 1, 2, 3, 4)
    y = b.ConvTranspose(x, b.weights(2, 3, 3, 2), strides=[2, 1], **options)
    y, shape = Backend.run_model(b.model(y=y, s=b.Shape(y)), normal(1, 2, 3, 4), connection=gpu)
    assert y.shape == tuple(shape) == (1, 3, *options.get("output_shape", (6, 4)))


def test_a_mask_that_replaces_scores_replaces_earlier_masks_too(gpu):
    b, low = Builder(19), float(np.finfo(np.float32).min)
    x = b.input("x", np.float32, 4, 8)
    scores = b.Add(b.MatMul(x, b.Transpose(x)), [low, low, 0, low])
    model = b.model(y=b.MatMul(b.Softmax(b.Where(np.tri(4, dtype=bool), scores, low)), x))
    assert "attention(" in translate(model).expression
    assert_agrees(gpu, model, [[normal(4, 8)]])


@pytest.mark.parametrize("opset", range(11, 23))
def test_every_opset(gpu, opset):
    b = Builder(opset)
    x = b.input("x", np.float32, "n", 3, 4)
    is_low = b.LessOrEqual(x, 0.5) if opset > 11 else b.Less(x, 0.5)
    y = b.Where(is_low, b.Softmax(x, axis=1), b.LogSoftmax(b.Clip(x, 0.0, 1.0)))
    assert_agrees(gpu, b.model(y=b.Div(y, b.ReduceL2(x))), [[normal(2, 3, 4)]])


def test_a_models_own_function_with_an_optional_input(gpu):
    model = onnx.parser.parse_model("""
        <ir_version: 10, opset_import: ["": 18, "my": 1]>
        model (float[n] x, float top) => (float[n] y, float[n] z) {
            y = my.Limit(x)
            z = my.Limit<slope = 2.0>(x, top)
        }
        <domain: "my", opset_import: ["": 18]>
        Limit <slope: float = 0.5> (x, top) => (y) {
            leaked = LeakyRelu<alpha: float = @slope>(x)
            y = Clip(leaked, , top)
        }""")
    y, z = Backend.run_model(model, [np.float32([-4, 9]), np.float32(3)], connection=gpu)
    assert (y.tolist(), z.tolist()) == ([-2, 9], [-8, 3])


@pytest.mark.filterwarnings("ignore")
def test_scikit_learn(gpu):
    to_onnx = pytest.importorskip("skl2onnx").to_onnx
    from sklearn import linear_model, neural_network, pipeline, preprocessing

    x, small = normal(60, 5), {"hidden_layer_sizes": (8,), "max_iter": 20, "random_state": 0}
    labels = (x[:, 0] > 0) * 7 + (x[:, 1] > 0)
    for estimator, y in [
        (neural_network.MLPClassifier(**small), labels),
        (neural_network.MLPClassifier(**small), labels % 2),
        (neural_network.MLPRegressor(**small), x[:, 0]),
        (linear_model.LogisticRegression(), labels),
        (linear_model.LogisticRegression(), labels % 2),
        (linear_model.Ridge(), x[:, :2]),
    ]:
        fitted = pipeline.make_pipeline(preprocessing.StandardScaler(), estimator).fit(x, y)
        assert_agrees(gpu, to_onnx(fitted, x), [[x], [x[:1]]])


def test_the_command_with_external_data(gpu, tmp_path):
    model, path = encoder(1, 32, 2, 50), tmp_path / "model.onnx"
    expected = Backend.run_model(model, tokens(2, 5, 50), connection=gpu, dtype="f16").embedding
    onnx.save(model, path, save_as_external_data=True, location="weights.bin")
    command = [sys.executable, "-m", "gpuops.onnx", path, "-o", tmp_path / "f", "--dtype", "f16"]
    subprocess.run(command, check=True, env=os.environ | {"PYTHONPATH": str(PRIVATE / "python")})
    gpu.load("encoder", tmp_path / "f")
    ids, mask = tokens(2, 5, 50)
    embed = gpu.function("encoder")
    assert np.array_equal(embed(mask=mask, input_ids=ids.astype(np.int32)), expected)
    with pytest.raises(gpuops.Error, match=r"mask must have shape \(-1, -1\), not \(5,\)"):
        embed(ids, mask[0])
    with pytest.raises(gpuops.Error, match="input_ids must be i64, not f64"):
        embed(ids / 2, mask)
    gpu.remove("encoder")

    (tmp_path / "inner").mkdir()
    escaping = onnx.load(path, load_external_data=False)
    for tensor in escaping.graph.initializer:
        for entry in tensor.external_data[:1]:
            entry.value = "../weights.bin"
    (tmp_path / "inner/m.onnx").write_bytes(escaping.SerializeToString())
    (tmp_path / "cut.onnx").write_bytes(path.read_bytes()[:-9])
    for bad in "inner/m.onnx", "cut.onnx":
        with pytest.raises(gpuops.Error, match="is no valid ONNX model"):
            convert(tmp_path / bad, tmp_path / "g")
    with pytest.raises(gpuops.Error, match="would overwrite the model"):
        convert(path, path)


def test_all_that_is_unsupported_is_named_at_once(tmp_path):
    b = Builder(18)
    x, axes = b.input("x", np.float32, 1, 4, 4), b.input("axes", np.int64, 1)
    y = b.Unique(b.Relu(b.Det(x)))
    pooled = b.MaxPool(x, kernel_shape=[2], outputs=2)[1]
    model = b.model(y=y, pooled=pooled, z=b.Custom(x, domain="my"), sums=b.ReduceSum(x, axes))
    with pytest.raises(UnsupportedError) as refusal:
        convert(model, tmp_path / "f")
    assert str(refusal.value).partition(": ")[2].split("; ") == [
        "Det",
        "Unique",
        "MaxPool with the output 'Indices'",
        "my.Custom",
        "ReduceSum with 'axes' that is not a constant",
    ]
    assert not any(tmp_path.iterdir())


def test_weights_that_f16_cannot_hold_are_refused():
    b = Builder()
    model = b.model(y=b.MatMul(b.input("x", np.float32, 2), [1e5, 1]))
    with pytest.raises(UnsupportedError, match="too large for f16"):
        translate(model, "f16")


def test_the_backend_takes_constants_from_each_run(gpu):
    b, x, names = Builder(18), normal(2, 3), len(gpu.ls())
    model = b.model(y=b.ReduceSum(b.input("x", np.float32, 2, 3), b.input("axes", np.int64, 1)))
    prepared = Backend.prepare(model, connection=gpu)
    for axis in 0, 1, 1:
        assert np.allclose(prepared.run([x, np.array([axis])])["y"], x.sum(axis, keepdims=True))
    del prepared
    negate = helper.make_node("Neg", ["x"], ["y"])
    assert np.array_equal(Backend.run_node(negate, [x], connection=gpu)[0], -x)
    assert len(gpu.ls()) == names


# Their tolerance is one step of f16, and their own values are rounded at each operation.
F16_SLACKS = dict.fromkeys(
    (f"test_attention_4d_{name}" for name in ("fp16", "causal_fp16", "causal_fp16_expanded")),
    4 if BACKEND == "cuda" else 2,
)


def agrees(case, got, expected, f16_slack):
    if (got.dtype, got.shape) != (expected.dtype, expected.shape):
        return False
    if got.dtype.kind in "biu":
        return np.array_equal(got, expected)
    # For bfloat16, as onnx's own runner does.
    rtol = {"bfloat16": max(case.rtol, 2**-6), "float16": case.rtol * f16_slack}
    rtol = rtol.get(got.dtype.name, case.rtol)
    return np.allclose(got.astype(float), expected.astype(float), rtol, case.atol, True)


def node_test_outcome(gpu, case):
    def array(value):
        is_tensor = isinstance(value, onnx.TensorProto)
        return numpy_helper.to_array(value) if is_tensor else np.asarray(value)

    try:
        prepared = Backend.prepare(case.model, connection=gpu)
        runs = [(prepared.run(list(map(array, given))), wanted) for given, wanted in case.data_sets]
    except UnsupportedError:
        return "refused"
    pairs = [
        pair for results, wanted in runs for pair in zip(results, map(array, wanted), strict=True)
    ]
    for outcome, f16_slack in ("passed", 1), ("close", F16_SLACKS.get(case.name, 1)):
        if all(agrees(case, *pair, f16_slack) for pair in pairs):
            return outcome
    return "wrong"


@long
@pytest.mark.timeout(900)
def test_node_tests_pass_or_are_refused(gpu):
    from onnx.backend.test.loader import load_model_tests

    with warnings.catch_warnings(action="ignore"):
        cases = load_model_tests(kind="node")
    names = {outcome: [] for outcome in ("passed", "close", "refused", "wrong")}
    for case in cases:
        names[node_test_outcome(gpu, case)].append(case.name)
    print(f"{len(names['passed'])} of {len(cases)} node tests pass. Close: {names['close']}")
    assert not names["wrong"] and len(names["passed"]) >= 850


@long
@pytest.mark.parametrize("dtype", [None, "f16"])
def test_minilm(gpu, dtype):
    from huggingface_hub import hf_hub_download

    model = onnx.load(hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"))
    cases = [tokens(batch, length, 30522) for batch, length in ((1, 16), (3, 37), (2, 128), (5, 2))]
    assert_agrees(gpu, model, [(ids, mask, ids % 2) for ids, mask in cases], dtype)
