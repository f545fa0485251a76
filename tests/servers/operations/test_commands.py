"""The commands, run as a user runs them."""

import json
import os
import pty
import signal
import subprocess
import sys
from contextlib import contextmanager

import pytest

from harness import RabbitMQ
from mqdelay import Reject, Topic
from tests.servers.operations.helpers import command, kill, newest_rabbitmq, objects, reject
from tests.support import ROOT, Recorder, declare, eventually, wait_for_dead
from tests.targets import with_options

on_sqlite = pytest.mark.targets("sqlite")
HOSTILE = "[bold]x[/red] :smile: \x1b[2J\x9b\r"


@contextmanager
def typing(answer):
    keyboard, terminal = pty.openpty()
    try:
        os.write(keyboard, answer)
        yield terminal
    finally:
        os.close(keyboard)
        os.close(terminal)


@pytest.mark.targets("sqlite", "rabbitmq-4.3")
async def test_find_a_dead_letter_and_replay_it(site, mq, url):
    first, _ = await kill(mq, ["x", "y"])
    await mq.publish("order", 1, delay="30m")

    stats = (await command(url, "stats")).stdout
    assert "Waiting: 1" in stats and "█" in stats
    assert json.loads((await command(url, "stats", "--json")).stdout)["groups"][0]["dead"] == 2
    listing = await command(url, "dead", "list", "--limit", "1")
    assert listing.stdout.count("attempt 1") == 1 and "raise --limit" in listing.stderr
    replay = await command(url, "dead", "replay", "a", "--id", first)
    assert replay.stdout == "Replayed 1 of group a on order\n"
    assert await (await site.record()).wait_for(1) == ["x"]
    gone = await command(url, "dead", "show", first)
    assert gone.returncode == 1 and "no dead letter has the id" in gone.stderr


@on_sqlite
async def test_dead_letters_show_their_keys_and_are_found_by_them(mq, url, admin):
    async with Recorder(act=reject).worker.running(mq):
        for key in ["k1", "k2", "k3"]:
            await mq.publish("order", 1, key=key)
        await wait_for_dead(mq, 3)
    listing = (await command(url, "dead", "list", "--key", "k1", "--key", "k2")).stdout
    assert "key k1" in listing and "key k2" in listing and "k3" not in listing
    assert (await command(url, "dead", "replay", "--key", "k1")).stdout.startswith("Replayed 1 ")
    with typing(b"y\n") as terminal:
        assert "Dropped 1 " in (await command(url, "dead", "drop", "--key", "k2", stdin=terminal)).stdout
    missing = await command(url, "dead", "drop", "--key", "k2", "--yes")
    assert missing.returncode == 1 and "no dead letter has the key 'k2'" in missing.stderr
    assert [letter.key for letter in await admin.dead_letters()] == ["k3"]


@on_sqlite
async def test_replaying_a_cancelled_letter_says_so(mq, url):
    async with Recorder(act=reject).worker.running(mq):
        await mq.publish("order", 1, key="7")
        await wait_for_dead(mq, 1)
    await mq.cancel("order", key="7")
    replay = await command(url, "dead", "replay")
    assert (replay.returncode, replay.stdout) == (
        0,
        "Left 1 whose key has been cancelled or published again\n",
    )
    await kill(mq, [1, 2, 3])
    listing = (await command(url, "dead", "list", "--limit", "2")).stdout
    assert "4  Reject: no …" in listing and "will not be replayed" in listing
    assert (await command(url, "dead", "drop", "--withdrawn", "--yes")).stdout.startswith("Dropped 1 ")


@pytest.mark.targets(where=lambda target: target.crosses_processes)
async def test_cancelling_on_a_mistyped_topic_is_an_error(site, server, mq):
    await mq.publish("order", 1, key="7", delay="1h")  # It has no group yet.
    before = objects(server, site) if isinstance(server, RabbitMQ) else None
    typo = await command(site.url, "cancel", "odrer", "--key", "7")
    assert typo.returncode == 2 and "topic 'odrer' is unknown" in typo.stderr
    assert before is None or objects(server, site) == before
    assert (await command(site.url, "cancel", "order", "--key", "7")).returncode == 0


