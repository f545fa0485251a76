"""The doctor's cure for queues that cannot pass their due messages on."""

import re
from collections.abc import Collection, Mapping
from urllib.parse import quote

from mqdelay._contract.admin import Finding
from mqdelay.backends.rabbitmq.inspection.counts import FORWARDING_SLOTS
from mqdelay.backends.rabbitmq.inspection.policies import some_of

TUNE = "set dead_letter_worker_publisher_confirm_timeout to 5000 in advanced.config"


def judge_stalls(counts: Mapping[str, int], vhost: str) -> Finding:
    return Finding(
        "fault" if max(counts.values()) >= FORWARDING_SLOTS else "warning",
        f"The broker cannot forward {sum(counts.values()):,} due messages from {some_of(sorted(counts), 3)}; "
        f"{FORWARDING_SLOTS} can stall a queue",
        f"First mend any queue or exchange that is full or missing. {retry_advice(counts, vhost)}\n"
        f"So that a restart holds messages for only seconds, {TUNE}",
    )


def retry_advice(queues: Collection[str], vhost: str) -> str:
    return (
        "A stock broker tries again every 3 minutes. To make it try now, which loses nothing, "
        f"run this on any of its nodes:\n{_retry_command(queues, vhost)}"
    )


def _retry_command(queues: Collection[str], vhost: str) -> str:
    """Ends the process that forwards for each queue. The broker starts another, and the queue gives it all.

    The pause matters: their supervisor gives up if it has to restart over 100 in a second.
    """
    names = ", ".join(map(_binary, sorted(queues)))
    return (
        "rabbitmqctl eval '[begin exit(Pid, kill), timer:sleep(50), Name end || "
        "Node <- rabbit_nodes:all_running(), "
        "{_, Pid, _, _} <- supervisor:which_children({rabbit_fifo_dlx_sup, Node}), "
        f"{{resource, {_binary(vhost)}, queue, Name}} <- [catch element(2, sys:get_state(Pid))], "
        f"lists:member(Name, [{names}])].'"
    )


def _binary(text: str) -> str:
    """An Erlang literal that is safe in a shell's single quotes, and can be wrapped at any of its spaces."""
    pieces = re.findall("[^%]{1,40}|%..", quote(text, safe="/:"))
    return '<<"' + '" "'.join(pieces).replace("%", "\\x") + '">>'
