"""Gives each run a new stage."""

import tempfile
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path

from benchmarks.rig.processes import RunFailed
from benchmarks.rig.servers import Servers
from benchmarks.rig.stage import Overran, Stage
from benchmarks.roster import Contender

ATTEMPTS = 3
Workload = Callable[[Stage], dict]


class Runner:
    """`folder` holds the copy of the benchmarks."""

    def __init__(self, folder: Path, servers: Servers, scale: float, profiles: Path | None) -> None:
        self._folder, self._servers, self._scale, self._profiles = folder, servers, scale, profiles
        self._needed_seconds: dict[tuple[Workload, Contender], float | None] = {}

    def measure(self, workload: Workload, contender: Contender) -> dict:
        for _ in range(ATTEMPTS):
            try:
                return self._attempt(workload, contender)
            except Overran as overran:
                self._needed_seconds[workload, contender] = overran.needed_seconds * 1.1
                print(f"{contender.label} overran the due time; starting again", flush=True)
        raise RunFailed("publishing overran the due time at every attempt")

    def _attempt(self, workload: Workload, contender: Contender) -> dict:
        with ExitStack() as cleanup:
            folder = Path(cleanup.enter_context(tempfile.TemporaryDirectory(dir=self._folder)))
            url, server_cpu = cleanup.enter_context(self._servers.empty(contender.server, folder))
            needed = self._needed_seconds.get((workload, contender))
            stage = Stage(contender, url, folder, server_cpu, self._scale, self._profiles, needed, cleanup)
            figures = workload(stage)
            self._needed_seconds[workload, contender] = stage.needed_seconds
            return figures | {"early": stage.early, "duplicates": stage.duplicates}
