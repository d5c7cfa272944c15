// The names and symbols of a timeline's steps, which the waterfall and the conversation share.

const MARKS = {
  "run.resumed": ({ takeover, worker }) =>
    takeover && { label: "Takeover", text: `Its worker died or froze. ${worker ?? "Another"} took over.`, tone: "alarm" },
  "run.retried": ({ retry_of }) => ({ label: "Retried", text: "The steps above were copied from the earlier run.", run: retry_of }),
  "run.forked": ({ fork_of }) => ({ label: "Forked", text: "The steps above were copied from the earlier run.", run: fork_of }),
  "run.steered": () => ({ symbol: "person", label: "Steered" }),
  "input.screened": ({ messages }) =>
    messages && { label: "Screened", text: "Middleware changed what the user wrote above. From here on, the model was sent the new words." },
  "context.compacted": ({ summary }) => ({
    label: "Compacted",
    text: summary ? `Earlier turns were summarised: ${summary}` : "Old tool results were cleared.",
  }),
  "answer.rejected": ({ message }) => ({ label: "Answer rejected", text: message, tone: "warn" }),
  unreadable: () => ({ label: "Unreadable event", text: "This entry of the journal could not be read.", tone: "warn" }),
};

const LOOKS = {
  wait: ({ throttled }) => ({ symbol: "wait", label: throttled ? `Limit: ${throttled.limit}` : "Queued" }),
  model: ({ model }) => ({ symbol: "model", label: model }),
  call: ({ tool, name, child }) => ({ symbol: child ? "agent" : "tool", label: name ? `${name} (${tool})` : tool }),
  mark: ({ event }) => {
    const mark = MARKS[event.type]?.(event);
    return mark && { symbol: "alert", tone: "plain", ...mark };
  },
};

/** A step's `symbol` and `label`, and for a mark its `text` and `tone`. Nothing for a step that is not worth showing. */
export const lookOf = (step) => LOOKS[step.kind]?.(step);

export const textOf = (step) => step.reply?.text ?? step.streamed.join("");

export const reasoningOf = (step) => step.reply?.reasoning ?? step.reasoning.join("");

/** Whether a model's step ended in a failure, with no further attempt. */
export const hasFailed = ({ periods }) => periods.at(-1)?.end != null && periods.findLast(({ kind }) => kind !== "idle")?.kind === "failed";

export const progressOf = ({ progress: { text, done } }) => (done == null ? text : `${Math.round(100 * done)}% · ${text}`);
