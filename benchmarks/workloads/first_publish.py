"""A process that starts, publishes once and exits, as a cron script does."""

import time

from benchmarks.rig.stage import Stage
from benchmarks.roster import APP


def first_publish(stage: Stage, library: str) -> dict:
    """An earlier process has set the broker up."""
    stage.spawn("setup", f"python -m {APP}.one_publish mqdelay").finish()
    began = time.perf_counter()
    stage.spawn("command", f"python -m {APP}.one_publish {library}").finish()
    seconds = time.perf_counter() - began
    return {"publish_ms": float((stage.folder / "seconds").read_text()) * 1000, "process_ms": seconds * 1000}
