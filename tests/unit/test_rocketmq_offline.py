"""Names, URLs and the wire format, which need no server."""

import asyncio
import re
import socket
import subprocess
import sys
from contextlib import suppress
from itertools import product

import pytest
from hypothesis import given
from hypothesis import strategies as st

from mqdelay import Client, ConfigurationError, MqdelayError, Unsupported
from mqdelay._model.envelope import Envelope, Inbox
from mqdelay.backends.rocketmq.protocol import types_of
from mqdelay.backends.rocketmq.topology import Topology
from mqdelay.backends.rocketmq.wire import decode, encode
from tests.support import ROOT


def as_sent(envelope, group=None):
    request_type, _ = types_of("SendMessage")
    request = request_type(messages=[encode(envelope, group, {"name": "topic"}, 0, 0)])
    return request_type.FromString(request.SerializeToString()).messages[0]


def test_names_never_change():
    topology, inbox = Topology("mqdelay"), Inbox("orders", "order.unpaid")
    assert topology.topic("order.unpaid") == "mqdelay_order-unpaid_55f777560bb18b24"
    assert topology.group(inbox) == "mqdelay_orders_order-unpaid_9d81f42bda12295d"
    assert topology.dead_topic(inbox) == "mqdelay_dead_orders_order-unpaid_050cda35f6b533f9"


def test_similar_names_stay_apart_and_are_valid():
    parts = ["a", "A", "a.b", "a-b", "a_b", "b", "dead", "dead_a", "-", ".", "x" * 100, "x" * 99 + "y"]
    names = []
    for topology in map(Topology, ["n", "n_a", "-", "n" * 32]):
        names += map(topology.topic, parts)
        for inbox in map(Inbox._make, product(parts, parts)):
            names += [topology.group(inbox), topology.dead_topic(inbox)]
    assert len({name.lower() for name in names}) == len(names)
    assert all(re.fullmatch(r"\w[\w-]{0,59}", name) for name in names)


values = (
    st.text()
    | st.booleans()
    | st.integers(-(2**63), 2**63 - 1)
    | st.floats(allow_nan=False, allow_infinity=False)
)


@given(st.text(min_size=1), st.binary(), st.dictionaries(st.text(), values), st.none() | st.text())
def test_an_envelope_comes_back_whole_from_a_message_that_the_server_accepts(id, body, headers, text):
    envelope = Envelope(id, "order", body, -5, "text/plain", headers, text, text, 3, text)
    message = as_sent(envelope, "a")
    assert message.body
    assert not re.search("[\0-\x1f\x7f-\x9f]", message.properties[0].value)
    assert repr(decode(message, "order", 0)) == repr((envelope, "a"))


def test_the_body_is_the_payload_and_the_rest_is_one_property():
    message = as_sent(Envelope("7", "order", b'{"n":1}', 1000, "application/json", {"tenant": "é"}))
    assert message.body == b'{"n":1}'
    assert [(pair.name, pair.value) for pair in message.properties] == [
        ("mqdelay", '{"id":"7","due_ms":1000,"headers":{"tenant":"é"}}')
    ]


@pytest.mark.parametrize(
    ("rest", "advice"),
    [
        ("", "one proxy's host"),
        ("a:8081,b:8081", "one proxy's host"),
        ("localhost/topic", "no path"),
        ("hunter2@localhost", "both keys"),
        ("a%0Ab:hunter2@localhost", "printable ASCII"),
        ("localhost?tls=maybe", "false or true"),
        ("localhost?tls=false&cafile=ca.pem", "takes true"),
        ("localhost?lease=5s", "10s to 12h"),
        ("localhost?lease=30", "takes a duration"),
        ("localhost?leese=30s", "no option 'leese'"),
    ],
)
def test_a_wrong_url_says_why(rest, advice):
    with pytest.raises(ConfigurationError, match=advice) as failure:
        Client(f"rocketmq://{rest}")
    assert "hunter2" not in str(failure.value)


async def test_keys_without_a_store_name_the_option():
    mq = Client("rocketmq://127.0.0.1")
    with pytest.raises(Unsupported, match=r"\?keys=URL"):
        await mq.publish("order", 1, key="7")
    with pytest.raises(Unsupported, match=r"\?keys=URL"):
        await mq.cancel("order", key="7")
    await mq.close()


@pytest.mark.parametrize("turns", range(1, 12))
async def test_closing_while_it_connects_ends_the_call_and_leaves_no_socket(turns):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        mq = Client(f"rocketmq://127.0.0.1:{silent.getsockname()[1]}", timeout="1h")
        connecting = asyncio.create_task(mq._session.backend.declare([]))
        for _ in range(turns):
            await asyncio.sleep(0)
        await mq._session.backend.close()
        with pytest.raises(MqdelayError, match="closed"):
            await asyncio.wait_for(connecting, 20)
        silent.setblocking(False)
        with suppress(BlockingIOError, ConnectionError), silent.accept()[0] as accepted:  # If it got so far.
            accepted.settimeout(20)
            while accepted.recv(4096):
                pass


def test_other_backends_import_none_of_it():
    code = "import sys, mqdelay; mqdelay.Client('memory://'); print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", code], cwd=ROOT, text=True)
    assert "mqdelay.backends.memory" in modules
    assert not re.search("rocketmq|grpc|protobuf", modules)
