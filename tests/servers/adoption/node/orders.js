// A shop that knows mqdelay only from docs/how-to/bridge.md. Usage: node orders.js URL ORDERS
//
// Each order gets a timeout. Then a third of them are paid, and a third are given more time.
// It prints a line for each timeout that arrives, and ends once the last has.
import { setTimeout as sleep } from "node:timers/promises";
import amqp from "amqplib";

const [url, orders] = [process.argv[2], Number(process.argv[3])];
const connection = await amqp.connect(url);
const channel = await connection.createConfirmChannel();

function send(routingKey, body, headers) {
  channel.publish("orders.delay", routingKey, Buffer.from(JSON.stringify(body)), { headers, persistent: true });
}

function timeOut(order, version, delay) {
  send("order.timeout", { order, version, due: Date.now() + delay }, { "x-delay": delay, "x-delay-key": order });
}

const { queue } = await channel.assertQueue("timeouts");
await channel.bindQueue(queue, "orders.due", "order.timeout");
const finished = new Promise((finish) => {
  const receive = (message) => {
    const { order, version, due } = JSON.parse(message.content);
    version === "end" ? finish() : console.log(order, version, Date.now() >= due ? "due" : "early");
  };
  channel.consume(queue, receive, { noAck: true });
});

for (let order = 0; order < orders; order++) {
  timeOut(order, "first", 2000);
  send("order.unbound", { order }, { "x-delay": 10 });
  if (order % 3 === 1) send("", {}, { "x-delay-cancel": order });
  if (order % 3 === 2) timeOut(order, "extended", 2500);
  if (order === orders / 2) console.log("halfway");
  if (order % 10 === 0) await sleep(20);
}
await channel.waitForConfirms();
timeOut("end", "end", 4000);
await finished;
await sleep(1000); // A bridge that takes over sends the overdue ones all at once.
await connection.close();
