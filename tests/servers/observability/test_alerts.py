"""The manual's alerts, evaluated by Prometheus's own engine on what the hook really exports."""

import json
import os
import re
import shutil
import subprocess
from datetime import UTC, datetime, timedelta

import pytest
from prometheus_client import CollectorRegistry

from mqdelay import NotSent
from mqdelay.hooks import Publication, Run
from mqdelay.monitoring._gauges import Sample, to_text
from mqdelay.prometheus import Metrics
from tests.servers.test_docs import blocks
from tests.support import ROOT

pytestmark = pytest.mark.skipif(
    not (shutil.which("promtool") or os.environ.get("CI")), reason="needs Prometheus's promtool"
)

NOW, INBOX = datetime.now(UTC), {"group": "a", "topic": "order"}
ALERTS = {
    "FailedPublishes": {"topic": "order"},
    "DeadLetter": INBOX,
    "ManyRetries": INBOX,
    "FallingBehind": INBOX,
}
[RULES] = [block for block in blocks(ROOT / "docs/how-to/monitor.md", "yaml") if "alert:" in block]


def work(metrics, error, outcome, late_seconds):
    with metrics.publishing(publication := Publication("1", "order", None, NOW, {})):
        publication.error = error
    started_at = NOW + timedelta(seconds=late_seconds)
    with metrics.handling(run := Run("1", "order", "a", None, {}, 1, NOW, started_at)):
        run.outcome = outcome


def scrapes(succeeds_at, fails_at):
    """Half an hour of one process, scraped each minute."""
    registry, series = CollectorRegistry(), {}
    metrics = Metrics(registry)
    for minute in range(30):
        if minute == succeeds_at:
            work(metrics, None, "done", 0)
        if minute == fails_at:
            for outcome in ("retry", "dead"):
                work(metrics, NotSent("1", "down"), outcome, 100)
        for sample in (sample for metric in registry.collect() for sample in metric.samples):
            labels = ",".join(f'{name}="{value}"' for name, value in sample.labels.items())
            series.setdefault(f"{sample.name}{{{labels}}}", ["_"] * 30)[minute] = f"{sample.value:f}"
    return [{"series": name, "values": " ".join(values)} for name, values in series.items()]


@pytest.mark.parametrize(
    ("succeeds_at", "fails_at"),
    [(None, 15), (15, 15), (14, 15), (0, 15), (15, None)],
    ids=["first ever", "before the first scrape", "in a young process", "in an old process", "never"],
)
def test_each_alert_fires_at_the_first_failure_and_then_clears(tmp_path, succeeds_at, fails_at):
    checks = [
        {"eval_time": f"{minute}m", "alertname": name, "exp_alerts": [{"exp_labels": labels}] * fires}
        for name, labels in ALERTS.items()
        for minute, fires in [(14, False), (15, bool(fails_at)), (18, bool(fails_at)), (29, False)]
    ]
    evaluate(tmp_path, scrapes(succeeds_at, fails_at), checks)


PROCESS, JOB = {"job": "orders", "instance": "one"}, {"job": "orders"}
TICKS = {"group": "a", "topic": "every.a.sweep"}
LABELS = {name: [INBOX] for name in ("oldest_attempt_seconds", "ready", "dead", "limited")}
LABELS["paused"] = [INBOX, TICKS]


def scraped(up=1, runs=True, ticks=True, **changes):
    """What Prometheus stores of a process in one minute, with each counter's increase."""
    if not up:
        return {} if up is None else {"up{": 0}
    gauges = {"healthy": 1, "oldest_attempt_seconds": 2, "ready": 5, "dead": 0, "stalled": 0}
    gauges |= {"paused": 0, "limited": None}
    gauges |= {"outbox_oldest_seconds": 1, "outbox_refused_rows": 0, **changes}
    text = to_text(
        Sample(f"mqdelay_{name}", value, **labels)
        for name, value in gauges.items()
        for labels in LABELS.get(name, [{}])
    )
    samples = re.findall(r"^(\w+){?(.*?)}? (\S+)$", text, re.MULTILINE)
    return {
        "up{": 1,
        'mqdelay_runs_total{group="a",topic="order",outcome="done",': int(runs),
        'mqdelay_runs_total{group="a",topic="every.a.sweep",outcome="done",': int(ticks),
        **{f"{name}{{{labels and labels + ','}": float(value) for name, labels, value in samples},
    }


