"""Publishes are encoded exactly as pika would encode them."""

import copy
from unittest import mock

import pika
from hypothesis import given, seed
from hypothesis import strategies as st

from mqdelay.backends.rabbitmq.sending import frames
from mqdelay.backends.rabbitmq.topology.routing import Router

texts = st.none() | st.text(max_size=20)
headers = st.none() | st.dictionaries(
    st.text(max_size=8), st.text() | st.integers(-(2**62), 2**62), max_size=3
)
properties = st.builds(
    pika.BasicProperties, content_type=texts, content_encoding=texts, headers=headers, message_id=texts
)


@seed(1)
@given(properties, st.binary(max_size=40), st.integers(0, 10**10), st.sampled_from(["ttl", "plugin"]))
def test_the_frames_are_those_of_basic_publish(properties, body, wait_ms, strategy):
    route, written = Router("mqdelay", strategy).route("topics", wait_ms), []
    connection = mock.Mock(_body_max_length=16, _output_marshaled_frames=lambda parts: written.append(parts))
    connection._marshal_message = pika.connection.Connection._marshal_message.__get__(connection)
    channel = pika.channel.Channel(connection, 7, lambda _: None)
    channel._set_state(channel.OPEN)

    merged = copy.copy(properties)
    merged.headers = {**route.headers, **(properties.headers or {})}
    channel.basic_publish(route.exchange, "order", body, merged)
    frames.publish(channel, route, "order", properties, body)

    theirs, ours = map(b"".join, written)
    assert ours == theirs
