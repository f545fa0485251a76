"""The commands that run until they are stopped, as a container and a real application run them."""

import signal

import pytest

from harness import Proxy
from tests.processes.service.daemon import AS_PID_1, Daemon

STUCK_IMPORT = """
    import os, time
    print("importing as", os.getpid())
    time.sleep(600)
"""


@pytest.mark.targets("sqlite")
@pytest.mark.parametrize(("command", "slow"), [("run", "app"), ("relay", "typer"), ("bridge", "typer")])
async def test_pid_1_ends_on_sigterm_during_an_import(site, pid_namespaces, command, slow):
    daemon = Daemon(site, [command, "app:worker"], AS_PID_1, **{slow: STUCK_IMPORT})
    await daemon.says("importing as 1")
    daemon.signal_pid_1(signal.SIGTERM)
    assert await daemon.exit_status() == 128 + signal.SIGTERM


@pytest.mark.targets("sqlite")
@pytest.mark.parametrize("second", [signal.SIGTERM, signal.SIGINT])
async def test_pid_1_drains_on_one_signal_and_ends_on_a_second(site, mq, pid_namespaces, second):
    app = """
        import time, mqdelay
        worker = mqdelay.Worker("a")
        worker.on("order")(lambda message: (print("started"), time.sleep(600)))
    """
    daemon = Daemon(site, ["run", "app:worker", "--grace", "10m"], AS_PID_1, app=app)
    await mq.publish("order", 1)
    await daemon.says("started")
    daemon.signal_pid_1(signal.SIGTERM)
    await daemon.says("is stopping")
    daemon.signal_pid_1(second)
    assert await daemon.exit_status() == 128 + second


@pytest.mark.targets("rabbitmq-4.3")
@pytest.mark.parametrize(
    "arguments", [["relay", "--from", "sqlite:///shop.db"], ["bridge", "--from", "a", "--to", "b"]]
)
async def test_pid_1_stops_while_it_waits_for_its_server(site, pid_namespaces, arguments):
    proxy = site.enter_context(Proxy(site.url))
    proxy.refuse()
    daemon = Daemon(site, [*arguments, "--timeout", "100ms"], AS_PID_1, proxy.url)
    await daemon.says("Waiting for")
    daemon.signal_pid_1(signal.SIGTERM)
    assert await daemon.exit_status() == 0


HOLDING = """
    import os, time, mqdelay
    worker = mqdelay.Worker("a")

    @worker.on("order")
    def handle(message):
        print("started", message.body)
        while not os.path.exists("go"):
            time.sleep(0.02)
        print("finished", message.body)
"""


@pytest.mark.targets("sqlite")
async def test_sighup_drains_however_often_it_comes(site, mq):
    daemon = Daemon(site, ["run", "app:worker"], ["env", "--default-signal=HUP"], app=HOLDING)
    await mq.publish("order", 1)
    await daemon.says("started 1")
    daemon.process.send_signal(signal.SIGHUP)
    await daemon.says("is stopping")
    for number in (signal.SIGHUP, signal.SIGTERM):
        daemon.process.send_signal(number)
    (site.folder / "go").touch()
    assert await daemon.exit_status() == 0
    assert "finished 1" in daemon.output


@pytest.mark.targets("sqlite")
async def test_sighup_is_ignored_under_nohup(site, mq):
    daemon = Daemon(site, ["run", "app:worker"], ["nohup"], app=HOLDING)
    await daemon.says("is handling")
    daemon.process.send_signal(signal.SIGHUP)
    await mq.publish("order", 1, delay="200ms")
    await daemon.says("started 1")
    assert "is stopping" not in daemon.output


@pytest.mark.targets("sqlite")
async def test_failures_are_logged_whenever_the_app_calls_dictconfig(site, mq):
    app = """
        import logging.config, mqdelay
        logging.config.dictConfig({"version": 1})
        worker = mqdelay.Worker("a")

        @worker.on("order", retry=["1ms"])
        def handle(message):
            if message.attempt == 2:
                handlers = {"own": {"class": "logging.StreamHandler", "formatter": "own"}}
                logging.config.dictConfig({
                    "version": 1, "formatters": {"own": {"format": "own %(levelname)s %(name)s"}},
                    "handlers": handlers, "root": {"handlers": ["own"]},
                })
            raise OSError("no disk")
    """
    daemon = Daemon(site, ["run", "app:worker"], app=app)
    await mq.publish("order", 1)
    await daemon.says("attempt 1, ended in 'OSError: no disk'")
    await daemon.says("own ERROR mqdelay")
