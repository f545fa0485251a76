"""Bare libraries that publish straight to a quorum queue, for the adapters to be held against."""

import json

QUEUE = "bench"
QUORUM = {"x-queue-type": "quorum"}
PERSISTENT_JSON = {"content_type": "application/json", "delivery_mode": 2}


def encode(payload: dict) -> bytes:
    return json.dumps(payload).encode()
