// Chat pages built on the official clients, which a test steers with one line of JSON for each thing that a user does.

import { createInterface } from "node:readline";
import { setTimeout as sleep } from "node:timers/promises";
import { format } from "node:util";

import { HttpAgent } from "@ag-ui/client";
import * as ai from "ai";

const BROWSER_TOOLS = { locate: () => "Oslo" };

const warnings = [];
console.warn = (...words) => warnings.push(format(...words));
console.error = () => {}; // the page's `error` has it

class Page {
  busy = 0;
  error = null;
  notices = [];

  /** The next response is cut off after `events` events, though the server has had the request. */
  loseAfter = (events) => void (this.lastEvent = events);

  fetch = async (...request) => {
    const [response, events] = [await fetch(...request), this.lastEvent];
    this.lastEvent = undefined;
    if (events === undefined) return response;
    let text = "";
    for await (const piece of response.body.pipeThrough(new TextDecoderStream())) {
      if ((text += piece).match(/^data: .*\n\n/gm)?.length >= events || !events) break;
    }
    return new Response(text.match(/^data: .*\n\n/gm)?.slice(0, events).join("") ?? "", response);
  };

  /** The place of one of the user's messages, counted among those as by `at`. */
  placeOf = (turn) => this.messages().flatMap((one, place) => (one.role === "user" ? [place] : [])).at(turn ?? -1);

  /** Start something that the page goes on with in the background. */
  track(work) {
    this.busy += 1;
    this.error = null;
    Promise.resolve(work)
      .catch((error) => (this.error = error.message))
      .finally(() => (this.busy -= 1));
  }

  async until(condition) {
    for (const deadline = Date.now() + 30_000; !condition(); await sleep(5)) {
      if (Date.now() > deadline) throw new Error(`gave up waiting: ${JSON.stringify(this.state())}`);
    }
    return this.state();
  }

  async settled() {
    await sleep(0);
    return this.until(() => !this.busy && this.isIdle());
  }

  shows(text) {
    return this.until(() => JSON.stringify([this.messages(), this.notices]).includes(text));
  }

  state() {
    return { messages: this.messages(), asks: this.asks(), error: this.error, notices: this.notices, warnings };
  }
}

/** What `useChat` does, without React. */
class AiSdkPage extends Page {
  async open(url, headers, id, resumes = true) {
    const { messages } = await (await fetch(`${url}/${id}`, { headers })).json();
    const state = {
      status: "ready",
      messages: messages.length ? await ai.validateUIMessages({ messages }) : [],
      pushMessage: (message) => (state.messages = [...state.messages, structuredClone(message)]),
      popMessage: () => (state.messages = state.messages.slice(0, -1)),
      replaceMessage: (index, message) => (state.messages = state.messages.with(index, structuredClone(message))),
      snapshot: structuredClone,
    };
    this.chat = new (class extends ai.AbstractChat {})({
      id,
      state,
      transport: new ai.DefaultChatTransport({ api: url, headers, fetch: this.fetch }),
      sendAutomaticallyWhen: (chat) =>
        ai.lastAssistantMessageIsCompleteWithApprovalResponses(chat) ||
        ai.lastAssistantMessageIsCompleteWithToolCalls(chat),
      onToolCall: ({ toolCall: { toolName, toolCallId } }) => {
        if (toolName in BROWSER_TOOLS) this.track(this.chat.addToolOutput({ toolCallId, output: BROWSER_TOOLS[toolName]() }));
      },
      onData: ({ type, data }) => this.notices.push([type.replace("data-", ""), data]),
      onError: (error) => (this.error = error.message),
    });
    if (resumes) this.resume();
  }

  resume = () => this.track(this.chat.resumeStream());
  messages = () => this.chat.messages;
  isIdle = () => ["ready", "error"].includes(this.chat.status);
  close = () => void this.chat.stop();

  openCalls() {
    const isOpen = (part) => part.state === "approval-requested" || (part.state === "input-available" && !part.providerExecuted);
    return (this.chat.lastMessage?.parts ?? []).filter(isOpen);
  }

  asks() {
    return this.openCalls().map((part) => [ai.getToolName(part), part.input, part.approval?.requestReason ?? null]);
  }

