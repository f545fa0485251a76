"""Workers for tests that need a process: the body says what to do, and a file says what was done."""

import asyncio
import ctypes
import json
import os
import signal
import sys
import time

from mqdelay import Reject, Worker

worker = Worker("a")
plain_worker = Worker("a")
wide_worker = Worker("a")


async def leave():
    sys.exit(0)


def note(event, message):
    entry = {
        "event": event,
        "id": message.id,
        "body": message.body,
        "attempt": message.attempt,
        "pid": os.getpid(),
    }
    with open(os.environ["JOURNAL"], "a") as journal:
        journal.write(json.dumps(entry) + "\n")


@wide_worker.on("other")
@wide_worker.on("order")
@worker.on("other")
@worker.on("order", concurrency=8)
async def obey(message):
    note("start", message)
    if "deadlock" in message.body:
        time.sleep(600)
    if "block" in message.body:
        await asyncio.sleep(0.01)
        time.sleep(message.body["block"])
    if message.body.get("kill"):
        if "block" not in message.body:
            await asyncio.sleep(message.body.get("sleep", 0.01))
        os.kill(os.getpid(), signal.SIGKILL)
    if "thread" in message.body:
        await asyncio.to_thread(time.sleep, message.body["thread"])
    if "exit" in message.body and message.attempt == 1:
        await asyncio.Task(leave())
    await asyncio.sleep(message.body.get("sleep", 0))
    note("end", message)


@plain_worker.on("order")
def obey_plainly(message):
    note("start", message)
    if "gil" in message.body:
        ctypes.PyDLL(None).sleep(message.body["gil"])  # Unlike `time.sleep`, this keeps the GIL.
    if "gil_until" in message.body:  # Opening a named pipe waits for a writer.
        ctypes.PyDLL(None).open(os.fsencode(message.body["gil_until"]), os.O_RDONLY)
    time.sleep(message.body.get("sleep", 0))
    if message.body.get("reject"):
        raise Reject("no")
    note("end", message)
