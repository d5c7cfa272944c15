// A chat page with no dependencies. It speaks AG-UI to the router at /chat.

const BROWSER_TOOLS = {
  set_theme({ theme }) {
    document.documentElement.style.colorScheme = theme;
    return "Done.";
  },
};
const SUGGESTIONS = {
  ada: ["Where is order A-102?", "I want a refund", "Switch to dark mode"],
  ben: ["Refund order B-200", "Where is order A-102?", "Switch to dark mode"],
};

const $ = (id) => document.getElementById(id);
const chatId = () => location.hash.slice(1);
const newId = () => crypto.randomUUID();

let messages = [];
let state = {}; // the router's note of what this page has seen, without which it does not regenerate
let interrupts = [];
let failure = null;
let connection = null;

// Talking to the router

/** Post what is new, if anything, and follow the chat until its run ends or needs us. The server has the history. */
async function exchange({ sent = [], resume } = {}) {
  connection?.abort();
  const own = (connection = new AbortController());
  [interrupts, failure] = [[], null];
  render();
  let last = {};
  try {
    const response = await fetch("/chat/ag-ui", {
      method: "POST",
      headers: { "content-type": "application/json" },
      body: JSON.stringify({ threadId: chatId(), runId: newId(), messages: sent, resume, state }),
      signal: own.signal,
    });
    if (!response.ok) throw new Error(await refusalOf(response));
    for await (last of eventsOf(response)) {
      apply(last);
      render();
    }
    const hasFailed = last.type === "RUN_ERROR" && last.message === messages.at(-1)?.content; // and has said so
    if (last.type !== "RUN_FINISHED" && !hasFailed) throw new Error(last.message ?? "The connection was lost.");
  } catch (problem) {
    if (own.signal.aborted) return;
    failure = { message: problem.message, retry: () => exchange({ sent, resume }) }; // a repeat acts once
  }
  const outcome = last.outcome ?? {};
  [connection, interrupts] = [null, outcome.interrupts ?? []];
  render();
  listChats().catch(() => {}); // the list stays as it was
  if (outcome.pendingToolCallIds?.length) exchange({ sent: outcome.pendingToolCallIds.map(runInBrowser) });
}

async function refusalOf(response) {
  const body = await response.json().catch(() => null); // a proxy's is not JSON
  return body?.error?.message ?? `The server answered ${response.status}.`;
}

async function* eventsOf(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  for (let read, rest = ""; !(read = await reader.read()).done; ) {
    const frames = (rest + read.value).split("\n\n");
    rest = frames.pop();
    yield* frames.filter((frame) => frame.startsWith("data: ")).map((frame) => JSON.parse(frame.slice(6)));
  }
}

function apply(event) {
  const reply = (id) => messages.find((one) => one.id === id) ?? messages[messages.push({ id, role: "assistant" }) - 1];
  switch (event.type) {
    case "MESSAGES_SNAPSHOT":
      return (messages = event.messages);
    case "STATE_DELTA":
      return event.delta.forEach(({ path, value }) => (state[path.slice(1)] = value));
    case "TEXT_MESSAGE_CONTENT":
      return (reply(event.messageId).content = (reply(event.messageId).content ?? "") + event.delta);
    case "TOOL_CALL_START":
      return (reply(event.parentMessageId).toolCalls ??= []).push({
        id: event.toolCallId,
        function: { name: event.toolCallName, arguments: "" },
      });
    case "TOOL_CALL_ARGS":
      return (callOf(event.toolCallId).function.arguments += event.delta);
    case "TOOL_CALL_RESULT":
      return messages.push({ ...event, id: event.messageId });
  }
}

const callOf = (id) => messages.flatMap((one) => one.toolCalls ?? []).find((call) => call.id === id);

function runInBrowser(id) {
  const { name, arguments: input } = callOf(id).function;
  return { id: newId(), role: "tool", toolCallId: id, content: BROWSER_TOOLS[name](JSON.parse(input)) };
}

/** A message also answers an open question, and declines an open confirmation. */
function say(content) {
  messages.push({ id: newId(), role: "user", content });
  exchange({ sent: messages.slice(-1) });
}

const decide = (id, approved) => exchange({ resume: [{ interruptId: id, status: "resolved", payload: { approved } }] });
const regenerate = () => exchange({ sent: [messages.findLast((one) => one.role === "user")] });

// Drawing. Whatever a user or a model wrote is added as text, never as HTML.

function element(tag, properties, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}
const block = (className, ...children) => element("div", { className }, ...children);
const button = (label, onclick, className = "") => element("button", { onclick, className }, label);

function drawMessage({ role, content, toolCalls = [] }) {
  if (role === "tool") return [];
  return [...(content ? [block(role, content)] : []), ...toolCalls.flatMap(drawCall)];
}

function drawCall({ id, function: { name, arguments: input } }) {
  const result = messages.find((one) => one.toolCallId === id);
  if (name !== "ask_user") return [block("call", `${name} ${input} · ${result?.metadata.outcome ?? "waiting"}`)];
  const answer = result?.metadata.outcome === "ok" ? [block("user", result.content)] : [];
  return [block("assistant", JSON.parse(input || "{}").question ?? ""), ...answer];
}

function drawConfirmation({ id, message, metadata }) {
  const details = Object.entries(metadata.arguments).map(([name, value]) => `${name}: ${JSON.stringify(value)}`);
  const choices = [button("Confirm", () => decide(id, true), "primary"), button("Decline", () => decide(id, false))];
  return block("ask", block("", message), block("call", details.join(", ")), block("row", ...choices));
}

function render() {
  const suggestions = SUGGESTIONS[$("user").value].map((text) => button(text, () => say(text)));
  const offers = messages.length ? [button("Regenerate", regenerate)] : suggestions;
  $("log").replaceChildren(
    ...messages.flatMap(drawMessage),
    ...interrupts.filter((one) => one.reason === "confirmation").map(drawConfirmation),
    ...(failure ? [block("error", failure.message), block("row", button("Try again", failure.retry))] : []),
    ...(connection || failure || interrupts.length ? [] : [block("row", ...offers)]),
  );
  $("stop").hidden = !connection;
  $("scroller").scrollTop = $("scroller").scrollHeight;
}

async function listChats() {
  const { chats } = await (await fetch("/chat")).json();
  const link = ({ id, preview }) => element("a", { href: `#${id}`, ariaCurrent: id === chatId() ? "page" : null }, preview || "…");
  $("chats").replaceChildren(...chats.map(link));
}

// Starting

function openChat() {
  if (!chatId()) history.replaceState(null, "", `#${newId()}`);
  document.cookie = `user=${$("user").value}; SameSite=Strict`;
  [messages, state] = [[], {}];
  exchange();
}

$("user").value = document.cookie.match(/\buser=(ada|ben)\b/)?.[1] ?? "ada";
$("user").onchange = window.onhashchange = openChat;
$("new").onclick = () => (location.hash = newId());
$("stop").onclick = () => fetch(`/chat/${chatId()}/stream`, { method: "DELETE" });
$("composer").onsubmit = (event) => {
  event.preventDefault();
  if ($("text").value.trim()) say($("text").value);
  $("text").value = "";
};
openChat();
