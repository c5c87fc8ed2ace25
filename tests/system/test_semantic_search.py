"""The semantic-search example under gunicorn, with stored vectors in place of the model.

semantic_search.npz holds MiniLM's vectors for the example's texts and for those below.
"""

import http.client
import json
import os
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from urllib.parse import urlencode

import numpy as np
import pytest
from harness import PRIVATE, ROOT

EXAMPLE = ROOT / "client/examples/semantic_search"
SHARPEN, WILTING = "how to sharpen a blade", "my parsley is wilting"
HERBS = "Keep herbs fresh in a glass of water."


def stored_app():
    import gpuops
    from app import MODEL, create_app

    stored = np.load(Path(__file__).with_name("semantic_search.npz"))
    ids = {text: [number] for number, text in enumerate(stored["texts"], 1)}
    # Row 0 is for padding, which the mask must keep out of the mean.
    vectors = np.vstack([np.ones(384), stored["vectors"]], dtype=np.float32)
    gpuops.connect().define(MODEL, "vectors[ids]", ["ids", "mask", "types"], {"vectors": vectors})
    return create_app(EXAMPLE / "texts", tokenize=ids.__getitem__)


@pytest.fixture
def service(start_daemon, tmp_path):
    pytest.importorskip("flask")
    pytest.importorskip("gunicorn")
    daemon = start_daemon()
    address = daemon.folder / "http"
    paths = f"{EXAMPLE}:{Path(__file__).parent}:{PRIVATE / 'python'}"
    env = {**os.environ, "GPUOPS_SOCKET": daemon.socket, "PYTHONPATH": paths}
    env["HOME"] = env["XDG_RUNTIME_DIR"] = str(daemon.folder)
    command = [sys.executable, "-m", "gunicorn", "--preload", "--workers=3"]
    # It listens already, so a request waits for gunicorn to start.
    listener = socket.create_server(str(address), family=socket.AF_UNIX)
    command += [f"--bind=fd://{listener.fileno()}", "test_semantic_search:stored_app()"]

    def ask(method, path, **form):
        connection = http.client.HTTPConnection("localhost")
        with socket.socket(socket.AF_UNIX) as connection.sock:
            connection.sock.connect(str(address))
            headers = {"Content-Type": "application/x-www-form-urlencoded"}
            connection.request(method, path, urlencode(form), headers)
            response = connection.getresponse()
            return json.load(response) if response.status in (200, 201) else response.status

    with subprocess.Popen(command, env=env, cwd=tmp_path, pass_fds=[listener.fileno()]) as gunicorn:
        listener.close()
        try:
            yield daemon, ask
        finally:
            gunicorn.terminate()


def test_workers_share_one_index(service):
    daemon, ask = service

    def found(tenant, query, k=1):
        path = f"/{tenant}/search?" + urlencode({"q": query, "k": k})
        with ThreadPoolExecutor(6) as pool:
            answers = pool.map(lambda _: ask("GET", path), range(12))
        (texts,) = {tuple(match["text"] for match in answer) for answer in answers}
        return texts

    assert "knife" in found("kitchen", SHARPEN)[0]
    assert "chisel" in found("workshop", SHARPEN)[0]
    assert len(found("kitchen", SHARPEN, k=20)) == 4
    assert found("nobody", SHARPEN) == ()

    row = ask("POST", "/kitchen/passages", text=HERBS)["id"]
    assert found("kitchen", WILTING) == (HERBS,)
    assert ask("DELETE", f"/workshop/passages/{row}") == 404

    assert ask("POST", f"/{'x' * 65}/passages", text=HERBS) == 400

    daemon.kill()
    daemon.start()
    assert found("kitchen", WILTING) == (HERBS,)
    assert ask("DELETE", f"/kitchen/passages/{row}") == 204
    assert found("kitchen", WILTING) not in ((), (HERBS,))
