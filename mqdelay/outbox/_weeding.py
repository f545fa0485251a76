"""What the later rows of a key mean for the row that a relay has claimed.

After an outage, a key's rows must end as they would have if each had been sent when it was committed.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field

from mqdelay._model.limits import fit_error
from mqdelay.outbox._source import Claim, Failure, Settlement, Source

_FIRST_PAGE, _LARGEST_PAGE = 4, 10_000


@dataclass
class Weeded:
    to_send: list[Claim] = field(default_factory=list)
    companions: list[Claim] = field(default_factory=list)
    """To be sent too. See `_First`."""
    unsent: list[Settlement] = field(default_factory=list)
    successors: dict[int, int] = field(default_factory=dict)
    """For a claim, the row that waits right behind it. Both are named by their ordinals."""


async def weed(source: Source, claims: Sequence[Claim], room: int, lease_ms: int) -> Weeded:
    """For each of these, it may claim up to `room` companions."""
    weeded = Weeded()
    keyed = [
        claim
        for claim in claims
        if claim.row.message_key is not None and claim.row.operation != "cancel-prefix" and not claim.fault
    ]
    later = await source.later_rows(keyed) if keyed else {}
    # A malformed row replaces nothing, so each that would is checked first.
    superseders = {superseder for superseder, _ in later.values() if superseder}
    looked_at = await source.look_at(superseders) if superseders else []
    malformed = {claim.ordinal: claim for claim in [*looked_at, *claims] if claim.fault}
    weeded.unsent += [(one, Failure(fit_error(one.fault or ""), None, True)) for one in malformed.values()]
    sound = {claim.ordinal for claim in looked_at if not claim.fault}

    followed = []
    for claim in claims:
        if claim.fault:
            continue
        superseder, has_followers = later.get(claim.ordinal, (None, False))
        if superseder and superseder not in sound:
            weeded.unsent.append((claim, Failure(f"row {superseder} could not replace it", 0)))
        elif superseder and claim.row.operation != "cancel":
            # Sending it would let a worker start an overdue message just ahead of its cancel.
            # A cancel is always sent, since the publish after it may be held up.
            weeded.unsent.append((claim, None))
        elif has_followers and not superseder:
            followed.append(_First(claim, claim.ordinal, room))
        else:
            weeded.to_send.append(claim)

    await _absorb_followers(source, followed)
    weeded.to_send += [first.claim for first in followed]
    weeded.successors = {first.claim.ordinal: first.successor for first in followed if first.successor}
    if last_of := {ordinal: first.successor for first in followed for ordinal in first.companions}:
        weeded.companions = companions = await source.claim_out_of_turn(list(last_of), lease_ms)
        weeded.successors |= {one.ordinal: last for one in companions if (last := last_of[one.ordinal])}
    return weeded


@dataclass
class _First:
    """A key's first row, as it takes in the `replace=False` rows and reschedules behind it."""

    claim: Claim
    read_up_to: int
    room: int
    successor: int | None = None
    """The first row that stays."""
    is_done: bool = False
    companions: list[int] = field(default_factory=list)
    """Later `replace=False` rows that each fell due before the next was written, as this one did.

    None of them waits, so none can turn another down, and they can be sent in any order.
    """
    _latest: Claim | None = None
    """The successor, while the rows so far are all `replace=False`. The next may make it a companion."""

    def take_in(self, followers: Sequence[Claim]) -> list[int]:
        """Returns the rows that need not be sent. Those were written before this one's due time.

        A backend would have turned down each such `replace=False`, and made each such move. After an outage
        it would do the opposite, since the first message is overdue by then.
        """
        absorbed = []
        for follower in followers:
            first, row, self.read_up_to = self.claim.row, follower.row, follower.ordinal
            if follower.fault:
                continue
            if latest := self._latest:
                is_keep = row.operation == "keep"
                if is_keep and row.written_ms < (latest.row.due_ms or 0):
                    absorbed.append(follower.ordinal)
                elif is_keep and len(self.companions) < self.room:
                    self.companions.append(latest.ordinal)
                    self.successor, self._latest = follower.ordinal, follower
                else:
                    self.is_done = True
                    break
                continue
            # Only the backend knows whether a message waits behind a reschedule, for a `keep` to yield to.
            is_known = first.is_message or first.operation == row.operation
            if not is_known or row.written_ms >= (first.due_ms or 0):
                if not self.successor and first.operation == row.operation == "keep":
                    self.successor, self._latest = follower.ordinal, follower
                    continue
                self.successor, self.is_done = self.successor or follower.ordinal, True
                break
            surplus: int | None = follower.ordinal
            if row.operation == "reschedule":
                self.claim = self.claim._replace(row=first._replace(due_ms=row.due_ms, first_due_ms=None))
                # An earlier message may stay in place of this one, so the last move is sent as well.
                if first.operation == "keep":
                    surplus, self.successor = self.successor, follower.ordinal
            if surplus:
                absorbed.append(surplus)
        return absorbed


async def _absorb_followers(source: Source, firsts: Sequence[_First]) -> None:
    """The rows go before the message is sent, so its handler sees what they committed with."""
    page = _FIRST_PAGE
    while firsts:
        found = await source.followers([(first.claim, first.read_up_to) for first in firsts], page)
        absorbed = []
        for first, followers in zip(firsts, found, strict=True):
            if ordinals := first.take_in(followers):
                absorbed.append((first.claim, ordinals))
            first.is_done |= len(followers) < page
        if absorbed:
            await source.absorb(absorbed)
        firsts = [first for first in firsts if not first.is_done]
        page = min(page * 4, _LARGEST_PAGE // max(1, len(firsts)))
