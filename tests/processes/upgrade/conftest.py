import io
import subprocess
import tarfile

import pytest

from tests.support import ROOT

RELEASES = {"0.1.0": "026c58f", "0.2.0": "ee59a1f"}
"""Each release, and its commit. Both write format 1, and the first only a part of it."""


@pytest.fixture(scope="session", params=RELEASES)
def release(request, tmp_path_factory):
    """A folder with the package as that release had it, taken from the repository's history."""
    folder = tmp_path_factory.mktemp(request.param)
    command = ["git", "archive", RELEASES[request.param], "mqdelay"]
    archive = subprocess.run(command, cwd=ROOT, capture_output=True)
    assert archive.returncode == 0, f"these tests need a clone with its history: {archive.stderr}"
    with tarfile.open(fileobj=io.BytesIO(archive.stdout)) as files:
        files.extractall(folder, filter="data")
    return folder
