"""A hub that refuses or fails, for each command that downloads."""

from http.server import BaseHTTPRequestHandler, HTTPServer
from threading import Thread

import pytest


@pytest.mark.parametrize(("command", "model"), [("render", "ideogram4"), ("expand", "someone/model")])
@pytest.mark.parametrize(
    ("status", "code", "message"),
    [
        (401, "GatedRepo", "Accept its terms"),
        (404, "RepoNotFound", "Check the name"),
        (403, "", "local folder"),
        (200, "", "local folder"),  # a proxy's page in place of the hub's answer
    ],
)
def test_a_model_that_cannot_be_fetched_gets_the_next_step(imgx, tmp_path, command, model, status, code, message):
    class Hub(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(status)
            self.send_header("X-Error-Code", code)
            self.end_headers()

    with HTTPServer(("127.0.0.1", 0), Hub) as hub:
        Thread(target=hub.serve_forever).start()
        env = {"HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}", "HF_HOME": str(tmp_path / "cache")}
        result = imgx(command, "--model", model, input="a fox", env=env, status=None)
        hub.shutdown()
    assert result.returncode == 2 and message in result.stderr and "Traceback" not in result.stderr
