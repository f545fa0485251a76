"""Looking at the functions that users register."""

import inspect
from collections.abc import Callable

from mqdelay._model.errors import InvalidArgument


def check_function(function: Callable[..., object], role: str, count: int, arguments: str) -> None:
    """Refuse what could never be called with `count` arguments, or would do nothing if it were."""
    if inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function):
        raise InvalidArgument(f"{role} cannot be a generator: remove its `yield`")
    try:
        inspect.signature(function, follow_wrapped=False).bind(*[None] * count)
    except TypeError:
        raise InvalidArgument(f"{role} is a function of {arguments}") from None
    except ValueError:  # Some built-in functions have no signature.
        pass


def is_async(function: Callable[..., object]) -> bool:
    return inspect.iscoroutinefunction(function) or inspect.iscoroutinefunction(type(function).__call__)
