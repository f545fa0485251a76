"""Killing publishers and workers at each step of keeping keys."""

from chaos import key_steps
from chaos.faults import Harm
from chaos.world import World

SECONDS_TO_REACH = 90


def kill_after(role: str, step: str) -> Harm:
    def inflict(world: World) -> None:
        process, sign = world.random.choice(world.roles[role]), world.folder / key_steps.REACHED
        process.terminate()
        process.start(key_step=step)
        if not world.wait_for(lambda _: sign.exists(), SECONDS_TO_REACH, pause=0.1):
            raise RuntimeError(f"{process.name} never came to the step {step!r}")
        process.kill()
        sign.unlink()
        process.start()

    return Harm(f"kill a {role} after the step {step!r}", inflict)


WITH_A_STORE = [*(kill_after("publisher", step) for step in key_steps.WRITING), kill_after("worker", "check")]
# They keep this order, since a snapshot must be saved before one can be loaded.
WITH_STREAMS = [*WITH_A_STORE, *(kill_after("worker", step) for step in key_steps.READING_A_STREAM)]
