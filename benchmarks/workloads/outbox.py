"""Writing to the outbox, and relaying from it."""

from benchmarks.rig.stage import Stage


def writes(stage: Stage, count: int) -> dict:
    """Transactions of one insert, without a publish and with one."""
    stage.producer, figures = stage.new_producer(), {}
    stage.publish(stage.numbers(50), "own", name="transactions", publishes=False)
    for figure, publishes in (("bare_us", False), ("outbox_us", True)):
        numbers = stage.numbers(stage.scaled(count))
        _, seconds, _ = stage.publish(numbers, "own", name="transactions", publishes=publishes)
        figures[figure] = seconds / len(numbers) * 1e6
    stage.publish_and_wait(numbers, "own", name="relay")
    return figures


def relay(stage: Stage, count: int, kind: str) -> dict:
    """A relay starts on a backlog, and runs until each message has been handled."""
    stage.producer, numbers = stage.new_producer(), stage.numbers(stage.scaled(count))
    stage.publish(numbers, "own", name="backlog", kind=kind)
    _, seconds, cpu = stage.publish(numbers, "own", name="relay")
    stage.wait_for(numbers)
    return {"per_s": len(numbers) / seconds, "worker_us": cpu / len(numbers) * 1e6}
