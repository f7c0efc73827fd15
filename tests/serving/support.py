"""A real `trainkit serve` process."""

import http.client
import json
import re
import subprocess
import sys
import time

import openai

HELLO = [{"role": "user", "content": "hello there"}]


class Server:
    def __init__(self, *arguments, key=None):
        command = [
            sys.executable,
            "-m",
            "trainkit",
            "serve",
            *map(str, arguments),
            "--port=0",
            "--device=cpu",
        ]
        self.process = subprocess.Popen(
            command + [f"--api-key={key}"] * bool(key), stderr=subprocess.PIPE, text=True
        )
        self.log = ""
        for line in self.process.stderr:
            self.log += line
            if found := re.match(r"Serving .* at (http://.*:(\d+))", line):
                self.url, self.port = found[1], int(found[2])
                break
        else:
            raise AssertionError(self.log)
        self.client = openai.OpenAI(base_url=f"{self.url}/v1", api_key=key or "none", max_retries=0)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.process.kill()
        self.process.communicate()

    def start(self, path, body=None, **headers):
        """Returns the connection, with the reply unread. Without a body it is a GET."""
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=120)
        data = json.dumps(body) if isinstance(body, dict) else body
        connection.request("GET" if body is None else "POST", path, data, headers)
        return connection

    def ask(self, path, body=None, **headers):
        """The status, and the reply's JSON."""
        connection = self.start(path, body, **headers)
        reply = connection.getresponse()
        result = reply.status, json.loads(reply.read())
        connection.close()
        return result

    def wait_for(self, **load):
        while not load.items() <= self.ask("/health")[1].items():
            time.sleep(0.005)
