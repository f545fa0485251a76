"""One RabbitMQ node."""

import io
import tarfile
import tempfile
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path

import trustme
from testcontainers.core.container import DockerContainer

from pytest_mqdelay import servers

from .base import DOCKER_DIR, Server, free_port

AMQPS = 5671
TUNING = DOCKER_DIR / "advanced.config"
BACK_TO_STOCK = """{ok, [{application, rabbit, App}]} = file:consult(code:where_is_file("rabbit.app")),
    [application:set_env(rabbit, Key, Value) || {Key, Value} <- proplists:get_value(env, App),
        lists:prefix("dead_letter_worker_", atom_to_list(Key))]."""
TLS_CONF = f"""
listeners.ssl.default = {AMQPS}
ssl_options.certfile = /etc/rabbitmq/server.pem
ssl_options.keyfile = /etc/rabbitmq/server.pem
ssl_options.verify = verify_none
"""


def _leader(vhost: str, queue: str) -> str:
    """The Erlang for a quorum queue's process."""
    name = f'rabbit_misc:r(<<"{vhost}">>, queue, <<"{queue}">>)'
    return f"amqqueue:get_pid(element(2, rabbit_amqqueue:lookup({name})))"


class RabbitMQ(Server, servers.RabbitMQ):
    """A broker, with `conf` as lines of rabbitmq.conf. Its other settings are stock.

    A stock broker may hold messages for minutes after a restart. `tuned` applies docker/advanced.config,
    which prevents that. `quick_restarts` applies it only to the queues that exist at a restart, so the
    tests that share the broker afterwards still get stock settings.

    `plugin_file` is a release (.ez) of the delayed-message plugin, to install and enable.
    """

    def __init__(
        self,
        version: str = "4.3",
        conf: str = "",
        tls: bool = False,
        management: bool = True,
        plugin_file: str | Path | None = None,
        tuned: bool = False,
        quick_restarts: bool = False,
    ) -> None:
        plugins = ["rabbitmq_management"] if management else []
        if plugin_file:
            plugins.append("rabbitmq_delayed_message_exchange")
        super().__init__(f"rabbitmq-{version}", conf, plugins)
        self.ports[AMQPS] = free_port()
        self.version = version
        self.tls = tls
        self.plugin_file = plugin_file
        self.tuned = tuned
        self.quick_restarts = quick_restarts
        self.tls_url = f"amqps://guest:guest@localhost:{self.ports[AMQPS]}/"
        self.ca_file: str | None = None
        if version != "3.10":
            self.settle_seconds = 0

    def configure(self, container: DockerContainer) -> None:
        super().configure(container)
        if self.plugin_file:
            release = Path(self.plugin_file)
            container.with_copy_into_container(release.read_bytes(), f"/opt/rabbitmq/plugins/{release.name}")
        files = {}
        if self.tuned:
            files["advanced.config"] = TUNING.read_text()
        if self.tls:
            files |= {"conf.d/30-tls.conf": TLS_CONF, "server.pem": self._issue_certificate()}
        for name, text in files.items():
            container.with_copy_into_container(text.encode(), f"/etc/rabbitmq/{name}")

    def start_again(self, wait: bool = True) -> None:
        if not self.quick_restarts:
            super().start_again(wait)
            return
        with tarfile.open(fileobj=(archive := io.BytesIO()), mode="w") as tar:
            tar.add(TUNING, TUNING.name)
        self.container.put_archive("/etc/rabbitmq", archive.getvalue())
        super().start_again()
        self.ctl("eval", BACK_TO_STOCK)

    def _issue_certificate(self) -> str:
        authority = trustme.CA()
        with tempfile.NamedTemporaryFile(suffix=".pem", delete=False) as file:
            file.write(authority.cert_pem.bytes())
        self.ca_file = file.name
        return authority.issue_cert("localhost").private_key_and_cert_chain_pem.bytes().decode()

    def __exit__(self, *_: object) -> None:
        if self.ca_file:
            Path(self.ca_file).unlink(missing_ok=True)
        super().__exit__()

    @contextmanager
    def quick_retries(self) -> Iterator[None]:
        """Queues that are declared meanwhile try a stalled message again after a second, not 3 minutes."""
        self.ctl("eval", "application:set_env(rabbit, dead_letter_worker_publisher_confirm_timeout, 1000).")
        try:
            yield
        finally:
            self.ctl("eval", BACK_TO_STOCK)

    @contextmanager
    def stuttering(self, process: str, stop_ms: int, run_ms: int) -> Iterator[None]:
        """Keep stopping one Erlang process, as a slow disk or a crowded machine does."""
        self.ctl(
            "eval",
            f"""Pid = {process}, register(stutter, spawn(fun Again() ->
                sys:suspend(Pid, infinity), timer:sleep({stop_ms}), sys:resume(Pid, infinity),
                receive stop -> ok after {run_ms} -> Again() end end)).""",
        )
        try:
            yield
        finally:
            self.ctl(
                "eval",
                "Ref = monitor(process, stutter), stutter ! stop, receive {_, Ref, _, _, _} -> ok end.",
            )

    def slow_disk(self) -> AbstractContextManager[None]:
        return self.stuttering("whereis(ra_log_wal)", stop_ms=400, run_ms=20)

    def busy_queue(self, vhost: str, name: str) -> AbstractContextManager[None]:
        return self.stuttering(f"whereis(element(1, {_leader(vhost, name)}))", stop_ms=600, run_ms=5)

    @contextmanager
    def frozen_queue(self, vhost: str, name: str) -> Iterator[None]:
        self.ctl("eval", f"sys:suspend({_leader(vhost, name)}).")
        try:
            yield
        finally:
            self.ctl("eval", f"sys:resume({_leader(vhost, name)}).")

    @contextmanager
    def leaderless_queue(self, vhost: str, name: str) -> Iterator[None]:
        self.ctl("eval", f"ok = ra:stop_server(quorum_queues, {_leader(vhost, name)}).")
        try:
            yield
        finally:
            # Deleting a queue whose dead-letter worker is still starting breaks 3.10 and 4.0 for good.
            self.ctl(
                "eval",
                f"""Queue = {_leader(vhost, name)}, ra:restart_server(quorum_queues, Queue),
                {{ok, _, _}} = ra:members(Queue, 60000), timer:sleep(200),
                [catch sys:get_state(Pid) ||
                    {{_, Pid, _, _}} <- supervisor:which_children(rabbit_fifo_dlx_sup)],
                ok.""",
            )
