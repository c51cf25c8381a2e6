"""A real server on a loopback port, in this process."""

import http.client
import json
import socket
import threading
import time
from contextlib import closing, contextmanager
from dataclasses import dataclass

import openai

from nopal.server.catalog import Catalog
from nopal.server.runner import Server, listen
from nopal.server.settings import Settings
from nopal.server.slots import Slot

PNG = (  # of one pixel
    "iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAYAAAAfFcSJAAAA"
    "DUlEQVR42mNk+M9QDwADhgGAWjR9awAAAABJRU5ErkJggg=="
)


@dataclass
class Address:
    port: int

    @property
    def url(self):
        return f"http://127.0.0.1:{self.port}"

    def client(self, api_key="none"):
        return openai.OpenAI(
            base_url=f"{self.url}/v1",
            api_key=api_key,
            max_retries=0,
            timeout=60,
            http_client=openai.DefaultHttpxClient(trust_env=False),
        )

    def send(self, method, path, body=None, **headers):
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=60)
        data = json.dumps(body) if isinstance(body, dict) else body
        connection.request(method, path, data, {k.replace("_", "-"): v for k, v in headers.items()})
        return connection

    def ask(self, *request, **headers):
        with closing(self.send(*request, **headers)) as connection:
            response = connection.getresponse()
            return response.status, json.loads(response.read())

    def connect(self):
        """A socket with a small window, so that the server soon notices if it is not read."""
        client = socket.socket()
        client.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
        client.settimeout(60)
        client.connect(("127.0.0.1", self.port))
        return client

    def post(self, path, data, missing=0):
        """Send a request, less its last bytes, and read nothing."""
        client = self.connect()
        head = f"POST {path} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(data)}\r\n\r\n"
        client.sendall(head.encode() + data[: len(data) - missing])
        return client

    def wait_for(self, running, waiting=0):
        expected = {"status": "ok", "running": running, "waiting": waiting}
        until(lambda: self.ask("GET", "/health")[1] == expected)


def until(condition):
    for _ in range(3000):
        if condition():
            return
        time.sleep(0.01)
    raise AssertionError("it never came true")


class Steered:
    """A model whose every reply also gets the options from `steer()`. It keeps the streams."""

    def __init__(self, model, steer=dict):
        self._model, self.steer, self.streams = model, steer, []

    def __getattr__(self, name):
        method = getattr(self._model, name)
        if name not in ("chat", "generate"):
            return method

        def steered(prompt, **options):
            self.streams.append(stream := method(prompt, **options | self.steer()))
            return stream

        return steered


def pausing(wait):
    """Options under which a reply calls `wait` before each token."""

    def processor(_, logits):
        wait()
        return logits

    return {"logits_processor": processor}


def catalog_of(model, adapters=None):
    """A model that is loaded already, under the name tiny."""
    slot = Slot("tiny", model.path, {"context": model.context}, dict.fromkeys(adapters or ()))
    slot.load = lambda: {"tiny": model, **(adapters or {})}
    return Catalog([slot])


@contextmanager
def serving(model, adapters=None, **settings):
    """`model` may be a whole catalog."""
    catalog = model if isinstance(model, Catalog) else catalog_of(model, adapters)
    server = Server(catalog, Settings(**settings))
    with listen("127.0.0.1", 0) as listener:
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 1 << 15)  # not megabytes
        thread = threading.Thread(target=server.run, args=([listener],))
        thread.start()
        try:
            yield Address(listener.getsockname()[1])
        finally:
            server.should_exit = True
            thread.join()


def generating(text):
    """The least body of each route that writes a reply to this text."""
    messages, short = [{"role": "user", "content": text}], {"options": {"num_predict": 1}}
    return {
        "/v1/chat/completions": {"messages": messages, "max_tokens": 1},
        "/v1/completions": {"prompt": text, "max_tokens": 1},
        "/v1/responses": {"input": text, "max_output_tokens": 1},
        "/v1/messages": {"messages": messages, "max_tokens": 1},
        "/api/chat": {"messages": messages, "stream": False, **short},
        "/api/generate": {"prompt": text, "stream": False, **short},
    }
