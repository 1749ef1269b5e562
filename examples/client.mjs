// A client in Node 18 or later with no dependencies, written from docs/protocol.md. With a daemon running,
//
//     node examples/client.mjs order-17 5
//
// adds 5 to the key `sold` of the domain `shop`, once however often it is run or loses its connection.

import { existsSync } from "node:fs";
import { createConnection } from "node:net";
import { homedir } from "node:os";
import { setTimeout as sleep } from "node:timers/promises";

const PATIENCE_MS = 30_000;

function findSocket() {
  const { SMPDC_SOCKET, SMPDC_DATA, XDG_RUNTIME_DIR, XDG_STATE_HOME } = process.env;
  if (SMPDC_SOCKET || SMPDC_DATA) return SMPDC_SOCKET || `${SMPDC_DATA}/smpdc.sock`;
  const own = `${XDG_RUNTIME_DIR || XDG_STATE_HOME || `${homedir()}/.local/state`}/smpdc/smpdc.sock`;
  return process.geteuid() !== 0 && existsSync(own) ? own : "/run/smpdc/smpdc.sock";
}

// JSON.parse rounds integers above 2^53. So each number is set aside first, and an integer comes back as a BigInt.
function parse(line) {
  const numbers = [];
  const setAside = (token) => numbers.push(/[.eE]/.test(token) ? Number(token) : BigInt(token)) - 1;
  const tokens = /"[^"\\]*(?:\\.[^"\\]*)*"|-?\d[\d.eE+-]*/g;
  const indexed = line.replace(tokens, (token) => (token[0] === '"' ? token : setAside(token)));
  return JSON.parse(indexed, (_, value) => (typeof value === "number" ? numbers[value] : value));
}

// JSON.stringify refuses a BigInt.
function stringify(value) {
  if (typeof value === "bigint") return value.toString();
  if (value === null || typeof value !== "object") return JSON.stringify(value);
  if (Array.isArray(value)) return `[${value.map(stringify)}]`;
  return `{${Object.entries(value).map(([name, member]) => `${JSON.stringify(name)}:${stringify(member)}`)}}`;
}

// Its `kind` is the protocol's. A lost connection counts as `unavailable`, since the request may have taken effect.
class CallError extends Error {
  constructor(kind, message) {
    super(message);
    this.kind = kind;
  }
}

class Connection {
  #socket;
  #waiting = new Map();
  #lastId = 0n;
  #unread = "";

  constructor(path) {
    let cause = `the daemon at ${path} hung up`;
    this.#socket = createConnection(path).setEncoding("utf8");
    this.#socket.on("data", (text) => this.#receive(text));
    this.#socket.on("error", (error) => (cause = error.message));
    this.#socket.on("close", () => this.#waiting.forEach(({ reject }) => reject(new CallError("unavailable", cause))));
  }

  get isOpen() {
    return !this.#socket.destroyed;
  }

  call(method, params) {
    const id = ++this.#lastId;
    this.#socket.write(`${stringify({ jsonrpc: "2.0", id, method, params })}\n`);
    return new Promise((resolve, reject) => this.#waiting.set(id, { resolve, reject }));
  }

  #receive(text) {
    const lines = (this.#unread + text).split("\n");
    this.#unread = lines.pop();
    for (const { id, result, error } of lines.map(parse)) {
      // With no id, the error is about the connection or a request that could not be read.
      if (id === null) return this.#socket.destroy(new Error(error.message));
      const { resolve, reject } = this.#waiting.get(id);
      this.#waiting.delete(id);
      if (error) reject(new CallError(error.data.kind, error.message));
      else resolve(result);
    }
  }

  close() {
    this.#socket.destroy();
  }
}

class Domain {
  #connection;
  #fence;

  constructor(name) {
    this.name = name;
  }

  call(method, params = {}) {
    if (!this.#connection?.isOpen) this.#connection = new Connection(findSocket());
    return this.#connection.call(method, { domain: this.name, ...params });
  }

  // Returns the receipt. Every copy that it sends has the same commit key and the same writes.
  async commit(op, writes) {
    const deadline = Date.now() + PATIENCE_MS;
    let mayHavePassed = false;
    const failure = (cause) => new Error(`${op} is ${mayHavePassed ? "in doubt" : "not committed"}: ${cause}`);
    for (;;) {
      let fence, status;
      try {
        // A fence without a role dies with its connection.
        if (!this.#connection?.isOpen) this.#fence = undefined;
        fence = this.#fence ??= (await this.call("owner.acquire")).fence;
        const decision = await this.call("commit.propose", { fence, op, writes });
        ({ status } = decision);
        if (status === "committed" || status === "already_decided") return decision;
      } catch (error) {
        if (error.kind !== "unavailable") throw failure(error.message);
        status = "unavailable";
      }
      if (status === "unknown_decision" || status === "unavailable") {
        mayHavePassed ||= fence !== undefined;
      } else {
        // All other refusals come after the daemon has looked the commit key up, so they speak for earlier copies too.
        mayHavePassed &&= status === "expired" || status === "invalid_scope";
        if (status !== "stale_owner") throw failure(status);
        this.#fence = undefined;
      }
      if (Date.now() > deadline) throw failure(status);
      await sleep(50);
    }
  }

  close() {
    this.#connection?.close();
  }
}

const [op, amount] = process.argv.slice(2);
if (!op || !/^-?\d+$/.test(amount)) {
  console.error("usage: node client.mjs COMMIT_KEY INTEGER");
  process.exit(2);
}
const shop = new Domain("shop");
try {
  await shop.call("domain.create");
  const { status, index } = await shop.commit(op, [{ key: "sold", add: BigInt(amount) }]);
  const { entries } = await shop.call("state.get", { keys: ["sold"] });
  console.log(`${status} at index ${index}; sold is ${entries[0].value}`);
} catch (error) {
  console.error(error.message);
  process.exitCode = 1;
} finally {
  shop.close();
}
