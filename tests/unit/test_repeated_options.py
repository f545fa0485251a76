"""No command silently keeps only the last of a repeated option."""

import pytest
from typer.main import get_command
from typer.testing import CliRunner

from mqdelay import InvalidArgument
from mqdelay.cli import app


def single_options(command, path=()):
    for name, inner in getattr(command, "commands", {}).items():
        yield from single_options(inner, (*path, name))
    for option in command.params:
        if option.param_type_name == "option" and not (option.multiple or option.is_flag):
            yield path, option.opts[0]


def test_every_option_with_one_value_refuses_a_second():
    options = list(single_options(get_command(app)))
    assert (("relay",), "--from") in options and (("dead", "list"), "--url") in options
    for path, option in options:
        error = CliRunner().invoke(app, [*path, option, "1", f"{option}=2"]).exception
        assert isinstance(error, InvalidArgument) and f"{option} is given 2 times" in str(error), path


@pytest.mark.parametrize("command", ["bridge", "setup"])
@pytest.mark.parametrize(
    ("pairs", "reason"),
    [("--from a --from b --to c", "its own --to"), ("--from a --to b --from a --to c", "given twice")],
)
def test_sources_and_targets_must_pair_up(command, pairs, reason):
    assert reason in str(CliRunner().invoke(app, [command, *pairs.split()]).exception)
