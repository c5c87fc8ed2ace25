"""Semantic search over HTTP. README.md says how to run it."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from flask import Flask, abort, request
from index import Index
from numpy.typing import NDArray

MAX_RESULTS = 100


def create_app(
    folder: str = "texts",
    database: str = "passages.sqlite",
    embed: Callable[[str], NDArray[Any]] | None = None,
) -> Flask:
    """A new database starts with each paragraph of each FOLDER/TENANT/*.txt."""
    if embed is None:
        from model import Model

        embed = Model()
    index = Index(Path(database))
    if index.is_new():
        for file in sorted(Path(folder).glob("*/*.txt")):
            for paragraph in file.read_text(encoding="utf-8").split("\n\n"):
                if text := paragraph.strip():
                    index.add(file.parent.name, text, embed(text))

    app = Flask(__name__)
    app.config["MAX_CONTENT_LENGTH"] = 1 << 16

    @app.get("/<tenant>/search")
    def search(tenant: str) -> list[dict[str, object]]:
        k = request.args.get("k", 3, type=int)
        if not 1 <= k <= MAX_RESULTS:
            abort(400, f"k must be from 1 to {MAX_RESULTS}")
        return index.search(tenant, embed(request.args["q"]), k)

    @app.post("/<tenant>/passages")
    def add(tenant: str) -> tuple[dict[str, int], int]:
        text = request.form["text"]
        return {"id": index.add(tenant, text, embed(text))}, 201

    @app.delete("/<tenant>/passages/<int(max=9223372036854775807):row>")
    def delete(tenant: str, row: int) -> tuple[str, int]:
        return "", 204 if index.delete(tenant, row) else 404

    return app
