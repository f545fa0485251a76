"""Noticing that source files have changed."""

import asyncio
import os
from contextlib import suppress
from pathlib import Path

_POLL_SECONDS = 0.3
_NOT_SOURCE = ("__pycache__", "node_modules", "site-packages")


class SourceWatcher:
    """Polls the `.py` files under a folder, since a container's mounted folder may send no events."""

    def __init__(self, root: Path) -> None:
        self._root = root
        self._seen = self._scan()

    async def next_change(self) -> str:
        """Returns a changed file's name once the files are at rest, so a checkout is one change."""
        changed: set[str] = set()
        while True:
            await asyncio.sleep(_POLL_SECONDS)
            before, self._seen = self._seen, await asyncio.to_thread(self._scan)
            if changed and before == self._seen:
                return os.path.relpath(min(changed), self._root)
            changed |= {file for file, *_ in before ^ self._seen}

    def _scan(self) -> set[tuple[str, str, int]]:
        """Each file, with where its folder really is, so that pointing a link elsewhere is a change too."""
        found = set()
        visited = set(map(str, self._root.resolve().parents))  # A link may lead up, or round in a circle.
        for folder, subfolders, names in os.walk(self._root, followlinks=True):
            if (real_folder := os.path.realpath(folder)) in visited:
                subfolders.clear()
                continue
            visited.add(real_folder)
            subfolders[:] = sorted(name for name in subfolders if _may_hold_source(Path(folder, name)))
            for name in names:
                if name.endswith(".py") and not name.startswith("."):
                    with suppress(OSError):  # An editor may replace a file at any moment.
                        file = os.path.join(folder, name)
                        found.add((file, real_folder, os.stat(file).st_mtime_ns))
        return found


def _may_hold_source(folder: Path) -> bool:
    is_environment = os.path.exists(folder / "pyvenv.cfg")
    return not (folder.name.startswith(".") or folder.name in _NOT_SOURCE or is_environment)
