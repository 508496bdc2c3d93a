// The chat box. It lies outside what a refresh redraws.

const chat = { job: null, messages: [], stop: null };

function openChat(job) {
  chat.stop?.abort();
  Object.assign(chat, { job, messages: [] });
  byId("conversation").replaceChildren();
}

function bubble(kind, text) {
  const element = el("div", { class: kind }, text);
  byId("conversation").append(element);
  return element;
}

async function say(content) {
  const { job, messages } = chat;
  const asked = [...messages, { role: "user", content }];
  bubble("user", content);
  const answer = bubble("assistant", null);
  const { signal } = (chat.stop = new AbortController());
  byId("send").textContent = "Stop";
  try {
    const body = JSON.stringify({ model: job, messages: asked, stream: true });
    for await (const event of events(await request("v1/chat/completions", { method: "POST", body, signal }))) {
      if (event.error) throw new Refusal(500, event.error);
      answer.append(event.choices[0]?.delta.content ?? "");
      byId("conversation").scrollTop = byId("conversation").scrollHeight;
    }
  } catch (error) {
    if (!signal.aborted) bubble("bad", [error.message, error.hint].filter(Boolean).join("\nhint: "));
  }
  if (answer.textContent) messages.push(asked.at(-1), { role: "assistant", content: answer.textContent });
  else answer.remove();
  chat.stop = null;
  byId("send").textContent = "Send";
}

byId("ask").addEventListener("submit", (event) => {
  event.preventDefault();
  const input = byId("message");
  if (chat.stop) return chat.stop.abort();
  if (input.value.trim()) say(input.value);
  input.value = "";
});
byId("forget").addEventListener("click", () => openChat(chat.job));
