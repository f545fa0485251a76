// BullMQ's publishing process. It takes the commands of producer.py that the burst and steady workloads use.
import { createInterface } from "node:readline";
import { setTimeout as sleep } from "node:timers/promises";

import { Queue } from "bullmq";
import { Redis } from "ioredis";

import { dueMs } from "./journal.js";

const IN_FLIGHT = 64;
const padding = "x".repeat(200 - '{"n":12345,"padding":""}'.length);
const connection = new Redis(process.env.BENCH_URL);
const queue = new Queue("bench", { connection, defaultJobOptions: { removeOnComplete: true } });

function publish(n, due) {
  dueMs.set(n, BigInt(due));
  const timestamp = Date.now();
  return queue.add("handle", { n, padding }, { timestamp, delay: Math.max(0, due - timestamp) });
}

async function forEach([start, stop], call, stopMs) {
  let next = start;
  async function lane() {
    while (next < stop && Date.now() < (stopMs ?? Infinity)) await call(next++);
  }
  await Promise.all(Array.from({ length: IN_FLIGHT }, lane));
  return next - start;
}

const commands = {
  at: ({ span, due_ms, step_ms = 0, stop_ms }) =>
    forEach(span, (n) => publish(n, due_ms + (n - span[0]) * step_ms), stop_ms),

  after: ({ span, delay_ms }) => forEach(span, (n) => publish(n, Date.now() + delay_ms)),

  async paced({ span: [start, stop], rate, delays_ms: [shortest, longest] }) {
    const [began, publishes] = [Date.now(), []];
    for (let n = start; n < stop; n++) {
      await sleep(Math.max(0, began + ((n - start) * 1000) / rate - Date.now()));
      publishes.push(publish(n, Date.now() + shortest + Math.round(Math.random() * (longest - shortest))));
    }
    await Promise.all(publishes);
    return null;
  },
};

for await (const line of createInterface({ input: process.stdin })) {
  const [command, options] = JSON.parse(line);
  const [started, cpu] = [performance.now(), process.cpuUsage()];
  const result = await commands[command](options);
  const [seconds, { user, system }] = [(performance.now() - started) / 1000, process.cpuUsage(cpu)];
  dueMs.flush();
  console.log(JSON.stringify([result, seconds, (user + system) / 1e6]));
}
connection.disconnect();
