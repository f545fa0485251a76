"""Half an hour passes in no time, and no broker is needed."""

import pytest
from api import app, get_mq
from expiry import worker
from httpx import ASGITransport, AsyncClient

from mqdelay.testing import VirtualClient


@pytest.mark.asyncio
async def test_only_an_unpaid_order_expires(tmp_path, monkeypatch):
    monkeypatch.setenv("ORDERS_DB", str(tmp_path / "orders.db"))
    async with (
        VirtualClient(worker) as mq,
        AsyncClient(transport=ASGITransport(app), base_url="http://shop") as shop,
    ):
        monkeypatch.setitem(app.dependency_overrides, get_mq, lambda: mq)
        await shop.post("/orders?item=tea")
        await shop.post("/orders?item=cake")

        assert await mq.advance("29m") == []
        await shop.post("/orders/1/pay")
        [run] = await mq.advance("1m")

        assert run.body.order_id == 2
        assert (await shop.get("/orders/1")).json() == {"status": "paid"}
        assert (await shop.get("/orders/2")).json() == {"status": "expired"}
        assert (await shop.post("/orders/2/pay")).status_code == 409
