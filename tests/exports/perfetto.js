// Runs Perfetto's trace processor, as built for its web UI, on one stream of RPC requests.
// Usage: node perfetto.js UI_FOLDER < requests > replies
const fs = require("node:fs");
const path = require("node:path");
const vm = require("node:vm");

const read = (name) => fs.readFileSync(path.join(process.argv[2], path.basename(name)));

// The engine expects to be a browser's worker: it loads its code by request, and talks to a port.
class XMLHttpRequest {
  open(_method, name) {
    this.response = read(name);
  }
  send() {}
}
const worker = { XMLHttpRequest, WorkerGlobalScope: Object, location: { href: "file:///" } };
Object.assign(worker, { self: worker, console: new console.Console(process.stderr) });
Object.assign(worker, { Uint8Array, TextDecoder, URL, performance, crypto, setTimeout });
vm.runInNewContext(read("engine_bundle.js").toString(), worker);

const port = { postMessage: (reply) => process.stdout.write(reply) };
worker.onmessage({ data: port });
setImmediate(() => port.onmessage({ data: new Uint8Array(fs.readFileSync(0)) }));
