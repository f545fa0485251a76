"""Publishes in PostgreSQL or MariaDB transactions, and rolls some of them back."""

from contextlib import suppress
from datetime import timedelta

import psycopg
import pymysql

from chaos.processes.stage import TOPIC, Stage, perform
from chaos.processes.traffic import Traffic
from harness.mariadb import login
from mqdelay import Outgoing
from mqdelay.outbox import Outbox

ROLLED_BACK_SHARE = 0.1


def connect(url: str):
    if not url.startswith("mysql"):
        return psycopg.connect(url)
    return pymysql.connect(**login(url))


async def write(stage: Stage) -> None:
    traffic = Traffic(stage)
    async for count in traffic.ticks():
        drafts, outcome = [traffic.draft() for _ in range(count)], "not sent"
        with suppress(psycopg.OperationalError, pymysql.OperationalError), connect(stage.orders.url) as db:
            Outbox(db).create_table()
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
