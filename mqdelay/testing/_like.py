"""Refusing what a real backend refuses, by asking that backend's own code. Nothing connects to it."""

import re
from collections.abc import Callable

from mqdelay._client.session import Session
from mqdelay._contract.schedule import Waiting
from mqdelay._contract.urls import Url, url_text
from mqdelay._model.envelope import Envelope
from mqdelay._model.errors import Unsupported
from mqdelay.backends.ledger.keys import LedgerKeys, check_postponement

# These backends insist on a place, which a test has no reason to name.
_PLACES = {"rocketmq://": "localhost:8081", "sqlite://": "/unused.db"}
_BARE_SCHEME = re.compile(r"[a-z]+://(?=[?&]|$)")


class Like:
    def __init__(self, url: Url, clock: Callable[[], int]) -> None:
        complete = _BARE_SCHEME.sub(lambda bare: bare[0] + _PLACES.get(bare[0], ""), url_text(url))
        self._real = Session.open(complete, clock=clock)

    def check_publish(self, envelope: Envelope) -> None:
        self._real.check_supported(envelope)

    def check_keys(self) -> None:
        _ = self._real.backend.keys  # Raises where there are none.
        if refusal := self._real.backend.guarantees.keys_refusal:
            raise Unsupported(refusal)

    def check_controls(self) -> None:
        _ = self._real.backend.controls  # Raises where there are none.

    def check_move(self, waiting: Waiting, due_ms: int, published_ms: int) -> None:
        if self._is_broker() and due_ms != waiting.due_ms:
            check_postponement(waiting.id, waiting.due_ms, due_ms, published_ms)

    def shown(self, waiting: Waiting) -> Waiting:
        return waiting._replace(envelope=None) if self._is_broker() else waiting

    def _is_broker(self) -> bool:
        """It cannot reach a message that waits, only the key's records."""
        return isinstance(self._real.backend.keys, LedgerKeys)
