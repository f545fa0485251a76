import os
import subprocess

import pytest

from tests.processes.service.daemon import AS_PID_1


@pytest.fixture(scope="module")
def pid_namespaces():
    if not os.environ.get("CI") and subprocess.run(" ".join([*AS_PID_1, "true"]), shell=True).returncode:
        pytest.skip("needs `unshare`, and the right to make a PID namespace")
