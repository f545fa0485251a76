"""Runs on an earlier release: `python old_outbox.py URL`. It commits the outbox calls that it reads."""

import sqlite3
import sys
from datetime import UTC, datetime, timedelta  # noqa: F401
from pathlib import Path

import psycopg

import mqdelay
from mqdelay.outbox import Outbox

assert Path(mqdelay.__file__).is_relative_to(Path.cwd()), "this is not the released code"
url = sys.argv[1]
is_sqlite = url.startswith("sqlite")
with sqlite3.connect(url.removeprefix("sqlite:///")) if is_sqlite else psycopg.connect(url) as connection:
    outbox = Outbox(connection)
    exec(sys.stdin.read())
