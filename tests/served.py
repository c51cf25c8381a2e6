"""A real server on a loopback port, in this process."""

import http.client
import json
import threading
import time
from contextlib import closing, contextmanager
from dataclasses import dataclass

import openai

from nopal.server.runner import Server, listen
from nopal.server.settings import Settings


@dataclass
class Address:
    port: int

    def client(self, api_key="none"):
        return openai.OpenAI(
            base_url=f"http://127.0.0.1:{self.port}/v1",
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

    def wait_for(self, running, waiting=0):
        for _ in range(3000):
            health = self.ask("GET", "/health")[1]
            if (health["running"], health["waiting"]) == (running, waiting):
                return
            time.sleep(0.01)
        raise AssertionError(health)


@contextmanager
def serving(model, adapters=None, **settings):
    server = Server(model, Settings(name="tiny", **settings), adapters)
    with listen("127.0.0.1", 0) as listener:
        thread = threading.Thread(target=server.run, args=([listener],))
        thread.start()
        try:
            yield Address(listener.getsockname()[1])
        finally:
            server.should_exit = True
            thread.join()
