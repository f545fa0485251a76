import asyncio
import os
import signal
import subprocess
import sys
from datetime import UTC, datetime, timedelta, timezone

import pytest

from harness import Proxy
from mqdelay import cli
from tests.support import ROOT, eventually


def mqdelay(*arguments, stdin=b"", url=""):
    command = [sys.executable, "-m", "mqdelay", *arguments]
    return subprocess.run(
        command, input=stdin, capture_output=True, cwd=ROOT, env=os.environ | {"MQDELAY_URL": url}
    )


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["publish", "order", "{}"], "--url"),
        (["publish", "order", "{order: 7}"], "quote it for the shell"),
        (["publish", "order", "{}", "--at", "2030-01-31 09:00"], "no time zone"),
        (["publish", "order", "{}", "--at", "01/02/2030"], "write it as"),
        (["publish", "order", "{}", "--url", "memory://"], "inside one process"),
        (["stats", "--url", "sqlite:///mistyped.db"], "there is no file"),
        (["cancel", "order", "--key", "7", "--url", "sqlite:///mistyped.db"], "there is no file"),
        (["run", "app"], "app:worker"),
        (["stats", "amqp://u:s3cret@localhost"], "after --url"),
        (["run", "nowhere\x1b[31m:worker"], "no module"),
        (["run", "tests/apps/journal.py:wrker"], "try tests.apps.journal:worker"),
    ],
)
def test_a_mistake_gets_one_line_that_names_it(arguments, cause):
    result = mqdelay(*arguments)
    [line] = result.stderr.decode().splitlines()
    assert result.returncode and cause in line and line.isprintable() and "s3cret" not in line


@pytest.mark.parametrize(
    "arguments", [["run"], ["publish", "order"], ["cancel", "order"], ["relay"], ["bridge"]]
)
def test_a_missing_argument_gets_the_usage(arguments):
    result = mqdelay(*arguments, url="sqlite:///unused.db")
    assert result.returncode == 2 and b"Usage:" in result.stderr and b"Error: Missing" in result.stderr


@pytest.mark.parametrize("password", ["s3cret", "s3c=r'et\\s3c", "s3c ret"])
@pytest.mark.parametrize(
    "line",
    [
        "URL",
        "dead|URL",
        "publish|order|{}|URL",
        "publish|order|{}|URL\r",
        "publish|URL|{}|--url|sqlite:///unused.db",
        "publish|order|{}|--at|URL",
        "publish|order|{}|--header|URL",
        "dead|list|--limit=URL",
        "run|app:worker|--processes|URL",
        "run|app:worker|--url URL?heartbeat=5",
        "run|app:worker|--grace=URL",
        "stats|a|b|URL",
        "--url URL|stats",
    ],
)
def test_a_usage_error_does_not_echo_a_password(monkeypatch, capsys, line, password):
    url = f"amqp://u:{password}@localhost:5672/a-long-vhost"
    monkeypatch.setattr(sys, "argv", ["mqdelay", *line.replace("URL", url).split("|")])
    monkeypatch.delenv("MQDELAY_URL", raising=False)
    with pytest.raises(SystemExit, match="2"):
        cli.main()
    error = capsys.readouterr().err
    assert "Error: " in error and "s3c" not in error and "ret@" not in error


@pytest.mark.targets("sqlite")
async def test_stats_says_so_if_a_name_matches_nothing(site):
    await site.record()
    screen = b" ".join(mqdelay("stats", "order", url=site.url).stdout.split())
    assert b"group 'order' is not subscribed to any topic; try a on order" in screen


@pytest.mark.targets("rabbitmq-4.3")
async def test_publish_and_cancel(site, mq):
    at = (datetime.now(UTC) + timedelta(seconds=4)).replace(microsecond=0)
    local = at.astimezone(timezone(timedelta(hours=5, minutes=30))).isoformat(" ")
    results = [
        mqdelay(
            "publish",
            "order",
            "-",
            "--at",
            local,
            "--header",
            "a=b=c",
            stdin='\ufeff"é"\r\n'.encode(),
            url=site.url,
        ),
        mqdelay("publish", "order", '"paid"', "--key", "7", "--url", site.url),
        mqdelay("cancel", "order", "--key", "7", url=site.url),
    ]
    assert [result.returncode for result in results] == [0, 0, 0]

    seen = await site.record()
    await seen.wait_for(1)
    assert await seen.up_to_now(mq) == ["é"]
    message = seen.messages[0]
    assert results[0].stdout.decode().startswith(f"{message.id} due ")
    assert message.headers == {"a": "b=c"}
    assert message.due_at >= at


@pytest.mark.targets("rabbitmq-4.3")
async def test_run_waits_for_its_server_and_does_not_wait_for_a_stuck_thread(site, mq):
    proxy = site.enter_context(Proxy(site.url))
    proxy.refuse()
    worker = site.process(
        "run", "tests.apps.journal:plain_worker", "--grace", "0s", "--timeout", "1s", url=proxy.url
    )
    await mq.publish("order", {"sleep": 600})
    await asyncio.sleep(3)
    proxy.heal()
    await eventually(lambda: site.journal("start"))

    worker.send_signal(signal.SIGINT)
    assert await asyncio.to_thread(worker.wait, 60) == 0
    assert await (await site.record()).wait_for(1) == [{"sleep": 600}]


@pytest.mark.targets("sqlite", "rabbitmq-4.3")
async def test_the_demo_tells_its_story(site, target):
    environment = os.environ | {"MQDELAY_URL": "" if target.name == "sqlite" else site.url}
    story = subprocess.check_output(
        [sys.executable, "examples/demo.py"], cwd=ROOT, env=environment, text=True
    )
    assert story.endswith("order 7: paid, order 8: expired\n")
