"""Semantic search over HTTP. README.md says how to run it."""

import hashlib
from collections.abc import Callable
from pathlib import Path

import gpuops
import numpy as np
from flask import Flask, abort, request

MAX_RESULTS = 100
MODEL = "minilm"
COLUMNS = {"key": "i64", "id": "S15", "tenant": "S64", "text": "S2000", "vector": ("f16", 384)}
# The mean of the model's output over the tokens. Id 0 is padding.
EMBED = """
mask = ids != 0
vector = sum(call(model, ids, mask, zeros_like(ids))[0] * mask.T, axis=0) / f32(sum(mask))
"""
SEARCH = """
search(c["vector"], vector, k, "cosine", where=c["tenant"] == tenant, ids=c["key"])
"""


def digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:15]


def key_of(tenant: str, passage: str) -> int:
    """It depends on the tenant, so that nobody can delete another's passage."""
    return int(digest(f"{tenant}/{passage}"), 16)


def create_app(
    folder: str = "texts",
    name: str = "passages",
    tokenize: Callable[[str], list[int]] | None = None,
) -> Flask:
    """An empty collection starts with each paragraph of each FOLDER/TENANT/*.txt."""
    # In a forked worker, the connection connects anew by itself.
    gpu = gpuops.connect()
    passages = gpu.collection(name, key="key", columns=COLUMNS)
    if tokenize is None:
        from model import load_model

        tokenize = load_model(gpu, MODEL)
    # Only a collection is on disk at once. A crash must not leave the passages without their model.
    gpu.sync()

    def embedding(text: str) -> dict[str, object]:
        """EMBED's variables. Padded texts have equal shapes more often, and then share a batch."""
        ids = tokenize(text)
        return {"model": gpu.named(MODEL), "ids": np.array([ids + [0] * (-len(ids) % 16)])}

    def store(tenant: str, text: str) -> str:
        passage, vector = digest(text), gpu.eval(EMBED + "vector", embedding(text))
        key = key_of(tenant, passage)
        passages.upsert(key=key, id=passage, tenant=tenant, text=text, vector=vector)
        return passage

    if len(passages) == 0:
        for file in sorted(Path(folder).glob("*/*.txt")):
            for paragraph in file.read_text(encoding="utf-8").split("\n\n"):
                if text := paragraph.strip():
                    store(file.parent.name, text)

    app = Flask(__name__)
    app.config["MAX_CONTENT_LENGTH"] = 1 << 16

    @app.errorhandler(gpuops.Error)
    def refuse(error: gpuops.Error) -> tuple[dict[str, str], int]:
        return {"error": str(error)}, 400 if error.status == gpuops.Status.INVALID else 503

    @app.get("/<tenant>/search")
    def search(tenant: str) -> list[dict[str, object]]:
        k = request.args.get("k", 3, type=int)
        if not 1 <= k <= MAX_RESULTS:
            abort(400, f"k must be from 1 to {MAX_RESULTS}")
        variables = {"c": passages, "k": k, "tenant": np.frombuffer(tenant.encode(), np.uint8)}
        scores, keys = gpu.eval(EMBED + SEARCH, embedding(request.args["q"]) | variables)
        score_of = dict(zip(keys.tolist(), scores.tolist(), strict=True))
        hits = passages.get(keys[keys >= 0], ["id", "text"], missing_ok=True)
        return [
            {"id": passage, "score": score_of[key], "text": text}
            for key, passage, text in zip(hits["key"], hits["id"], hits["text"], strict=True)
        ]

    @app.post("/<tenant>/passages")
    def add(tenant: str) -> tuple[dict[str, str], int]:
        return {"id": store(tenant, request.form["text"])}, 201

    @app.delete("/<tenant>/passages/<passage>")
    def delete(tenant: str, passage: str) -> tuple[str, int]:
        return "", 204 if passages.delete(key_of(tenant, passage)) else 404

    return app
