"""What is particular to SQLite, or to PostgreSQL."""

import asyncio
import secrets
import sqlite3
import subprocess
import sys
import time
from contextlib import closing
from urllib.parse import parse_qs, urlsplit

import psycopg
import pytest
import trustme

from harness import Postgres, RabbitMQ
from harness.base import free_port
from mqdelay import Client, ConfigurationError, NotSent, Outgoing, Refused
from tests.support import ROOT, Recorder, Site, wait_for_dead
from tests.targets import with_options

on_sqlite, on_postgres = pytest.mark.targets("sqlite"), pytest.mark.targets("postgres")

PUBLISH = """
import sys, mqdelay
with mqdelay.BlockingClient(sys.argv[1]) as mq:
    for n in range(100):
        mq.publish("order", f"{sys.argv[2]} {n}")
"""
PUBLISH_AT_EXIT = """
import atexit, sys, mqdelay
mq = mqdelay.BlockingClient(sys.argv[1])
mq.publish("order", "first")
atexit.register(mq.publish, "order", "last")
"""
OUTLIVE_THE_PARENT = """
import os, sys, mqdelay
mq = mqdelay.BlockingClient(sys.argv[1])
mq.publish("order", "parent")
(child_ready, tell_parent), (parent_gone, parent_alive) = os.pipe(), os.pipe()
if os.fork():
    os.read(child_ready, 1)
    mq.close()
else:
    os.close(parent_alive)
    mq.publish("order", "child")
    os.write(tell_parent, b".")
    os.read(parent_gone, 1)
    mq.publish("order", "orphan")
    os._exit(0)
"""


async def run_script(*arguments):
    command = [sys.executable, "-c", *arguments]
    done = await asyncio.to_thread(subprocess.run, command, cwd=ROOT, capture_output=True, text=True)
    assert (done.returncode, "Traceback" in done.stderr) == (0, False), done.stderr


def administer(server, command):
    with psycopg.connect(server.url, autocommit=True) as connection:
        connection.execute(command)


@on_sqlite
async def test_processes_create_and_share_one_file(site):
    *_, seen = await asyncio.gather(*(run_script(PUBLISH, site.url, name) for name in "abcd"), site.record())
    assert len(set(await seen.wait_for(400))) == 400


@on_sqlite
async def test_a_publish_waits_for_another_programs_transaction(site, mq):
    with closing(sqlite3.connect(site.folder / "messages.db")) as other:
        other.execute("BEGIN IMMEDIATE")
        publishing = asyncio.ensure_future(mq.publish("order", 1))
        await asyncio.sleep(0.3)
        assert not publishing.done()
    await publishing
    assert await (await site.record()).wait_for(1) == [1]


@on_sqlite
async def test_a_forked_child_loses_nothing_when_its_parent_closes_the_file(site):
    await run_script(OUTLIVE_THE_PARENT, site.url)
    mq, seen = await site.client(), await site.record()
    assert sorted(await seen.up_to_now(mq)) == ["child", "orphan", "parent"]


@on_sqlite
async def test_a_client_works_until_its_process_exits(site):
    await run_script(PUBLISH_AT_EXIT, site.url)
    assert sorted(await (await site.record()).wait_for(2)) == ["first", "last"]


@on_sqlite
async def test_a_file_that_cannot_be_used_is_named(site):
    (site.folder / "notes.txt").write_text("not a database " * 20)
    for name in ["notes.txt", "missing/x.db"]:
        with pytest.raises(ConfigurationError, match=name):
            await site.client(f"sqlite:///{site.folder}/{name}")


@on_sqlite
async def test_namespaces_that_differ_only_in_case_do_not_share_tables(site):
    await site.client(f"sqlite:///{site.folder}/x.db?namespace=shop")
    with pytest.raises(ConfigurationError, match="cannot tell"):
        await site.client(f"sqlite:///{site.folder}/x.db?namespace=Shop")


@on_postgres
@pytest.mark.parametrize(
    ("right", "wrong", "complaint"),
    [
        (":postgres@", ":hunter2@", "authentication failed"),
        ("/postgres?", "/nowhere?", "does not exist"),
        ("?", "?sslmode=require&", "does not support SSL"),
        ("?", "?sslmode=sure&", "invalid sslmode"),
    ],
)
async def test_a_wrong_setting_is_a_configuration_error(site, right, wrong, complaint):
    mq = Client(site.url.replace(right, wrong))
    site.push_async_callback(mq.close)
    with pytest.raises(ConfigurationError, match=complaint) as failure:
        await mq.publish("order", 1)
    assert "hunter2" not in str(failure.value)


@on_postgres
async def test_a_user_who_cannot_create_tables_uses_those_that_are_there(site, server):
    user = f"u{secrets.token_hex(4)}"
    administer(server, f"CREATE USER {user} PASSWORD 'p' IN ROLE pg_read_all_data, pg_write_all_data")
    url = site.url.replace("postgres:postgres@", f"{user}:p@")
    with pytest.raises(ConfigurationError, match="mqdelay setup"):
        await site.client(url)
    await site.client()
    mq, seen = await site.client(url), await site.record(url=url)
    await mq.publish_many([Outgoing("order", 1, key="7")])
    assert await seen.wait_for(1) == [1]


