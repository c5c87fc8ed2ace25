"""Semantic search over HTTP. README.md says how to run it."""

import hashlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import gpuops
from flask import Flask, abort, request
from numpy.typing import NDArray

MAX_RESULTS = 100
COLUMNS = {"key": "S81", "tenant": "S64", "text": "S2000", "vector": ("f16", 384)}


def create_app(
    folder: str = "texts",
    name: str = "passages",
    embed: Callable[[str], NDArray[Any]] | None = None,
) -> Flask:
    """An empty collection starts with each paragraph of each FOLDER/TENANT/*.txt."""
    if embed is None:
        from model import Model

        embed = Model()
    # In a forked worker, the connection connects anew by itself.
    passages = gpuops.connect().collection(name, key="key", columns=COLUMNS)

    def store(tenant: str, text: str) -> str:
        """The key starts with the tenant, so that nobody can delete another's passage."""
        passage = hashlib.sha256(text.encode()).hexdigest()[:16]
        passages.upsert(key=f"{tenant}/{passage}", tenant=tenant, text=text, vector=embed(text))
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
        query = embed(request.args["q"])
        hits = passages.search(
            "vector", query, k, "cosine", "tenant == t", variables={"t": tenant}, select=["text"]
        )
        return [
            {"id": key.split("/")[-1], "score": float(score), "text": text}
            for key, score, text in zip(hits["key"], hits["score"], hits["text"], strict=True)
        ]

    @app.post("/<tenant>/passages")
    def add(tenant: str) -> tuple[dict[str, str], int]:
        return {"id": store(tenant, request.form["text"])}, 201

    @app.delete("/<tenant>/passages/<passage>")
    def delete(tenant: str, passage: str) -> tuple[str, int]:
        return "", 204 if passages.delete(f"{tenant}/{passage}") else 404

    return app
