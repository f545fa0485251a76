"""A gRPC channel that sends the frames of concurrent calls together.

RocketMQ takes timer messages one to a call, and grpclib makes two system calls for each.
"""

import asyncio
from typing import Any

from grpclib.client import Channel, Handler
from grpclib.protocol import H2Protocol

# Small enough that the server works on the first calls while the next ones are encoded.
_WRITE_BYTES = 4096


class CoalescingChannel(Channel):
    def _protocol_factory(self) -> H2Protocol:
        return _CoalescingProtocol(Handler(), self._config, self._h2_config)


class _CoalescingProtocol(H2Protocol):
    def connection_made(self, transport: Any) -> None:
        super().connection_made(_CoalescingTransport(transport))


class _CoalescingTransport(asyncio.WriteTransport):
    """Holds small writes until the loop's next turn."""

    def __init__(self, transport: asyncio.Transport) -> None:
        self._transport = transport
        self._unsent: list[bytes] = []
        self._unsent_bytes = 0

    def write(self, data: Any) -> None:
        if not self._unsent:
            asyncio.get_running_loop().call_soon(self._flush)
        self._unsent.append(data)
        self._unsent_bytes += len(data)
        if self._unsent_bytes >= _WRITE_BYTES:
            self._flush()

    def close(self) -> None:
        self._flush()
        self._transport.close()

    def abort(self) -> None:
        self._transport.abort()

    def is_closing(self) -> bool:
        return self._transport.is_closing()

    def get_extra_info(self, name: str, default: Any = None) -> Any:
        return self._transport.get_extra_info(name, default)

    def _flush(self) -> None:
        unsent, self._unsent, self._unsent_bytes = self._unsent, [], 0
        if unsent and not self.is_closing():
            self._transport.write(b"".join(unsent))
