"""The contenders' processes: in their own environment, outside the checkout. Reads Linux's /proc."""

import json
import os
import select
import shutil
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

ROOT = Path(__file__).parents[2]
BIN = ROOT / ".venv-bench/bin"
NODE = ROOT / "benchmarks/node"
ANSWER_TIMEOUT = 600


class RunFailed(Exception):
    """A check failed or a process died, so the run has no figures."""


def install(folder: Path) -> None:
    """Put a new wheel of mqdelay in the environment, and a copy of the benchmarks in `folder`."""
    build = [sys.executable, "-m", "hatchling", "build", "--target", "wheel", "--directory", folder]
    subprocess.run(build, cwd=ROOT, check=True, capture_output=True)
    pip = [BIN / "python", "-m", "pip", "install", "--quiet", "--no-index", "--no-deps", "--force-reinstall"]
    subprocess.run([*pip, *folder.glob("*.whl")], cwd=folder, check=True)
    shutil.copytree(ROOT / "benchmarks", folder / "benchmarks", ignore=shutil.ignore_patterns("node"))


def _command_line(command: str, profile: Path | None) -> list[str | Path]:
    program, *arguments = command.split()
    if program == "node":
        return [shutil.which("node") or "node", NODE / arguments[0]]
    script = [] if program == "python" else [BIN / program]
    profiler = ["-m", "cProfile", "-o", profile] if profile else []
    return [BIN / "python", *profiler, *script, *arguments]


class Process:
    """A command and its children. `profile` is where cProfile writes, if it should run."""

    def __init__(self, command: str, environment: dict[str, str], log: Path, profile: Path | None = None):
        self._command, self._log, self._profile = command, log, profile
        with log.open("w") as output:
            self._popen = subprocess.Popen(
                _command_line(command, profile),
                cwd=log.parent,
                env=environment,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE if "producer" in command else output,
                stderr=output,
                text=True,
                start_new_session=True,
            )
        self.pid = self._popen.pid

    def ask(self, command: str, **arguments) -> tuple:
        """Have a producer run a command. Returns its result, seconds and CPU seconds."""
        with suppress(BrokenPipeError):
            print(json.dumps([command, arguments]), file=self._popen.stdin, flush=True)
        answered, _, _ = select.select([self._popen.stdout], [], [], ANSWER_TIMEOUT)
        if not answered or not (line := self._popen.stdout.readline()):
            raise self._failure(f"did not finish {command}")
        return json.loads(line)

    def finish(self) -> None:
        with open(os.pidfd_open(self.pid)) as exit:  # `wait` looks only every 50 ms.
            select.select([exit], [], [], ANSWER_TIMEOUT)
        if self._popen.wait(1):
            raise self._failure("failed")

    def check_alive(self) -> None:
        if self._popen.poll() is not None:
            raise self._failure("exited")

    def wait_for_log(self, text: str) -> None:
        deadline = time.monotonic() + 60
        while text not in self._log.read_text():
            self.check_alive()
            if time.monotonic() > deadline:
                raise self._failure("did not start")
            time.sleep(0.02)

    def kill(self) -> None:
        if self._popen.returncode is None:
            os.killpg(self.pid, signal.SIGKILL)
        self._popen.wait()

    def close(self) -> None:
        with suppress(BrokenPipeError):
            self._popen.stdin.close()
        if self._profile:  # cProfile writes only at an orderly exit.
            if not self._popen.stdout:
                self._popen.send_signal(signal.SIGINT)
            with suppress(subprocess.TimeoutExpired):
                self._popen.wait(30)
        self.kill()

    def cpu_seconds(self) -> float:
        # This is clock_getcpuclockid(pid), which counts nanoseconds where /proc counts 10 ms ticks.
        return sum(time.clock_gettime(~pid << 3 | 2) for pid in self._family())

    def memory_mb(self, field: str = "VmRSS") -> float:
        lines = (
            line for pid in self._family() for line in Path(f"/proc/{pid}/status").read_text().splitlines()
        )
        return sum(int(line.split()[1]) for line in lines if line.startswith(field)) * 1024 / 1e6

    def _family(self) -> list[int]:
        self.check_alive()
        pids = [int(path.name) for path in Path("/proc").glob("[0-9]*")]
        family = []
        for pid in pids:
            with suppress(ProcessLookupError):
                if os.getpgid(pid) == self.pid:
                    family.append(pid)
        return family

    def _failure(self, what: str) -> RunFailed:
        return RunFailed(f"`{self._command}` {what}:\n{self._log.read_text()[-2000:]}")
