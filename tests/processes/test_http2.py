"""The HTTP/2 connection against gRPC's own server, with the limits that a gateway before RocketMQ may set."""

import asyncio
import json
import os
import subprocess
import sys
from contextlib import asynccontextmanager

import pytest
from hyperframe.frame import GoAwayFrame, SettingsFrame

from mqdelay.backends.rocketmq import grpc
from mqdelay.backends.rocketmq.http2 import Connection, Unprocessed
from tests.support import eventually

SERVER = """
import json, sys, time
from concurrent.futures import ThreadPoolExecutor
import grpc

def answer(requests, context):
    request = next(requests)
    if request.startswith(b"fail "):
        context.abort(grpc.StatusCode.PERMISSION_DENIED, request[5:].decode())
    if request.startswith(b"sleep "):
        time.sleep(float(request[6:]))
    if request == b"stop":
        server.stop(grace=600)
        time.sleep(0.5)
    yield request
    list(requests)

handler = grpc.method_handlers_generic_handler("t", {"Echo": grpc.stream_stream_rpc_method_handler(answer)})
server = grpc.server(ThreadPoolExecutor(32), [handler], options=list(json.loads(sys.argv[1]).items()))
port = server.add_insecure_port("127.0.0.1:0")
server.start()
print(port, flush=True)
sys.stdin.read()
"""


@asynccontextmanager
async def connected(**options):
    # Otherwise it also refuses streams within its limit, for as long as answered ones wait to be freed.
    options["http__overload_protection"] = 0
    options = json.dumps({f"grpc.{name.replace('__', '.')}": value for name, value in options.items()})
    command = [sys.executable, "-c", SERVER, options]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as server:
        try:
            port = int(server.stdout.readline())
            _, connection = await asyncio.get_running_loop().create_connection(Connection, "127.0.0.1", port)
            assert await echo(connection, b"hello") == [b"hello"]  # Its settings have come.
            yield connection
            connection.abort("the test is over")
            await asyncio.sleep(0)
        finally:
            server.kill()


async def echo(connection, message, timeout=60, **options):
    headers = grpc.request_headers("127.0.0.1", False, "/t/Echo", 600)
    response = await connection.request(headers, grpc.request_body(message), timeout, **options)
    return [bytes(each) for each in grpc.messages_in(response)]


async def test_large_and_small_requests_keep_to_a_narrow_window_and_few_streams():
    async with connected(
        max_concurrent_streams=3,
        http2__hpack_table_size__decoder=0,
        http2__lookahead_bytes=1024,
        http2__bdp_probe=0,
    ) as link:
        messages = [os.urandom(size) for size in [0, 1, 16_379, 16_380, 70_000, 1_000_000] * 5]
        answers = await asyncio.gather(*(echo(link, message) for message in messages))
        assert answers == [[message] for message in messages]


async def test_a_request_that_the_server_turns_away_is_safe_to_repeat_and_harms_no_other():
    async with connected(max_concurrent_streams=1) as link:
        slow = asyncio.create_task(echo(link, b"sleep 600"))
        await asyncio.sleep(0)
        link._settings[SettingsFrame.MAX_CONCURRENT_STREAMS] = 2
        with pytest.raises(Unprocessed, match="code 7"):
            await echo(link, b"1")
        assert link.is_usable and not slow.done()
        slow.cancel()


async def test_a_request_that_stays_open_is_ended_by_its_answer():
    async with connected() as link:
        assert await echo(link, b"x", stays_open=True) == [b"x"]


async def test_each_failure_has_its_own_text_among_answers_that_repeat():
    async with connected(max_concurrent_streams=1) as link:
        for text in ["é 100%", "two", "two", "é 100%", "long " * 1000]:
            with pytest.raises(grpc.CallFailed) as failure:
                await echo(link, b"fail " + text.encode(), stays_open=True)
            assert (failure.value.message, failure.value.is_refusal) == (text, True)
            assert await echo(link, b"1") == await echo(link, b"1") == [b"1"]


async def test_a_request_that_began_is_finished_when_the_server_retires_the_connection():
    async with connected() as link:
        began = asyncio.create_task(echo(link, b"stop"))
        await eventually(lambda: not link.is_usable)
        assert await began == [b"stop"]
        assert link._transport.is_closing()


async def test_only_the_requests_that_a_closing_server_never_took_are_safe_to_repeat():
    async with connected(max_concurrent_streams=2) as link:
        calls = [asyncio.create_task(echo(link, b"sleep 600")) for _ in range(3)]
        await asyncio.sleep(0)
        link._on_frame(GoAwayFrame(last_stream_id=3))
        link.abort("it broke")
        errors = await asyncio.gather(*calls, return_exceptions=True)
        assert list(map(type, errors)) == [ConnectionError, Unprocessed, Unprocessed]


async def test_the_last_stream_number_retires_the_connection():
    async with connected() as link:
        link._next_id = 2**31 - 1
        assert await echo(link, b"last") == [b"last"]
        assert not link.is_usable and link._transport.is_closing()


async def test_a_timeout_ends_the_connection_only_if_nothing_was_answered_meanwhile():
    async with connected() as link:
        slow = asyncio.create_task(echo(link, b"sleep 600", timeout=600))
        await asyncio.sleep(0)
        [stream] = link._streams.values()
        await echo(link, b"1")
        link._time_out(stream)
        with pytest.raises(TimeoutError):
            await slow
        assert await echo(link, b"2") == [b"2"]

        with pytest.raises(TimeoutError):
            await echo(link, b"sleep 600", timeout=0.05)
        assert not link.is_usable


async def test_a_server_that_speaks_another_protocol_is_named():
    def answer(_, writer):
        writer.write(b"HTTP/1.1 400 Bad Request\r\n\r\n")
        writers.append(writer)

    writers = []
    async with await asyncio.start_server(answer, "127.0.0.1", 0) as server:
        address = server.sockets[0].getsockname()
        _, link = await asyncio.get_running_loop().create_connection(Connection, *address)
        with pytest.raises(ConnectionError, match="not HTTP/2"):
            await echo(link, b"1")
        writers[0].close()
