// BullMQ's worker, with 100 jobs at once.
import { Worker } from "bullmq";
import { Redis } from "ioredis";

import { runs, startedNs } from "./journal.js";

const FLUSH_MS = 50;
let flushing = null;

function flush() {
  flushing = null;
  startedNs.flush();
  runs.flush();
}

async function handle({ data: { n } }) {
  if (!runs.get(n)) startedNs.set(n, BigInt(Math.round((performance.timeOrigin + performance.now()) * 1e6)));
  runs.set(n, runs.get(n) + 1n);
  flushing ??= setTimeout(flush, FLUSH_MS);
}

const connection = new Redis(process.env.BENCH_URL, { maxRetriesPerRequest: null });
new Worker("bench", handle, { connection, concurrency: 100 });
