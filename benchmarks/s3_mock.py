"""moto's S3 on an address of ours. It can be slow or away, and counts what it sends."""

import contextlib
import logging
import threading
import time
import urllib.request

from moto.moto_server.werkzeug_app import create_backend_app
from werkzeug.serving import make_server

from torchrl_vllm.net.channel import reserved_port

BUCKET, SECRET = "versions", "a-secret-that-no-log-may-show"


def environment(endpoint):
    """Without credentials, botocore would ask a cloud's metadata address for some."""
    return {
        "AWS_ENDPOINT_URL": endpoint,
        "AWS_ACCESS_KEY_ID": "tester",
        "AWS_SECRET_ACCESS_KEY": SECRET,
        "AWS_SESSION_TOKEN": SECRET,
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
    }


class S3(contextlib.ExitStack):
    """``before`` and ``after`` are called around each request, with its method and path. They may raise."""

    def __init__(self, host="127.0.0.1"):
        super().__init__()
        logging.getLogger("werkzeug").disabled = True
        self._host, self._port = host, self.enter_context(reserved_port())
        self._app, self._one_at_a_time = create_backend_app("s3"), threading.Lock()
        self.endpoint, self.sent = f"http://{host}:{self._port}", 0
        self.before = self.after = lambda method, path: None
        self._start()
        self.callback(self._stop)
        urllib.request.urlopen(
            urllib.request.Request(f"{self.endpoint}/{BUCKET}", method="PUT"), timeout=30
        ).close()

    def _start(self):
        self._server = make_server(self._host, self._port, self._answer, threaded=True)
        threading.Thread(target=self._server.serve_forever, args=(0.05,), daemon=True).start()

    def _stop(self):
        self._server.shutdown()
        self._server.server_close()

    def _answer(self, request, respond):
        what = request["REQUEST_METHOD"], request["PATH_INFO"]
        self.before(*what)
        with self._one_at_a_time:  # Its check for an existing object is not atomic otherwise.
            body = b"".join(self._app(request, respond))
            self.sent += len(body)
        self.after(*what)
        return [body]

    def away_for(self, seconds):
        """Nothing listens meanwhile. Returns the thread that ends it."""
        self._stop()
        (back := threading.Thread(target=lambda: (time.sleep(seconds), self._start()))).start()
        return back
