import subprocess
import sys

import pytest

FRAMEWORKS = ["celery", "django", "dramatiq"]


def python(program):
    return subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)


def test_importing_mqdelay_loads_no_framework():
    loaded = python(
        "import sys, mqdelay.cli, mqdelay.integrations, mqdelay.outbox; print(*sys.modules)"
    ).stdout
    assert "mqdelay.integrations" in loaded.split()
    assert not set(loaded.split()) & {*FRAMEWORKS, "kombu", "amqp", "django_tasks"}


@pytest.mark.parametrize("name", FRAMEWORKS)
def test_a_missing_extra_is_named(name):
    result = python(f"import sys; sys.modules[{name!r}] = None; import mqdelay.integrations.{name}")
    assert f"mqdelay[{name}]" in result.stderr.splitlines()[-1]
