import http.server
import threading

import pytest

from tests.support import run_python


class CutShort(http.server.BaseHTTPRequestHandler):
    """A hub whose connection drops in the middle of every file."""

    def do_HEAD(self):
        self.send_response(200)
        for name, value in {"Content-Length": "1000", "ETag": "a" * 64, "X-Repo-Commit": "b" * 40}.items():
            self.send_header(name, value)
        self.end_headers()

    def do_GET(self):
        self.do_HEAD()
        self.wfile.write(bytes(10))


def test_an_interrupted_download_is_explained(tmp_path):
    pytest.importorskip("huggingface_hub")
    code = """
import time
import jitnet as jn
time.sleep = lambda seconds: None  # between the client's tries
try:
    jn.resnet18("timm/resnet18.a1_in1k", input_shape=(32, 32, 3))
except jn.FileAccessError as error:
    print(error)
"""
    with http.server.HTTPServer(("127.0.0.1", 0), CutShort) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        hub = {
            "HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}",
            "no_proxy": "127.0.0.1",
        }
        said = run_python(code, HF_HOME=str(tmp_path), HF_HUB_CACHE=str(tmp_path), **hub)
        server.shutdown()
    assert "Cannot download timm/resnet18.a1_in1k" in said
    assert "Try again" in said