@on_postgres
async def test_the_doctor_names_asynchronous_commits(site):
    mq = await site.client(with_options(site.url, options="-c%20synchronous_commit%3Doff"))
    [risk] = [finding for finding in await mq._session.backend.admin.diagnose() if finding.level != "ok"]
    assert "synchronous_commit = on" in risk.fix


@on_postgres
async def test_a_host_that_is_down_is_passed_over(site):
    mq = await site.client(site.url.replace("@", f"@127.0.0.1:{free_port()},"))
    await mq.publish("order", 1)
    assert await (await site.record()).wait_for(1) == [1]


async def test_postgres_over_verified_tls(own_server, tmp_path):
    server, authority = own_server(Postgres()), trustme.CA()
    pem = authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.bytes().decode()
    server.exec("sh", "-c", 'umask 077; echo "$0" | tee "$PGDATA/server.key" > "$PGDATA/server.crt"', pem)
    administer(server, "ALTER SYSTEM SET ssl = on")
    server.restart()
    authority.cert_pem.write_to_path(tmp_path / "ours.pem")
    trustme.CA().cert_pem.write_to_path(tmp_path / "theirs.pem")

    url = with_options(server.url, sslmode="verify-full", sslrootcert=tmp_path / "ours.pem")
    async with Site(url, tmp_path) as site:
        with pytest.raises(ConfigurationError, match="certificate verify failed"):
            await site.client(url.replace("ours.pem", "theirs.pem"))
        mq, seen = await site.client(), await site.record()
        await mq.publish("order", "secret", delay="20ms")
        assert await seen.wait_for(1) == ["secret"]


def new_database(server, options=""):
    name = f"t{secrets.token_hex(4)}"
    administer(server, f"CREATE DATABASE {name} {options}")
    return f"{server.url.rpartition('/')[0]}/{name}"


@on_sqlite
@pytest.mark.parametrize("readable", [True, False])
async def test_a_record_that_an_editor_saved_as_text(site, mq, readable):
    await mq.publish_many([Outgoing("order", "edited"), Outgoing("order", "next")])
    namespace = parse_qs(urlsplit(site.url).query)["namespace"][0]
    text = "CAST(record AS TEXT)" if readable else "'junk'"
    with closing(sqlite3.connect(site.folder / "messages.db")) as file, file:
        file.execute(f"UPDATE {namespace}_messages SET record = {text} WHERE id = 1")
    seen = await site.record()
    assert await seen.wait_for(1 + readable) == ["edited", "next"][not readable :]
    if not readable:
        assert [letter.body for letter in await wait_for_dead(mq, 1)] == [b"junk"]
    assert seen.worker.healthy


@on_sqlite
async def test_stopping_on_a_locked_file_takes_the_grace_and_one_timeout(site):
    stuck = Recorder(act=lambda message: asyncio.Event().wait())
    mq = await site.client(timeout="4s")
    with closing(sqlite3.connect(site.folder / "messages.db")) as file:
        async with stuck.worker.running(mq, grace="1s"):
            await mq.publish("order", 1)
            await stuck.wait_for(1)
            file.execute("BEGIN IMMEDIATE")
            began = time.monotonic()
        await mq.close()
        assert time.monotonic() - began < 7  # Two waits in a row would take 9s.


@on_postgres
async def test_a_clock_that_is_set_back_costs_no_group_its_copies(site, server):
    url = new_database(server)

    def set_clock_back(seconds):
        # With pg_catalog last in the search path, this function is the server's clock.
        with psycopg.connect(url, autocommit=True) as connection:
            connection.execute(
                "CREATE OR REPLACE FUNCTION public.now() RETURNS timestamptz LANGUAGE sql STABLE "
                f"RETURN pg_catalog.now() - interval '{seconds} seconds'"
            )

    set_clock_back(0)
    url_on_that_clock = with_options(url, options="-csearch_path%3Dpublic,pg_catalog")
    groups = [await site.record(group, url=url_on_that_clock) for group in "ab"]
    set_clock_back(60)
    mq = await site.client(url_on_that_clock)
    assert any("behind" in finding.text for finding in await mq._session.backend.admin.diagnose())
    await mq.publish_many(Outgoing("order", n) for n in range(40))
    for seen in groups:
        assert sorted(await seen.wait_for(40)) == list(range(40))


@pytest.mark.parametrize("role", ["store", "keys"])
@on_postgres
async def test_a_key_that_the_database_cannot_hold_fails_alone(site, server, shared_server, role):
    url = new_database(server, "ENCODING LATIN1 LOCALE 'C' TEMPLATE template0")
    if role == "keys":
        url = with_options(shared_server("rabbitmq-4.3", RabbitMQ).new_vhost(), keys=url)
    mq = await site.client(url)
    keys = [*map(str, range(20)), "注文", "café", *map(str, range(20, 40))]
    outcomes = await asyncio.gather(
        *(mq.publish("order", key, key=key) for key in keys), return_exceptions=True
    )
    [(key, error)] = [pair for pair in zip(keys, outcomes, strict=True) if isinstance(pair[1], Exception)]
    assert (key, isinstance(error, Refused | NotSent), "LATIN1" in str(error)) == ("注文", True, True)
