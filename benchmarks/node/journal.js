// The journal of journal.py. Node cannot map a file, so a column is kept in memory and written in ranges.
import { openSync, writeSync } from "node:fs";

const CAPACITY = 2_000_000;
const file = openSync(process.env.BENCH_JOURNAL, "r+");

class Column {
  #cells = new BigInt64Array(CAPACITY);
  #first = Infinity;
  #last = -1;

  constructor(index) {
    this.offset = index * CAPACITY * 8;
  }

  get(n) {
    return this.#cells[n];
  }

  set(n, value) {
    this.#cells[n] = value;
    this.#first = Math.min(this.#first, n);
    this.#last = Math.max(this.#last, n);
  }

  flush() {
    if (this.#last < 0) return;
    const changed = this.#cells.subarray(this.#first, this.#last + 1);
    writeSync(file, changed, 0, changed.byteLength, this.offset + this.#first * 8);
    [this.#first, this.#last] = [Infinity, -1];
  }
}

export const [dueMs, startedNs, runs] = [0, 1, 2].map((index) => new Column(index));