@pytest.mark.parametrize("keys", ["stream", "sqlite"])
@newest_rabbitmq
async def test_a_topic_is_known_by_its_group_or_by_a_record_of_the_key(site, keys):
    url = site.url if keys == "stream" else with_options(site.url, keys=f"sqlite:///{site.folder}/keys.db")
    mq = await site.client(url)
    await declare(mq, "a", "other")
    await mq.publish("order", 1, key="7", delay="1h")
    known = [await mq._session.backend.keys.knows_topic(topic, "7") for topic in ["order", "other", "odrer"]]
    assert known == [True, True, False]


@on_sqlite
async def test_users_text_is_printed_as_text(mq, url, admin):
    def act(message):
        raise Reject(HOSTILE)

    topic = Topic("order", bytes)
    async with Recorder("a", [topic], act=act).worker.running(mq):
        await mq.publish(
            topic, HOSTILE.encode() + b"\xff", id=HOSTILE, key=HOSTILE, headers={HOSTILE: HOSTILE}
        )
        await eventually(lambda: admin.dead_letters())

    spelt_out = r"[bold]x[/red] :smile: \x1b[2J\x9b"
    assert (await command(url, "dead", "list")).stdout.count(spelt_out) == 3
    assert (await command(url, "dead", "show", HOSTILE)).stdout.count(spelt_out) == 6
    as_json = (await command(url, "dead", "list", "--json")).stdout
    [letter] = json.loads(as_json)
    assert as_json.strip().isprintable() and letter["id"] == HOSTILE and letter["body_base64"]


@on_sqlite
@pytest.mark.parametrize("arguments", [("dead", "drop"), ("unsubscribe", "a")])
async def test_nothing_is_discarded_without_a_yes(mq, url, admin, arguments):
    await kill(mq, [1])
    unasked = await command(url, *arguments)
    assert unasked.returncode == 2 and "--yes" in unasked.stderr
    assert (await command(url, *arguments, "--yes", "--dry-run")).returncode == 0
    with typing(b"\n") as terminal:
        assert (await command(url, *arguments, stdin=terminal)).returncode == 1
    assert len(await admin.dead_letters()) == 1

    with typing(b"y\n") as terminal:
        assert (await command(url, *arguments, stdin=terminal)).returncode == 0
    assert await admin.dead_letters() == []


@pytest.mark.targets("rabbitmq-4.3")
async def test_unknown_is_not_zero_and_the_doctor_fails_on_a_fault(site, mq):
    stats = (await command(site.url, "stats")).stdout
    assert "Parked: unknown" in stats and "Groups: unknown" in stats
    assert (await command(site.url, "doctor")).returncode == 0
    doctor = await command(site.url, "doctor", "tests.apps.journal:worker")
    assert doctor.returncode == 1 and "is not subscribed" in doctor.stdout and "Fix: " in doctor.stdout


@on_sqlite
async def test_watching_goes_on_until_ctrl_c(mq, url):
    arguments = ["-m", "mqdelay", "stats", "--url", url, "--json", "--watch", "--every", "50ms"]
    with subprocess.Popen([sys.executable, *arguments], cwd=ROOT, stdout=subprocess.PIPE) as watcher:
        try:
            assert json.loads(watcher.stdout.readline())["waiting"] == 0
            await mq.publish("order", 1, delay="1h")
            await eventually(lambda: json.loads(watcher.stdout.readline())["waiting"] == 1)
            watcher.send_signal(signal.SIGINT)
            assert watcher.wait(60) == 0
        finally:
            watcher.kill()


def test_help_imports_nothing_heavy():
    check = "import sys, mqdelay.cli; assert not {'rich', 'pika', 'mqdelay.admin'} & sys.modules.keys()"
    subprocess.run([sys.executable, "-c", check], cwd=ROOT, check=True)
