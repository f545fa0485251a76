"""A worker whose children are spawned, as on macOS and Windows."""

import os

from mqdelay.integrations.celery import install
from tests.processes.integrations.apps.celery_app import Shop
from tests.processes.integrations.apps.journal import note

app = Shop("spawned", broker=os.environ["MQDELAY_URL"])
app.conf.update(
    worker_pool_start_method="spawn", worker_enable_remote_control=False, task_default_queue="spawned"
)
install(app, namespace="mine")


@app.task(name="retry_when_spawned", bind=True)
def retry_when_spawned(self):
    try:
        self.retry(countdown=30 * 86400)
    finally:
        note("retrying", is_main_app=self.app is app)
