"""Every public name explains itself, since a docstring is what an editor shows."""

import ast
import inspect
import pkgutil
from importlib import import_module

import pytest

import mqdelay

INTERNAL = ("mqdelay.backends", "mqdelay.cli")


def public_modules():
    names = ["mqdelay", *(found.name for found in pkgutil.walk_packages(mqdelay.__path__, "mqdelay."))]
    return [name for name in names if "._" not in name and not name.startswith(INTERNAL)]


def is_ours(thing):
    return getattr(thing, "__module__", "").startswith("mqdelay")


def has_docstring(thing):
    if inspect.isclass(thing):  # A dataclass or a named tuple makes one up.
        return bool(ast.get_docstring(ast.parse(inspect.getsource(thing)).body[0]))
    return bool(inspect.getdoc(thing))


def public_things(module):
    own = [name for name, thing in vars(module).items() if getattr(thing, "__module__", 0) == module.__name__]
    for name in getattr(module, "__all__", [name for name in own if not name.startswith("_")]):
        thing = getattr(module, name)
        if is_ours(thing) and (inspect.isclass(thing) or inspect.isfunction(thing)):
            yield name, thing
            if inspect.isclass(thing):
                for member_name, member in inspect.getmembers_static(thing):
                    function = getattr(member, "fget", None) or getattr(member, "__func__", member)
                    if not member_name.startswith("_") and inspect.isfunction(function) and is_ours(function):
                        yield f"{name}.{member_name}", getattr(thing, member_name)


@pytest.mark.parametrize("name", public_modules())
def test_every_public_name_has_a_docstring(name):
    module = import_module(name)
    assert module.__doc__
    assert [name for name, thing in public_things(module) if not has_docstring(thing)] == []


def test_the_check_reaches_methods_and_other_modules():
    assert {"Client", "Client.publish", "Topic.decode"} <= dict(public_things(mqdelay)).keys()
    assert {"mqdelay.admin", "mqdelay.adapters.pika"} <= set(public_modules())
