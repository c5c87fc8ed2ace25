"""Whole models as PyTorch's two exporters write them, against ONNX Runtime.

It needs GPUOPS_ONNX=all, PyTorch, transformers and onnxscript. `-k random` downloads nothing.
"""

from functools import partial

import numpy as np
import onnx
import pytest
from onnx_models import tokens
from test_onnx import assert_agrees, gpu, long, normal  # noqa: F401 (a fixture)

pytestmark = [long, pytest.mark.timeout(900), pytest.mark.filterwarnings("ignore")]


def texts(words, with_types):
    for batch, length in (2, 12), (1, 16), (3, 37):
        ids, mask = tokens(batch, length, words)
        types = {"token_type_ids": ids % 2} if with_types else {}
        yield {"input_ids": ids, "attention_mask": mask, **types}


def images():
    return ({"pixel_values": normal(batch, 3, 224, 224)} for batch in (2, 1))


# For each name on Hugging Face: its class, how its config differs from the default, and its inputs.
MODELS = {
    "google-bert/bert-base-uncased": ("BertModel", {}, partial(texts, 30522, True)),
    "cross-encoder/ms-marco-MiniLM-L6-v2": (
        "BertForSequenceClassification",
        {"hidden_size": 384, "intermediate_size": 1536, "num_hidden_layers": 6, "num_labels": 1},
        partial(texts, 30522, True),
    ),
    "google/vit-base-patch16-224": ("ViTForImageClassification", {"num_labels": 1000}, images),
    "microsoft/resnet-50": ("ResNetForImageClassification", {"num_labels": 1000}, images),
    "openai-community/gpt2": ("GPT2LMHeadModel", {}, partial(texts, 50257, False)),
}


def export(name, is_pretrained, uses_dynamo, path):
    torch, transformers = map(pytest.importorskip, ("torch", "transformers"))
    class_name, config, cases = MODELS[name]
    model_class, example = getattr(transformers, class_name), next(cases())
    torch.manual_seed(0)

    class FirstOutput(torch.nn.Module):
        def __init__(self):
            super().__init__()
            if is_pretrained:
                self.model = model_class.from_pretrained(name)
            else:
                self.model = model_class(model_class.config_class(**config))
            self.model.config.use_cache = False

        def forward(self, *inputs):
            return self.model(**dict(zip(example, inputs, strict=True)))[0]

    axes = {0: "batch", 1: "tokens"} if "input_ids" in example else {0: "batch"}
    if uses_dynamo:
        options = {"dynamic_shapes": ((axes,) * len(example),)}
    else:
        options = {"dynamic_axes": dict.fromkeys(example, axes)}
    inputs = tuple(map(torch.from_numpy, example.values()))
    torch.onnx.export(
        FirstOutput().eval(), inputs, path, input_names=list(example), dynamo=uses_dynamo, **options
    )
    return onnx.load(path)


@pytest.mark.parametrize("exporter", ["dynamo", "torchscript"])
@pytest.mark.parametrize("weights", ["random", "pretrained"])
@pytest.mark.parametrize("name", MODELS)
def test_an_export(gpu, tmp_path, name, weights, exporter):  # noqa: F811
    model = export(name, weights == "pretrained", exporter == "dynamo", tmp_path / "model.onnx")
    cases = [list(map(np.asarray, case.values())) for case in MODELS[name][2]()]
    for dtype in None, "f16":
        assert_agrees(gpu, model, cases, dtype)
