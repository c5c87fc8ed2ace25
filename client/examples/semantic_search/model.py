"""Embeddings from sentence-transformers/all-MiniLM-L6-v2, in its ONNX form: no PyTorch needed."""

import numpy as np
import onnxruntime  # type: ignore
from huggingface_hub import hf_hub_download  # type: ignore
from numpy.typing import NDArray
from tokenizers import Tokenizer  # type: ignore

REPOSITORY = "Xenova/all-MiniLM-L6-v2"


class Model:
    def __init__(self) -> None:
        self.tokenizer = Tokenizer.from_file(
            hf_hub_download(REPOSITORY, "tokenizer.json")
        ).compile()
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 1  # a pool of threads would not survive the fork
        weights = hf_hub_download(REPOSITORY, "onnx/model.onnx")
        self.session = onnxruntime.InferenceSession(weights, options)

    def __call__(self, text: str) -> NDArray[np.float32]:
        """Of the text's first 128 tokens."""
        ids = np.array([self.tokenizer.encode(text, padding=None).ids])
        inputs = {"input_ids": ids, "attention_mask": ids * 0 + 1, "token_type_ids": ids * 0}
        vector: NDArray[np.float32] = self.session.run(None, inputs)[0][0].mean(axis=0)
        return vector
