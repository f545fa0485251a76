"""Dead letters by their kind of error, and how a link or a form names some of them."""

from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, fields, replace
from hashlib import sha256
from typing import Any, Self

from mqdelay import InvalidArgument
from mqdelay.admin import DeadLetter

_PREVIEW_BYTES = 200


def digest(text: str) -> str:
    """An error is too long for a link, and an id may not survive one."""
    return sha256(text.encode(errors="surrogatepass")).hexdigest()[:24]


def kind_of(letter: DeadLetter) -> str:
    """Every refresh sorts all of the letters again, and the rule is too slow for that."""
    return letter.kind if isinstance(letter, _Preview) else letter.error_kind


@dataclass(frozen=True, slots=True)
class _Preview(DeadLetter):
    kind: str = ""


def preview(letter: DeadLetter) -> DeadLetter:
    whole = {field.name: getattr(letter, field.name) for field in fields(letter)}
    short: dict[str, Any] = {"body": letter.body[:_PREVIEW_BYTES], "headers": {}, "properties": {}}
    return _Preview(**whole | short, kind=letter.error_kind)


@dataclass(frozen=True)
class Choice:
    """The letters that a page showed, and none that died later. What is empty matches every letter."""

    group: str = ""
    topic: str = ""
    error: str = ""
    letter: str = ""
    search: str = ""
    until_ms: int | None = None
    count: int | None = None

    @classmethod
    def read(cls, query: Mapping[str, str]) -> Self:
        group, topic, error, letter, search = (
            query.get(name, "") for name in ("group", "topic", "error", "letter", "search")
        )
        until_ms, count = read_number(query, "until_ms"), read_number(query, "count")
        return cls(group, topic, error, letter, search.strip(), until_ms, count)

    @classmethod
    def of(cls, letter: DeadLetter) -> Self:
        return cls(letter.group, letter.topic, "", _fingerprint(letter), "", _failed_ms(letter), 1)

    @property
    def query(self) -> Mapping[str, object]:
        return vars(self)

    @property
    def is_bounded(self) -> bool:
        return bool(self.group and self.topic and self.count) and self.until_ms is not None

    def __call__(self, letter: DeadLetter) -> bool:
        return (
            self.group in ("", letter.group)
            and self.topic in ("", letter.topic)
            and (self.until_ms is None or _failed_ms(letter) <= self.until_ms)
            and (not self.search or _mentions(letter, self.search.casefold()))
            and (not self.error or self.error == digest(kind_of(letter)))
            and (not self.letter or self.letter == _fingerprint(letter))
        )

    def narrowed_to(self, letters: Sequence[DeadLetter]) -> Self:
        """For a form. The letters are all that match, and are of one group and one topic."""
        first, until_ms = letters[0], max(map(_failed_ms, letters))
        return replace(self, group=first.group, topic=first.topic, until_ms=until_ms, count=len(letters))


@dataclass(frozen=True)
class Pile:
    """Letters of one group on one topic, and how a form names them."""

    choice: Choice
    letters: list[DeadLetter]

    @property
    def kinds(self) -> Counter[str]:
        return Counter(map(kind_of, self.letters))

    @property
    def title(self) -> str:
        """For letters of one kind. Nothing needs masking if their errors are all the same."""
        first = self.letters[0]
        return first.error if all(each.error == first.error for each in self.letters) else kind_of(first)

    @property
    def replayable(self) -> int:
        return sum(letter.replayable and not letter.withdrawn for letter in self.letters)


def matching(letters: Iterable[DeadLetter], choice: Choice) -> list[DeadLetter]:
    """The newest first, after any whose key is just what was searched for."""
    return sorted(
        filter(choice, letters), key=lambda letter: (letter.key != choice.search, -_failed_ms(letter))
    )


def by_kind(letters: Iterable[DeadLetter], choice: Choice) -> list[Pile]:
    """The commonest first, after any that has the very key that was searched for."""
    piles = [
        Pile(replace(choice.narrowed_to(same), error=digest(kind_of(same[0]))), same)
        for same in _sort_into(letters, lambda letter: (letter.group, letter.topic, kind_of(letter)))
    ]
    return sorted(piles, key=lambda pile: (pile.letters[0].key != choice.search, -len(pile.letters)))


def across_kinds(letters: Iterable[DeadLetter], choice: Choice) -> list[Pile]:
    """All that match in each group and topic, where they are of several kinds."""
    inboxes = _sort_into(letters, lambda letter: (letter.group, letter.topic))
    piles = [Pile(choice.narrowed_to(same), same) for same in inboxes]
    return [pile for pile in piles if len(pile.kinds) > 1]


def read_number(query: Mapping[str, str], name: str) -> int | None:
    try:
        return int(query[name]) if name in query else None
    except ValueError:
        raise InvalidArgument(f"this link is broken: its {name} is not a number") from None


def _sort_into(
    letters: Iterable[DeadLetter], name_of: Callable[[DeadLetter], Hashable]
) -> Iterable[list[DeadLetter]]:
    alike = defaultdict(list)
    for letter in letters:
        alike[name_of(letter)].append(letter)
    return alike.values()


def _failed_ms(letter: DeadLetter) -> int:
    return round(letter.failed_at.timestamp() * 1000) if letter.failed_at else 0


def _fingerprint(letter: DeadLetter) -> str:
    """Ids are not unique."""
    return digest(repr((letter.id, letter.key, _failed_ms(letter), letter.body[:_PREVIEW_BYTES])))


def _mentions(letter: DeadLetter, text: str) -> bool:
    """An id must match whole, or a short key would be found in most of them."""
    return text == letter.id.casefold() or any(
        text in part.casefold() for part in (letter.key or "", letter.error, kind_of(letter))
    )
