"""`Topic(upgrade=)`, for a payload whose type changes while it waits."""

from datetime import date

import pytest
from pydantic import BaseModel

from mqdelay import InvalidArgument, Topic
from mqdelay.admin import Admin
from mqdelay.testing import VirtualClient
from tests.support import Recorder, dead_letters


class Unpaid(BaseModel, strict=True):
    cents: int
    since: date


def to_cents(stored):
    return stored if "cents" in stored else {"cents": stored["dollars"] * 100, "since": stored["since"]}


UNPAID = Topic("order", Unpaid, upgrade=to_cents)
OLD, NEW = {"dollars": 3, "since": "2030-01-02"}, Unpaid(cents=300, since=date(2030, 1, 2))


async def test_it_applies_wherever_a_stored_body_is_read():
    def fail(message):
        raise OSError

    told = []
    seen = Recorder(topics=[UNPAID], act=fail, retry=["1m"], on_dead=lambda dead, _: told.append(dead.body))
    async with VirtualClient(seen.worker) as mq:
        await mq.publish("order", OLD, delay="1h", key="7")
        assert (await mq.get(UNPAID, key="7")).body == NEW
        assert [one.body for one in await Admin(mq).waiting(UNPAID)] == [NEW]
        await mq.publish("order", OLD, at=mq.now.replace(year=2020), expires="1s")
        assert [run.body for run in await mq.advance("1d")] == [NEW] * 3
        [letter] = await dead_letters(mq)
    assert (seen.bodies, told, UNPAID.decode(letter.body)) == ([NEW, NEW], [NEW], NEW)
    assert b"dollars" in letter.body


def test_publishing_does_not_call_it():
    calls = []
    topic = Topic("order", Unpaid, upgrade=calls.append)
    assert UNPAID.decode(topic.encode(NEW)) == NEW
    with pytest.raises(InvalidArgument, match="cents"):
        topic.encode(OLD)
    assert calls == []


@pytest.mark.parametrize(
    ("upgrade", "reason"),
    [
        (lambda stored: stored["euros"], "upgrade= of topic 'order' failed with KeyError: 'euros'"),
        (lambda stored: stored.update(cents=1), "it returned None"),
        (lambda stored: stored, "cents: Field required"),
    ],
)
async def test_a_failed_upgrade_is_a_dead_letter_that_says_why(upgrade, reason):
    async with VirtualClient(Recorder(topics=[Topic("order", Unpaid, upgrade=upgrade)]).worker) as mq:
        await mq.publish("order", OLD)
        assert [run.outcome for run in await mq.advance("1d")] == ["dead"]
        assert reason in (await dead_letters(mq))[0].error


def test_mistakes_are_named():
    async def later(stored): ...

    for type, upgrade in [(Unpaid, later), (Unpaid, "to_cents"), (bytes, to_cents)]:
        with pytest.raises(InvalidArgument, match="upgrade="):
            Topic("order", type, upgrade=upgrade)
