import subprocess
import sys
from pathlib import Path


def test_djangos_connection_and_test_cases(database):
    subprocess.run([sys.executable, Path(__file__).with_name("django_cases.py"), database.url], check=True)
    assert database.waiting() == ["committed"]
