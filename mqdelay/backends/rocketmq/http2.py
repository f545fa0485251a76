"""Requests on one HTTP/2 connection. hyperframe makes the frames, and hpack the headers.

RocketMQ takes timer messages one to a call, so the cost of a call limits publishing. A general gRPC library
spends several times as long on each as the rest of mqdelay does.
"""

import asyncio
import re
from collections import deque
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any, NamedTuple, TypeAlias

import hpack
from hyperframe import frame as frames
from hyperframe.frame import SettingsFrame

Headers: TypeAlias = tuple[tuple[str, str], ...]

_PREFACE = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n"
_FRAME_START_BYTES = 9
_FRAME_BYTES = 16_384
_FIRST_WINDOW = 65_535
_WIDEST_WINDOW = 2**31 - 1
_LAST_STREAM_ID = 2**31 - 1
_REFUSED_STREAM, _CANCEL = 7, 8
_NO_TABLE = b"\x20"  # Sets the size of the server's table of headers to 0, which suits any limit of its.
_ONLY_REFERENCES = re.compile(rb"[\x80-\xfe]*")
# Small enough that the server works on the first requests while the next ones are encoded.
_WRITE_BYTES = 4096


class Unprocessed(ConnectionError):
    """The server has done nothing with the request, so it is safe to make again."""


class Response(NamedTuple):
    headers: dict[str, str]
    """With the trailers."""
    body: bytearray


@dataclass(slots=True, eq=False)
class _Stream:
    headers: Headers
    unsent: bytes | memoryview
    stays_open: bool
    answer: asyncio.Future[Response]
    answers_before: int
    timer: asyncio.TimerHandle = field(init=False)
    response: Response = field(default_factory=lambda: Response({}, bytearray()))
    id: int = 0
    credit: int = 0
    """What it may still send, beyond the window that each stream starts with."""


