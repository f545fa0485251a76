"""What the API and the worker share: a topic and a table."""

import os
import sqlite3
from contextlib import closing

from pydantic import BaseModel

from mqdelay import Topic


class Unpaid(BaseModel):
    order_id: int


UNPAID = Topic("order.unpaid", Unpaid)


def create(item: str) -> int:
    return _query("INSERT INTO orders (item) VALUES (?) RETURNING id", item)


def status(order_id: int) -> str | None:
    return _query("SELECT status FROM orders WHERE id = ?", order_id)


def close(order_id: int, status: str) -> bool:
    """Only an unpaid order changes, so a repeat, or a payment that races the deadline, does no harm."""
    update = "UPDATE orders SET status = ? WHERE id = ? AND status = 'unpaid' RETURNING id"
    return _query(update, status, order_id) is not None


def _query(sql: str, *values):
    with closing(sqlite3.connect(os.environ.get("ORDERS_DB", "orders.db"))) as db, db:
        db.execute(
            "CREATE TABLE IF NOT EXISTS orders (id INTEGER PRIMARY KEY, item, status DEFAULT 'unpaid')"
        )
        rows = db.execute(sql, values).fetchall()
    return rows[0][0] if rows else None
