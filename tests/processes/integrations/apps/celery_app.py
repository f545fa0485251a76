import os

from celery import Celery, signals
from kombu import Exchange, Queue

from mqdelay.integrations.celery import install
from tests.processes.integrations.apps.journal import note


class Shop(Celery):
    def send_task(self, name, args=None, kwargs=None, **options):
        if options.get("countdown") == "next month":
            options["countdown"] = 30 * 86400
        return super().send_task(name, args, kwargs, **options)


def make_app(url, app_class=Celery, **options):
    app = app_class("test", set_as_current=False)
    install(app, **options)  # Before any configuration.
    app.conf.update(
        broker_url=url,
        timezone="Asia/Tokyo",
        worker_enable_remote_control=False,
        task_default_queue="classic",
        task_queues=[
            Queue("classic", Exchange("classic"), "classic", max_priority=9),
            # With this pair, Celery would use delay queues of its own.
            Queue(
                "quorum", Exchange("jobs", "topic"), "jobs.all", queue_arguments={"x-queue-type": "quorum"}
            ),
        ],
    )

    @app.task(name="job", bind=True, shared=False)
    def job(self, label, failures=0):
        note("ran", label=label, retries=self.request.retries, eta=self.request.eta)
        if self.request.retries < failures:
            raise self.retry(countdown=0.5)

    @app.task(name="retry_next_month", bind=True, shared=False)
    def retry_next_month(self):
        try:
            self.retry(countdown=30 * 86400)
        finally:
            note("retrying")

    return app


if "JOURNAL" in os.environ:  # In the worker.
    app = make_app(os.environ["MQDELAY_URL"])
    signals.worker_ready.connect(lambda **_: note("ready"), weak=False)
    signals.task_received.connect(lambda request, **_: note("received", args=request.args), weak=False)