class Connection(asyncio.Protocol):
    _transport: asyncio.Transport

    def __init__(self) -> None:
        self.is_usable = True
        """Whether it takes new requests. If not, it closes by itself once the last one has ended."""
        self.ended_by = ""
        self._loop = asyncio.get_running_loop()
        self._streams: dict[int, _Stream] = {}
        self._unopened: deque[_Stream] = deque()
        self._sending: dict[_Stream, None] = {}
        self._next_id = 1
        self._settings = {SettingsFrame.INITIAL_WINDOW_SIZE: _FIRST_WINDOW}
        self._window = _FIRST_WINDOW
        self._received_bytes = 0
        self._answers = 0
        self._decoder = hpack.Decoder()
        self._decoded: dict[bytes, Any] = {}
        self._header_frames: list[Any] = []
        self._unread = b""
        self._unwritten = bytearray()

    def request(
        self, headers: Headers, body: bytes, timeout: float, *, stays_open: bool = False
    ) -> asyncio.Future[Response]:
        """Fails with `ConnectionError` or `TimeoutError`. Cancelling the answer does not stop the request.

        One that `stays_open` is ended only once the response's body has begun.
        """
        stream = _Stream(headers, body, stays_open, self._loop.create_future(), self._answers)
        stream.timer = self._loop.call_later(timeout, self._time_out, stream)
        self._unopened.append(stream)
        if self.is_usable:
            self._send_what_fits()
        else:
            self._end(stream, Unprocessed(self.ended_by))
        return stream.answer

    def abort(self, reason: str) -> None:
        """Does not wait to flush the socket, which a silent server never lets it do."""
        self.is_usable = False
        for stream in list(self._streams.values()):
            self._end(stream, ConnectionError(reason))
        self._retire(reason, 0)

    def connection_made(self, transport: Any) -> None:
        self._transport = transport
        self._unwritten += _PREFACE
        settings = {SettingsFrame.ENABLE_PUSH: 0, SettingsFrame.INITIAL_WINDOW_SIZE: _WIDEST_WINDOW}
        self._write(SettingsFrame(settings=settings))
        self._write(frames.WindowUpdateFrame(0, _WIDEST_WINDOW - _FIRST_WINDOW))
        self._flush()

    def connection_lost(self, error: Exception | None) -> None:
        self.abort(str(error or "the server closed it"))

    def data_received(self, data: bytes) -> None:
        unread = memoryview(self._unread + data)
        try:
            while len(unread) >= _FRAME_START_BYTES:
                frame, size = frames.Frame.parse_frame_header(unread[:_FRAME_START_BYTES])
                if size > _FRAME_BYTES:
                    raise ValueError(
                        "check that this is the proxy's gRPC port, and whether it needs ?tls=true"
                    )
                if (end := _FRAME_START_BYTES + size) > len(unread):
                    break
                frame.parse_body(unread[_FRAME_START_BYTES:end])
                unread = unread[end:]
                self._on_frame(frame)
        except Exception as error:  # hyperframe and hpack have no common root.
            self.abort(f"its answer is not HTTP/2: {error}")
        self._unread = bytes(unread)
        self._send_what_fits()

    def _on_frame(self, frame: Any) -> None:
        stream, kind = self._streams.get(frame.stream_id), type(frame)
        if kind is frames.HeadersFrame or kind is frames.ContinuationFrame:
            self._on_headers(frame, stream)
        elif kind is frames.DataFrame:
            self._on_data(frame, stream)
        elif kind is frames.WindowUpdateFrame:
            if stream:
                stream.credit += frame.window_increment
            elif not frame.stream_id:
                self._window += frame.window_increment
        elif kind is frames.RstStreamFrame and stream:
            error = Unprocessed if frame.error_code == _REFUSED_STREAM else ConnectionError
            self._end(stream, error(f"the server reset the request, with code {frame.error_code}"))
        elif kind is frames.GoAwayFrame:
            reason = f"the server is closing it, with code {frame.error_code} {frame.additional_data[:200]!r}"
            self._retire(reason, frame.last_stream_id)
        elif kind is SettingsFrame and "ACK" not in frame.flags:
            self._settings |= frame.settings
            self._write(SettingsFrame(flags=["ACK"]))
        elif kind is frames.PingFrame and "ACK" not in frame.flags:
            self._write(frames.PingFrame(0, frame.opaque_data, flags=["ACK"]))

    def _on_headers(self, frame: Any, stream: _Stream | None) -> None:
        self._header_frames.append(frame)
        if "END_HEADERS" not in frame.flags:
            return
        parts, self._header_frames = self._header_frames, []
        headers = self._decode(b"".join([part.data for part in parts]))  # Even if its stream has ended.
        if stream:
            stream.response.headers.update(headers)
            if "END_STREAM" in parts[0].flags:
                self._end(stream)

    def _decode(self, block: bytes) -> Any:
        """A block that only refers to the decoder's table means the same until another changes that."""
        if (headers := self._decoded.get(block)) is None:
            headers = self._decoder.decode(block)
            if _ONLY_REFERENCES.fullmatch(block):
                self._decoded[block] = headers
            else:
                self._decoded.clear()
        return headers

    def _on_data(self, frame: Any, stream: _Stream | None) -> None:
        self._received_bytes += frame.body_len
        if self._received_bytes > _WIDEST_WINDOW // 2:
            self._write(frames.WindowUpdateFrame(0, self._received_bytes))
            self._received_bytes = 0
        if stream:
            stream.response.body.extend(frame.data)
            if "END_STREAM" in frame.flags:
                self._end(stream)
            elif stream.stays_open:
                stream.stays_open, self._sending[stream] = False, None

    def _send_what_fits(self) -> None:
        most = self._settings.get(SettingsFrame.MAX_CONCURRENT_STREAMS, _LAST_STREAM_ID)
        while self._unopened and len(self._streams) < most:
            self._open(self._unopened.popleft())
        for stream in list(self._sending):
            self._send_body(stream)

    def _open(self, stream: _Stream) -> None:
        stream.id, self._next_id = self._next_id, self._next_id + 2
        self._streams[stream.id], self._sending[stream] = stream, None
        self._write(frames.HeadersFrame(stream.id, _encode(stream.headers), flags=["END_HEADERS"]))
        if self._next_id > _LAST_STREAM_ID:
            self._retire("it has used all of its stream numbers", stream.id)

    def _send_body(self, stream: _Stream) -> None:
        while stream in self._sending:
            window = min(self._window, self._settings[SettingsFrame.INITIAL_WINDOW_SIZE] + stream.credit)
            size = max(0, min(len(stream.unsent), _FRAME_BYTES, window))
            if stream.unsent and not size:
                return
            frame = frames.DataFrame(stream.id, bytes(stream.unsent[:size]))
            stream.unsent = memoryview(stream.unsent)[size:]
            stream.credit -= size
            self._window -= size
            if not stream.unsent:
                del self._sending[stream]
                if not stream.stays_open:
                    frame.flags.add("END_STREAM")
            self._write(frame)

    def _time_out(self, stream: _Stream) -> None:
        self._end(stream, TimeoutError())
        if self._answers == stream.answers_before:
            self.abort("the server fell silent")
        self._send_what_fits()

    def _end(self, stream: _Stream, error: Exception | None = None) -> None:
        stream.timer.cancel()
        if not stream.id:
            self._unopened.remove(stream)
        elif isinstance(error, TimeoutError) or (
            not error and (stream.stays_open or stream in self._sending)
        ):
            self._write(frames.RstStreamFrame(stream.id, _CANCEL))
        self._streams.pop(stream.id, None)
        self._sending.pop(stream, None)
        if not error:
            self._answers += 1
        if not stream.answer.done():
            stream.answer.set_exception(error) if error else stream.answer.set_result(stream.response)
        if not (self.is_usable or self._streams):
            self._transport.abort()

    def _retire(self, reason: str, last_id: int) -> None:
        """Only the streams up to `last_id` go on."""
        self.is_usable, self.ended_by = False, self.ended_by or reason
        for stream in [*self._unopened, *(one for one in self._streams.values() if one.id > last_id)]:
            self._end(stream, Unprocessed(reason))
        if not self._streams:
            self._transport.abort()

    def _write(self, frame: frames.Frame) -> None:
        if not self._unwritten:
            self._loop.call_soon(self._flush)
        self._unwritten += frame.serialize()
        if len(self._unwritten) >= _WRITE_BYTES:
            self._flush()

    def _flush(self) -> None:
        unwritten, self._unwritten = self._unwritten, bytearray()
        if unwritten and not self._transport.is_closing():
            self._transport.write(unwritten)


@lru_cache(maxsize=256)
def _encode(headers: Headers) -> bytes:
    """Nothing goes into the server's table, so the same bytes serve every request with these headers."""
    literals = [hpack.NeverIndexedHeaderTuple(*pair) for pair in headers]
    return _NO_TABLE + hpack.Encoder().encode(literals, huffman=False)
