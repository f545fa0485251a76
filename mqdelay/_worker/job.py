from dataclasses import dataclass, replace

from mqdelay._contract.delivery import Delivery
from mqdelay._model.envelope import Envelope


@dataclass(slots=True, eq=False)
class Job:
    """A message in this process, from its arrival until it is settled.

    It outlives a lost connection or lease: if the server hands the same copy out here again, the job takes
    over the new delivery, and neither runs a second time nor counts that as an interruption.
    """

    delivery: Delivery
    interruptions: int
    """How many times in a row the message was handed out and never settled, before it came here."""
    received_at: float
    decided: bool = False
    """Whether an attempt has ended, with a result that holds for any delivery of this copy."""
    successor: Envelope | None = None
    """What is to be stored in its place. None if it is only to be acked."""
    failure: BaseException | None = None
    """What a limit's `per` function raised, which the attempt raises in place of running the handler."""
    started_at: float = 0
    """When its attempt began, by `time.monotonic`. 0 until then."""
    thread: int | None = None
    coroutine: object = None
    """With `thread`, where the user's code is running, so that its stack can be shown."""
    reported: bool = False
    """Whether it has been logged as stuck."""

    def unstarted(self) -> Envelope:
        """The successor that puts it back as it came."""
        return replace(self.delivery.envelope, interruptions=self.interruptions)
