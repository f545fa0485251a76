import subprocess
import sys

import pytest

from tests.support import ROOT, eventually


def test_its_own_test_passes():
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider"]
    subprocess.run(command, cwd=ROOT / "examples" / "fastapi_orders", check=True)


@pytest.mark.targets("rabbitmq-4.3")
async def test_the_daemon_expires_only_the_unpaid_order(example):
    example.choose("fastapi_orders", PAY_WITHIN="1s")
    example.start("uvicorn", "api:app", "--fd", str(example.fd))
    for path in ("/orders?item=tea", "/orders/1/pay", "/orders?item=cake"):
        (await example.web.post(path)).raise_for_status()
    example.start("mqdelay", "run", "expiry:worker")

    async def expired():
        return await example.get("/orders/2") == {"status": "expired"}

    await eventually(expired)
    assert await example.get("/orders/1") == {"status": "paid"}