  send(text, files = []) {
    const parts = files.map(({ name, type, data }) => ({ type: "file", filename: name, mediaType: type, url: `data:${type};base64,${data}` }));
    this.track(this.chat.sendMessage({ text, files: parts }));
  }

  reply(...replies) {
    this.openCalls().forEach(({ approval, toolCallId }, index) => {
      const reply = replies[index];
      if (approval) this.track(this.chat.addToolApprovalResponse({ id: approval.id, approved: reply }));
      else this.track(this.chat.addToolOutput({ toolCallId, output: reply }));
    });
  }

  retry = () => this.track(this.chat.sendMessage());
  regenerate = (turn) => this.track(this.chat.regenerate(turn === undefined ? {} : { messageId: this.messages()[this.placeOf(turn) + 1].id }));
  edit = (text, turn) => this.track(this.chat.sendMessage({ text, messageId: this.messages()[this.placeOf(turn)].id }));
}

class AgUiPage extends Page {
  open(url, headers, threadId) {
    this.agent = new HttpAgent({ url: `${url}/ag-ui`, headers, threadId, fetch: this.fetch });
    this.track(this.run());
  }

  async run(resume) {
    let pending = [];
    await this.agent.runAgent(
      { resume },
      {
        onRunFinishedEvent: ({ pendingToolCallIds }) => void (pending = pendingToolCallIds ?? []),
        onRunErrorEvent: ({ event }) => void (this.error = event.message),
        onCustomEvent: ({ event }) => void this.notices.push([event.name, event.value]),
      },
    );
    const calls = this.messages().flatMap((one) => one.toolCalls ?? []);
    for (const { id, function: { name } } of calls.filter((call) => pending.includes(call.id))) {
      this.agent.addMessage({ id: crypto.randomUUID(), role: "tool", toolCallId: id, content: BROWSER_TOOLS[name]() });
    }
    if (pending.length) await this.run();
  }

  messages = () => this.agent.messages;
  isIdle = () => true;
  close = () => this.agent.abortRun();
  dismissed = () => this.agent.pendingInterrupts.map(({ id }) => ({ interruptId: id, status: "cancelled" }));

  asks() {
    const warning = ({ message }) => (message.startsWith("An earlier") ? message : null);
    return this.agent.pendingInterrupts.map((one) => [one.metadata.tool, one.metadata.arguments, warning(one)]);
  }

  send(text, files = []) {
    const parts = files.map(({ name, type, data }) => ({ type: "document", source: { type: "data", value: data, mimeType: type }, metadata: { filename: name } }));
    const content = files.length ? [...parts, { type: "text", text }] : text;
    this.agent.addMessage({ id: crypto.randomUUID(), role: "user", content });
    this.track(this.run(this.dismissed()));
  }

  reply(...replies) {
    const payload = (reply) => (typeof reply === "boolean" ? { approved: reply } : { answer: reply });
    const resume = ({ id }, index) => ({ interruptId: id, status: "resolved", payload: payload(replies[index]) });
    this.track(this.run(this.agent.pendingInterrupts.map(resume)));
  }

  retry = () => this.track(this.run(this.dismissed()));
  regenerate = (turn) => this.edit(null, turn);
  getState = () => this.agent.state;
  setState = (state) => this.agent.setState(state);
  keepState = () => void this.agent.subscribe({ onStateDeltaEvent: () => ({ state: this.agent.state }) });

  edit(text, turn) {
    const kept = this.messages().slice(0, this.placeOf(turn) + 1);
    if (text) kept.at(-1).content = text;
    this.agent.setMessages(kept);
    this.track(this.run(this.dismissed()));
  }
}

const pages = {};
for await (const line of createInterface({ input: process.stdin })) {
  const [name, action, ...values] = JSON.parse(line);
  try {
    if (action === "open") pages[name] = new { "ai-sdk": AiSdkPage, "ag-ui": AgUiPage }[values.shift()]();
    console.log(JSON.stringify({ value: (await pages[name][action](...values)) ?? null }));
  } catch (error) {
    console.log(JSON.stringify({ failure: error.stack }));
  }
}
