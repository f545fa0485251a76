"""Publishes in PostgreSQL transactions, and rolls some of them back."""

from contextlib import suppress
from datetime import timedelta

import psycopg

from chaos.processes.stage import TOPIC, Stage, perform
from chaos.processes.traffic import Traffic
from mqdelay import Outgoing
from mqdelay.outbox import Outbox

ROLLED_BACK_SHARE = 0.1


async def write(stage: Stage) -> None:
    traffic = Traffic(stage)
    async for count in traffic.ticks():
        drafts, outcome = [traffic.draft() for _ in range(count)], "not sent"
        with suppress(psycopg.OperationalError), psycopg.connect(stage.orders.url) as db:
            Outbox(db).publish_many(
                Outgoing(TOPIC, body, delay=timedelta(seconds=delay), id=id) for id, delay, body in drafts
            )
            if traffic.random.random() < ROLLED_BACK_SHARE:
                db.rollback()
            else:
                outcome = "unknown"
                db.commit()
                outcome = "confirmed"
        for draft in drafts:
            traffic.answer(draft.id, outcome)


if __name__ == "__main__":
    perform(write)
