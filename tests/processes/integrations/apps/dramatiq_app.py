import os

import dramatiq
from dramatiq.middleware import CurrentMessage, Retries

from mqdelay.integrations.dramatiq import Broker
from tests.processes.integrations.apps.journal import note


class Witness(dramatiq.Middleware):
    def before_delay_message(self, broker, message):
        note("received", label=message.args[0], eta=message.options["eta"] / 1000)


def make_actor(url, **options):
    broker = Broker(url=url, middleware=[Retries(), CurrentMessage(), Witness()], **options)

    @dramatiq.actor(broker=broker)
    def job(label, failures=0, pause_ms=500):
        retries = CurrentMessage.get_current_message().options.get("retries", 0)
        note("ran", label=label, retries=retries)
        if retries < failures:
            raise dramatiq.Retry(delay=pause_ms)

    return job


if "JOURNAL" in os.environ:  # In the worker.
    broker = make_actor(os.environ["MQDELAY_URL"]).broker
