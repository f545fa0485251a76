"""Every run's figures, kept in a JSON file. A measurement's newest batch of runs is the one that counts."""

import json
import statistics
from pathlib import Path


class Results:
    def __init__(self, path: Path | None = None) -> None:
        self._path = path
        self.runs: list[dict] = json.loads(path.read_text()) if path and path.exists() else []

    def add(self, run: dict) -> None:
        self.runs.append(run)
        if self._path:
            self._path.write_text(json.dumps(self.runs, indent=1))

    def latest(self, workload: str, contender: str) -> list[dict]:
        runs = [run for run in self.runs if (run["workload"], run["contender"]) == (workload, contender)]
        return [run for run in runs if run["batch"] == runs[-1]["batch"]]

    def current(self) -> list[dict]:
        return [run for run in self.runs if run in self.latest(run["workload"], run["contender"])]

    def values(self, workload: str, contender: str, figure: str) -> list[float]:
        runs = self.latest(workload, contender)
        return [run["figures"][figure] for run in runs if figure in run["figures"]]

    def median(self, workload: str, contender: str, figure: str) -> float | None:
        values = self.values(workload, contender, figure)
        return statistics.median(values) if values else None


def number(value: float) -> str:
    """Three significant digits or so, and never an exponent."""
    if isinstance(value, int) or abs(value) >= 100:
        return f"{value:,.0f}"
    return f"{value:.1f}" if abs(value) >= 10 else f"{value:.2f}"
