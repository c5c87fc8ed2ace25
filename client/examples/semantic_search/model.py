"""Puts sentence-transformers/all-MiniLM-L6-v2, in its ONNX form, into the daemon."""

import tempfile
from collections.abc import Callable
from pathlib import Path

import gpuops
import gpuops.onnx
from huggingface_hub import hf_hub_download  # type: ignore
from tokenizers import Tokenizer  # type: ignore

REPOSITORY = "Xenova/all-MiniLM-L6-v2"


def load_model(gpu: gpuops.Connection, name: str) -> Callable[[str], list[int]]:
    """Gives the tokenizer, which keeps a text's first 128 tokens."""
    if name not in {entry["name"] for entry in gpu.ls()}:
        with tempfile.TemporaryDirectory() as folder:
            file = Path(folder, "model.safetensors")
            gpuops.onnx.convert(hf_hub_download(REPOSITORY, "onnx/model.onnx"), file, "f16")
            gpu.load(name, file)
    tokenizer = Tokenizer.from_file(hf_hub_download(REPOSITORY, "tokenizer.json")).compile()
    return lambda text: tokenizer.encode(text, padding=None).ids