STALLS = {
    "nothing": ({}, {}),
    "one long handler": ({"oldest_attempt_seconds": 400}, {"LongAttempt": INBOX}),
    "every slot hangs": (
        {"oldest_attempt_seconds": 400, "healthy": 0, "ready": 98, "runs": False},
        {"LongAttempt": INBOX, "Unhealthy": PROCESS, "BacklogNotMoving": INBOX},
    ),
    "the loop is blocked": ({"healthy": 0, "ready": None, "runs": False}, {"Unhealthy": PROCESS}),
    "the GIL is held": ({"up": 0}, {"NotAnswering": PROCESS, "JobStopped": TICKS}),
    "no process": ({"up": None}, {"NoProcess": JOB, "JobStopped": TICKS}),
    "healthy but idle": ({"runs": False}, {"BacklogNotMoving": INBOX}),
    "paused": ({"paused": 1, "runs": False, "ticks": False}, {}),
    "a slow limit": ({"limited": 1, "runs": False}, {}),
    "no more ticks": ({"ticks": False}, {"JobStopped": TICKS}),
    "dead letters": ({"dead": 1}, {"DeadLettersLeft": INBOX}),
    "a rung is stuck": ({"stalled": 3}, {"StalledInRabbitMQ": JOB}),
    "the outbox is stuck": ({"outbox_oldest_seconds": 90}, {"OutboxStuck": JOB}),
    "a row is refused": ({"outbox_refused_rows": 1}, {"OutboxRefused": JOB}),
}


@pytest.mark.parametrize(("stall", "firing"), STALLS.values(), ids=STALLS)
def test_each_stall_fires_its_alerts_and_no_others(tmp_path, stall, firing):
    minutes = [scraped()] * 30 + [scraped(**stall)] * 20 + [scraped()] * 10
    series = []
    for name in minutes[0] | minutes[30]:
        values = [minute.get(name) for minute in minutes]
        if "_total" in name:
            values = [
                None if value is None else sum(filter(None, values[: n + 1]))
                for n, value in enumerate(values)
            ]
        text = " ".join("stale" if value is None else str(value) for value in values)
        series.append({"series": name + 'job="orders",instance="one"}', "values": text})
    checks = [
        {
            "eval_time": f"{minute}m",
            "alertname": name,
            "exp_alerts": [{"exp_labels": firing[name]}] if minute == 48 and name in firing else [],
        }
        for name in re.findall(r"alert: (\w+)", RULES)
        for minute in (29, 48, 59)
    ]
    assert firing.keys() <= {check["alertname"] for check in checks}
    evaluate(tmp_path, series, checks)


def test_a_pause_that_was_forgotten_fires(tmp_path):
    series = [{"series": 'mqdelay_paused{group="a",topic="order"}', "values": "1x70"}]
    checks = [
        {"eval_time": time, "alertname": "LongPause", "exp_alerts": [{"exp_labels": INBOX}] * fires}
        for time, fires in [("55m", False), ("65m", True)]
    ]
    evaluate(tmp_path, series, checks)


def evaluate(folder, series, checks):
    (folder / "rules.yml").write_text(RULES)
    case = {"interval": "1m", "input_series": series, "alert_rule_test": checks}
    (folder / "test.yml").write_text(json.dumps({"rule_files": ["rules.yml"], "tests": [case]}))
    result = subprocess.run(["promtool", "test", "rules", "test.yml"], cwd=folder, capture_output=True)
    assert result.returncode == 0, (result.stdout + result.stderr).decode()
