"""Telling which errors are alike, although each names its own message."""

import re

_LONGEST_READ, _LONGEST_KIND = 2000, 300
_EXCEPTION_NAME = re.compile(r"[A-Za-z_][\w.]*(?:: |$)")
_ONLY_A_NAME = re.compile(r"'[A-Za-z_]+'")  # As in KeyError: 'total'.
_PART = re.compile(
    r"""(?P<status>\b(?i:http|status|status_code|code|errno|error)[ :=']{1,3}\d{1,3}\b(?![.-]\w))
      | (?P<quoted>(?<!\w)b?(?:'[^'\n]*'|"[^"\n]*"))
      | (?:-(?=\d))?\w+(?:[@.%+-]+\w+)*""",
    re.VERBOSE,
)
# A digit, an email address, or random letters such as cus_NffrFeUfNVbH.
_LOOKS_LIKE_A_VALUE = re.compile(r"[\d@]|[a-z][A-Z].*?[a-z][A-Z].*?[a-z][A-Z]")
_LIST = re.compile("…(?:, ?…)+")


def error_kind(error: str, *own_names: str | None) -> str:
    """The error with "…" for each value. `own_names` are values too, such as the message's key."""

    def mask(part: re.Match[str]) -> str:
        is_value = part["quoted"] or part[0] in own_names or _LOOKS_LIKE_A_VALUE.search(part[0])
        return "…" if is_value and not part["status"] else part[0]

    error = error[:_LONGEST_READ]
    start = name.end() if (name := _EXCEPTION_NAME.match(error)) else 0
    if _ONLY_A_NAME.fullmatch(error, start) and error[start + 1 : -1] not in own_names:
        return error[:_LONGEST_KIND]
    return (error[:start] + _LIST.sub("…", _PART.sub(mask, error[start:])))[:_LONGEST_KIND]
