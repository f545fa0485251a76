"""Runs on an earlier release: publishes each line of input with one client, and says how it went."""

import asyncio
import sys

from mqdelay import Client, MqdelayError


async def main(url):
    mq = Client(url)
    while line := (await asyncio.to_thread(sys.stdin.readline)).strip():
        try:
            await mq.publish("order", line, key=line)
        except MqdelayError as error:
            print(repr(error), flush=True)
        else:
            print("stored", flush=True)
    await mq.close()


asyncio.run(main(sys.argv[1]))
