"""python -m chaos [SCENARIO ...]: exits with 1 if any promise was broken."""

import argparse
import logging
import signal
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from chaos.run import Result, run
from chaos.scenarios import CHAOS, SCENARIOS, SOAK

EXAMPLES = 5
WORST_OF = ("recovery", "takeover", "hold-up", "lateness", "stall")

_log = logging.getLogger("chaos")


def attempt(name: str, seed: int, out: Path) -> Result | None:
    """A scenario that breaks down must not cost the results of the others."""
    try:
        result = run(SCENARIOS[name], seed, out / name)
    except Exception:
        _log.exception("%s did not finish", name)
        return None
    broken = {kind: len(cases) for kind, cases in result.violations.items() if cases}
    _log.info("%s: %s %s", name, f"FAILED {broken}" if broken else "passed", result.figures)
    return result


def report(results: dict[str, Result]) -> None:
    rows = {
        name: result.figures | {kind: len(cases) for kind, cases in result.violations.items()}
        for name, result in results.items()
    }
    columns = list(next(iter(rows.values())))
    rows["all"] = {c: (max if c in WORST_OF else sum)(row[c] for row in rows.values()) for c in columns}
    print("| scenario |", " | ".join(columns), "|")
    print("|---" * (len(columns) + 1) + "|")
    for name, row in rows.items():
        print(f"| {name} |", " | ".join(f"{row[column]:,}" for column in columns), "|")
    for name, result in results.items():
        for (process, gauge), (warm, last) in sorted(result.levels.items()):
            print(f"{name}: {process} {gauge}: {warm:.1f} -> {last:.1f}")
        for kind, cases in result.violations.items():
            for case in cases[:EXAMPLES]:
                print(f"{name}: {kind}: {case}")


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m chaos", epilog=f"Scenarios: {', '.join(SCENARIOS)}")
    parser.add_argument("scenarios", nargs="*", metavar="SCENARIO", help="by default, all but the soaks")
    parser.add_argument("--soak", action="store_true", help="run the soaks, side by side")
    parser.add_argument("--jobs", "-j", type=int, metavar="N", help="run this many scenarios side by side")
    parser.add_argument("--seed", type=int, default=1, help="fixes the order and the length of the faults")
    parser.add_argument("--out", type=Path, help="for histories and logs; by default a temporary folder")
    options = parser.parse_args()
    names = options.scenarios or list(SOAK if options.soak else CHAOS)
    if unknown := set(names) - set(SCENARIOS):
        parser.error(f"no scenario {', '.join(unknown)}: choose from {', '.join(SCENARIOS)}")
    if options.jobs is not None and options.jobs < 1:
        parser.error("--jobs takes 1 or more")

    signal.signal(signal.SIGTERM, signal.default_int_handler)  # So that containers are removed.
    logging.basicConfig(format="%(asctime)s %(message)s", datefmt="%X")
    _log.setLevel(logging.INFO)
    out = (options.out or Path(tempfile.mkdtemp(prefix="mqdelay-chaos-"))).resolve()
    print(f"Seed {options.seed}; histories and logs are in {out}", flush=True)
    jobs = options.jobs or (len(names) if options.soak else 1)
    with ThreadPoolExecutor(jobs) as threads:
        each = threads.map if jobs > 1 else map  # On the main thread, Ctrl-C ends a run at once.
        outcomes = each(lambda name: attempt(name, options.seed, out), names)
        results = {name: result for name, result in zip(names, outcomes, strict=True) if result}
    if results:
        report(results)
    if unfinished := [name for name in names if name not in results]:
        print(f"Did not finish: {', '.join(unfinished)}")
    return bool(unfinished) or any(any(result.violations.values()) for result in results.values())


if __name__ == "__main__":
    sys.exit(main())
