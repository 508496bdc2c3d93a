"""A few requests to the API server, as its administrator."""

import json
import ssl
import time
from urllib.error import HTTPError
from urllib.request import HTTPSHandler, ProxyHandler, Request, build_opener


class Api:
    def __init__(self, url, token, certificate):
        self.url, self.token = url, token
        context = ssl.create_default_context(cafile=certificate)
        self.opener = build_opener(ProxyHandler({}), HTTPSHandler(context=context))

    def open(self, method, path, body=None):
        kind = "application/strategic-merge-patch+json" if method == "PATCH" else "application/json"
        headers = {"authorization": f"Bearer {self.token}", "content-type": kind}
        data = None if body is None else json.dumps(body).encode()
        return self.opener.open(Request(self.url + path, data, headers, method=method))

    def ask(self, method, path, body=None):
        """None for an object that is gone, or is there already."""
        try:
            with self.open(method, path, body) as reply:
                return json.load(reply)
        except HTTPError as error:
            if error.code not in (404, 409):
                raise OSError(error.read()) from error

    def watch(self, path):
        """Each object now, and again whenever it changes."""
        while True:
            with self.open("GET", f"{path}?watch=true&resourceVersion=0") as reply:
                for event in map(json.loads, reply):
                    if event["type"] != "ERROR":
                        yield event["type"], event["object"]
            time.sleep(0.1)
