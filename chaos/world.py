"""One run's servers and processes."""

import json
import random
import subprocess
import sys
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

from chaos.history import Crash, History, Journal, Ready
from chaos.processes.stage import TOPIC, Orders
from harness import Proxy, RabbitCluster, Server

ROOT = Path(__file__).parents[1]
START_SECONDS = 60
STOP_SECONDS = 45


class Process:
    """A place for one program, which may be filled several times."""

    def __init__(self, world: "World", name: str, command: Callable[..., list[str]]) -> None:
        self.name = name
        self._world = world
        self._command = command
        self._popen: subprocess.Popen | None = None
        world.callback(self.kill)

    def start(self, **changes: Any) -> None:
        with (self._world.folder / f"{self.name}.log").open("ab") as log:
            command = [sys.executable, "-m", *self._command(**changes)]
            self._popen = subprocess.Popen(command, cwd=ROOT, stdout=log, stderr=log)

    def wait_until_ready(self) -> None:
        if not self._world.wait_for(lambda history: Ready(self._popen.pid) in history[Ready], START_SECONDS):
            raise RuntimeError(f"{self.name} did not start: see its log in {self._world.folder}")

    def kill(self) -> None:
        if popen := self._take():
            popen.kill()
            popen.wait()

    def terminate(self) -> None:
        if popen := self._take():
            popen.terminate()
            with suppress(subprocess.TimeoutExpired):
                popen.wait(STOP_SECONDS)
            popen.kill()
            if popen.wait():
                self._world.record(Crash(self.name, f"SIGTERM ended in status {popen.returncode}"))

    def _take(self) -> subprocess.Popen | None:
        popen, self._popen = self._popen, None
        if popen and popen.poll() is not None:
            self._world.record(Crash(self.name, f"it exited by itself with status {popen.returncode}"))
            return None
        return popen


class World(ExitStack):
    url: str
    """The backend, with no proxy in the way."""
    cluster: RabbitCluster

    def __init__(self, folder: Path, seed: str, rate: float) -> None:
        super().__init__()
        self.folder = folder
        self.random = random.Random(seed)
        self.rate = rate
        self.record = self.enter_context(Journal(folder, "schedule")).write
        self.servers: list[Server] = []
        self.proxies: list[Proxy] = []
        self.roles: dict[str, list[Process]] = {"worker": [], "daemon": [], "publisher": []}
        self.groups: set[str] = set()
        self.topics = [TOPIC]
        self.is_limited = False
        self.recent = History()
        """What has happened since the last fault began. It is polled, and so is kept small."""

    @property
    def ends(self) -> list[str]:
        """The names of the publishers and the workers, unless some of those only stand by."""
        workers = [] if self.is_limited else self.roles["worker"]
        return [process.name for process in self.roles["publisher"] + workers]

    def wait_for(self, condition: Callable[[History], object], seconds: float, pause: float = 0.3) -> bool:
        deadline = time.monotonic() + seconds
        while not condition(self.recent.catch_up(self.folder)):
            if time.monotonic() > deadline:
                return False
            time.sleep(pause)
        return True

    def serve(self, server: Server) -> Server:
        self.servers.append(self.enter_context(server))
        return server

    def through_proxy(self, url: str) -> str:
        self.proxies.append(self.enter_context(Proxy(url)))
        return self.proxies[-1].url

    def add(self, role: str, module: str, url: str, **orders: Any) -> None:
        name = f"{role}-{len(self.roles[role]) + 1}"

        def command(**changes: Any) -> list[str]:
            given = Orders(name, str(self.folder), url, str(self.random.random()), **orders | changes)
            return [f"chaos.processes.{module}", json.dumps(asdict(given))]

        self.roles[role].append(Process(self, name, command))
        if "group" in orders:
            self.groups.add(orders["group"])

    def add_daemon(self, *arguments: str) -> None:
        name = f"{arguments[0]}-{len(self.roles['daemon']) + 1}"
        self.roles["daemon"].append(Process(self, name, lambda: ["mqdelay", *arguments]))

    def start(self) -> None:
        """Workers first, since a group gets its copies only from its first subscription."""
        for role, processes in self.roles.items():
            for process in processes:
                process.start()
            if role != "daemon":
                for process in processes:
                    process.wait_until_ready()
