"""Standard Webhooks, by their own library. Arguments: `send SECRET URL`, or `verify SECRET BODY HEADERS`."""

import json
import sys
from datetime import UTC, datetime, timedelta
from urllib.error import HTTPError
from urllib.request import ProxyHandler, Request, build_opener

from standardwebhooks import Webhook

action, secret, *rest = sys.argv[1:]


def send(signed, sent, at):
    headers = {
        "webhook-id": "1",
        "webhook-timestamp": str(int(at.timestamp())),
        "webhook-signature": "v1,b3RoZXI= " + Webhook(secret).sign("1", at, signed),
        "x-gitlab-event": "Push Hook",
    }
    try:
        return (
            build_opener(ProxyHandler({}))
            .open(Request(f"{rest[0]}/hooks/gitlab", sent.encode(), headers))
            .status
        )
    except HTTPError as error:
        return error.code


if action == "send":
    now = datetime.now(UTC)
    assert [send("{}", "[]", now), send("{}", "{}", now - timedelta(hours=1)), send("{}", "{}", now)] == [
        401,
        401,
        200,
    ]
else:
    assert Webhook(secret).verify(rest[0], json.loads(rest[1]))["job"] == "tiny"
