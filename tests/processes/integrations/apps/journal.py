"""How the frameworks' tasks tell a test that they ran. `Site.journal` reads it."""

import json
import os
import time


def note(event, **fields):
    with open(os.environ["JOURNAL"], "a") as journal:
        journal.write(json.dumps({"event": event, "at": time.time(), **fields}) + "\n")
