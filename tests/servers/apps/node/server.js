// An HTTP server on Node's own modules.
const { randomUUID } = require("node:crypto");
const { readFile } = require("node:fs/promises");
const { createServer } = require("node:http");

const token = randomUUID();

createServer(async (request, response) => {
  const number = Number(request.url.replace("/square/", ""));
  // This read goes through libuv's thread pool.
  const host = (await readFile("/proc/sys/kernel/hostname", "utf8")).trim();
  response.end(JSON.stringify({ square: number * number, token, host }));
}).listen(8000);
