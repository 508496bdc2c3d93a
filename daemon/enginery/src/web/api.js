// Paths are relative, so the page also works under a proxy's folder.

class Refusal extends Error {
  constructor(status, { message, hint }) {
    super(message);
    Object.assign(this, { status, hint });
  }
}

async function request(path, options = {}) {
  const key = sessionStorage.getItem("key");
  const reply = await fetch(path, { ...options, headers: key ? { "x-api-key": key } : {} });
  if (reply.ok) return reply;
  const body = await reply.json().catch(() => ({}));
  throw new Refusal(reply.status, body.error ?? { message: `the answer is ${reply.status}` });
}

const ask = async (path) => (await request(`api/v1/${path}`, { signal: AbortSignal.timeout(10_000) })).json();
const askJob = (name, rest = "") => ask(`jobs/${encodeURIComponent(name)}${rest}`);

/** The data of each server-sent event. */
async function* events(reply) {
  const reader = reply.body.pipeThrough(new TextDecoderStream()).getReader();
  let rest = "";
  for (let part; !(part = await reader.read()).done; ) {
    const lines = (rest + part.value).split("\n");
    rest = lines.pop();
    for (const line of lines.filter((line) => line.startsWith("data: "))) {
      if (line === "data: [DONE]") return;
      yield JSON.parse(line.slice(6));
    }
  }
  throw new Error("the reply broke off");
}
