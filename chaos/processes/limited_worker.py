"""The worker, under the limit that `chaos.brakes` judges."""

from functools import partial

from chaos.brakes import AT_ONCE, RATE
from chaos.processes.stage import perform
from chaos.processes.worker import work
from mqdelay import Limit

if __name__ == "__main__":
    perform(partial(work, limit=Limit(rate=f"{RATE}/s", at_once=AT_ONCE)))
