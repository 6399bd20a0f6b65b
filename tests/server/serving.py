"""Real server processes on loopback."""

import http.client
import json
import re
import subprocess
import threading
import time
from contextlib import closing, contextmanager

import openai

from tests.talk import LETTERS, MINILLM, user

CHAT = "/v1/chat/completions"
SHORT = {"model": "any", "messages": user("hi"), "max_tokens": 12, "seed": 1, "logit_bias": LETTERS}
ENDLESS = SHORT | {"max_tokens": None}


class Server:
    def __init__(self, process, key):
        self.process = process
        self.errors = ""
        while not (address := re.search(r"http://127\.0\.0\.1:(\d+)/v1", self.errors)):
            line = process.stderr.readline()
            assert line, self.errors
            self.errors += line
        self.port, self.url = int(address[1]), address[0].removesuffix("/v1")
        self.client = openai.OpenAI(base_url=address[0], api_key=key, max_retries=0)
        self.reader = threading.Thread(target=lambda: setattr(self, "errors", process.stderr.read()))
        self.reader.start()

    def chat(self, **changes):
        return self.client.chat.completions.create(**SHORT | changes)

    def text(self, **changes):
        return self.chat(**changes).choices[0].message.content

    def send(self, body, path=CHAT, method="POST", headers=()):
        """Start a request, and return its connection."""
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=300)
        connection.request(method, path, json.dumps(body) if isinstance(body, dict) else body, dict(headers))
        return connection

    def ask(self, *arguments, **keywords):
        with closing(self.send(*arguments, **keywords)) as connection:
            response = connection.getresponse()
            return response, response.read()

    def wait_for(self, running, waiting=0):
        for _ in range(3000):
            health = json.loads(self.ask(None, "/health", "GET")[1])
            if (health["running"], health["waiting"]) == (running, waiting):
                return
            time.sleep(0.01)
        raise AssertionError(health)


@contextmanager
def serving(path, *options, key="none"):
    command = [
        *MINILLM,
        "serve",
        *filter(None, [path]),
        "--port",
        "0",
        "--backend",
        "cpu",
        "-t",
        "1",
        *map(str, options),
    ]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            server = Server(process, key)
            with server.client:
                yield server
        finally:
            process.terminate()
        server.reader.join()
    assert "Traceback" not in server.errors, server.errors
