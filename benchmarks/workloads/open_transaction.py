"""Another workload on PostgreSQL, while a session keeps a snapshot open, as a backup does."""

import psycopg

from benchmarks.rig.runner import Workload
from benchmarks.rig.stage import Stage


def beside_open_transaction(workload: Workload, stage: Stage, **arguments) -> dict:
    with psycopg.connect(stage.url) as backup:
        backup.isolation_level = psycopg.IsolationLevel.REPEATABLE_READ
        backup.execute("SELECT 1")
        return workload(stage, **arguments)
