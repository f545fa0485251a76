"""`mqdelay waiting`, `mqdelay reschedule` and `mqdelay publish --no-replace`."""

import json

import pytest

from tests.servers.operations.helpers import command

HOSTILE = "[bold]x[/red] \x1b[2J"


@pytest.mark.targets("sqlite", "rabbitmq-4.3")
async def test_find_a_message_and_move_it(site, mq, target):
    is_store = target.name == "sqlite"
    first = await mq.publish("order", {"n": 1}, key=HOSTILE, delay="1h")
    await mq.publish("order", 2, key="later", delay="2h")

    listing = await command(site.url, "waiting", "list", "order", "--limit", "1")
    assert f"{first.id}  key [bold]x[/red] \\x1b[2J\n" in listing.stdout
    assert "raise --limit" in listing.stderr and ("only counted" in listing.stderr) != is_store
    kept = await command(site.url, "publish", "order", "3", "--key", HOSTILE, "--no-replace")
    assert kept.stdout.startswith(first.id) and "already waits" in kept.stderr
    moved = await command(site.url, "reschedule", "order", "--key", HOSTILE, "--delay", "3h")
    shown = json.loads(
        (await command(site.url, "waiting", "show", "order", "--key", HOSTILE, "--json")).stdout
    )
    assert moved.stdout == f"{first.id} due {shown['due_at']}\n"
    assert shown["body"] == ('{"n":1}' if is_store else None)

    now = await command(site.url, "reschedule", "order", "--key", HOSTILE, "--now")
    again = await command(site.url, "waiting", "show", "order", "--key", HOSTILE)
    if is_store:
        assert (now.returncode, again.returncode, "being retried, cancelled" in again.stderr) == (0, 1, True)
    else:
        assert (now.returncode, "publish it again" in now.stderr, first.id in again.stdout) == (1, True, True)


@pytest.mark.targets("sqlite")
async def test_looking_at_a_mistyped_file_does_not_create_it(site):
    shown = await command(site.url, "waiting", "show", "order", "--key", "7")
    assert ("there is no file" in shown.stderr, list(site.folder.glob("*.db"))) == (True, [])
