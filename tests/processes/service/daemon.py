import asyncio
import os
import signal
import subprocess
import sys
import textwrap
from contextlib import suppress
from pathlib import Path

from tests.support import ROOT, eventually

AS_PID_1 = ["unshare", "--user", "--map-root-user", "--pid", "--fork", "--kill-child"]


class Daemon:
    """The command, in a folder where `modules` are importable."""

    def __init__(self, site, arguments, prefix=(), url=None, **modules):
        for name, source in modules.items():
            (site.folder / f"{name}.py").write_text(textwrap.dedent(source))
        self._output = site.folder / "output"
        self.process = subprocess.Popen(
            [*prefix, sys.executable, "-u", "-m", "mqdelay", *arguments],
            cwd=site.folder,
            env=os.environ
            | {"MQDELAY_URL": url or site.url, "PYTHONPATH": os.pathsep.join([str(ROOT), *sys.path])},
            stdout=site.enter_context(self._output.open("w")),
            stderr=subprocess.STDOUT,
            process_group=0,
        )
        site.callback(self.process.wait)
        site.callback(self._kill_group)

    @property
    def output(self):
        return self._output.read_text()

    async def says(self, text, times=1):
        await eventually(lambda: self.output.count(text) >= times)

    def signal_pid_1(self, number):
        os.kill(*children_of(self.process.pid), number)

    async def exit_status(self):
        return await asyncio.to_thread(self.process.wait, 30)

    def _kill_group(self):
        with suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)


def children_of(pid):
    return [int(child) for child in Path(f"/proc/{pid}/task/{pid}/children").read_text().split()]
