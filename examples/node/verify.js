// Verifies one caller. Exchanges, routing keys and the content type come from the AsyncAPI document.
//
//   phonoprint schema asyncapi > asyncapi.json
//   PHONOPRINT_BROKER=amqp://localhost node verify.js asyncapi.json CLAIM en.ctm hu.ctm
//
// Each CTM file contains the call's phones in one stream, and is named after that stream.
import { randomUUID } from "node:crypto";
import { readFileSync } from "node:fs";
import { parse } from "node:path";
import amqp from "amqplib";

const PHONES_PER_CHUNK = 50;
const [documentFile, claim, ...ctmFiles] = process.argv.slice(2);
const { channels, defaultContentType } = JSON.parse(readFileSync(documentFile, "utf8"));
const getExchange = (name) => channels[name].bindings.amqp.exchange.name;

const connection = await amqp.connect(process.env.PHONOPRINT_BROKER ?? "amqp://localhost");
const channel = await connection.createConfirmChannel();
const session = randomUUID();
const route = randomUUID();

// Bind before opening the session, so that no result is missed.
const { queue } = await channel.assertQueue("", { exclusive: true });
const keyParts = { type: "decision", detail: "*", route };
const bindingKey = channels.results.address.replace(/{(\w+)}/g, (_, name) => keyParts[name]);
await channel.bindQueue(queue, getExchange("results"), bindingKey);

function parseCtmRow([, , start, duration, label]) {
  return { label, start: Number(start), end: Number(start) + Number(duration) };
}

function sendMessage(type, fields) {
  const body = Buffer.from(JSON.stringify({ type, version: 1, session, ...fields }));
  const options = { contentType: defaultContentType, persistent: true };
  channel.publish(getExchange("input"), "", body, options);
}

sendMessage("open", { claim, route, streams: ctmFiles.map((file) => parse(file).name) });
const chunkCounts = {};
for (const file of ctmFiles) {
  const stream = parse(file).name;
  const lines = readFileSync(file, "utf8").split("\n").map((line) => line.trim());
  const rows = lines.filter((line) => /^[^;]/.test(line)).map((line) => line.split(/\s+/));
  for (chunkCounts[stream] = 0; rows.length; chunkCounts[stream]++) {
    const phones = rows.splice(0, PHONES_PER_CHUNK).map(parseCtmRow);
    sendMessage("phones", {
      stream,
      seq: chunkCounts[stream],
      labels: phones.map((phone) => phone.label),
      starts: phones.map((phone) => phone.start),
      ends: phones.map((phone) => phone.end),
    });
  }
}
sendMessage("end", { phone_chunks: chunkCounts });
await channel.waitForConfirms();

const decision = await new Promise((resolve, reject) => {
  setTimeout(() => reject(new Error("no decision: is phonoprint serve running?")), 60_000).unref();
  channel.consume(queue, resolve, { noAck: true });
});
console.log(decision.content.toString());
await connection.close();
