"""An order that is not paid in time expires."""

import os
from contextlib import asynccontextmanager
from typing import Annotated

import orders
from fastapi import Depends, FastAPI, HTTPException, Request
from fastapi.concurrency import run_in_threadpool
from orders import UNPAID, Unpaid

from mqdelay import Client

PAY_WITHIN = os.environ.get("PAY_WITHIN", "30m")


@asynccontextmanager
async def lifespan(app: FastAPI):
    async with Client() as mq:
        yield {"mq": mq}


async def get_mq(request: Request) -> Client:
    return request.state.mq


app = FastAPI(lifespan=lifespan)
MQ = Annotated[Client, Depends(get_mq)]


@app.post("/orders", status_code=201)
async def place(item: str, mq: MQ):
    order_id = await run_in_threadpool(orders.create, item)
    receipt = await mq.publish(UNPAID, Unpaid(order_id=order_id), delay=PAY_WITHIN, key=str(order_id))
    return {"id": order_id, "pay_by": receipt.due_at}


@app.post("/orders/{order_id}/pay")
async def pay(order_id: int, mq: MQ):
    if not await run_in_threadpool(orders.close, order_id, "paid"):
        raise HTTPException(409, "there is no such unpaid order")
    await mq.cancel(UNPAID, key=str(order_id))
    return {"status": "paid"}


@app.get("/orders/{order_id}")
def show(order_id: int):
    if not (status := orders.status(order_id)):
        raise HTTPException(404, "there is no such order")
    return {"status": status}
