// Prints the errors that the official AsyncAPI parser finds in the document on stdin.
import { text } from "node:stream/consumers";
import { Parser } from "@asyncapi/parser";

const { document, diagnostics } = await new Parser().parse(await text(process.stdin));
const errors = diagnostics.filter((diagnostic) => diagnostic.severity === 0);
console.log(
  JSON.stringify({
    errors: errors.map((diagnostic) => `${diagnostic.path.join("/")}: ${diagnostic.message}`),
    messages: document?.allMessages().all().map((message) => message.name()),
  }),
);
