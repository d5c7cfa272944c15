// Pieces of the pages that list things: filters that live in the address, paging, and the parts of a row.

import { poll, withQuery } from "../lib/api.js";
import { h } from "../lib/dom.js";
import { drafts } from "../lib/drafts.js";
import { shortId } from "../lib/format.js";
import { runAddress } from "./widgets.js";

const HOLD_MS = 2000;

export const runLink = (id) => id && h("a.mono", { href: runAddress(id) }, shortId(id));

export const threadAddress = (name, tenant) => withQuery(`#/threads/${encodeURIComponent(name)}`, { tenant });

export const meter = (share, tone) => h(".meter", { class: tone }, h("span", { style: { width: `${100 * Math.min(share, 1)}%` } }));

/** `rows` are values by label. Those with nothing in them are left out. */
export function details(rows) {
  const row = ([name, value]) => h("div", { key: name }, h("dt", name), h("dd", value));
  return h("dl.details", Object.entries(rows).filter(([, value]) => value).map(row));
}

let returningTo;
/** By place. A list's form stays on the screen until the next one has its rows, and types into that one meanwhile. */
const latest = new Map();

/** A link to the list at `place`, with the filters, page and position that it was left with. */
export function backTo(place, label) {
  const left = drafts.get(`list:${place}`);
  return h("a", { href: left?.address ?? place, onclick: () => (returningTo = left) }, label);
}

/** The filters and the page of a list at `place`. Links take what has been typed with them, applied or not. */
export class Listing {
  /** What `watch` last found. */
  page;
  #place;
  #applied;
  #typed;
  #cursors;
  #redraw;
  #address = location.hash;
  #heldUntil = 0;

  constructor(place, { pages, ...filters }, redraw) {
    [this.#place, this.#applied, this.#typed, this.#redraw] = [place, filters, { ...filters }, redraw];
    this.#cursors = pages?.split(" ").map(decodeURIComponent) ?? [];
    latest.set(place, this);
  }

  /** Draws the page that `find` gives for a cursor, and again every `ms`. Rows stay put while someone is picking one. */
  watch(signal, ms, find) {
    signal.addEventListener("abort", () => this.page && drafts.set(`list:${this.#place}`, { address: this.#address, top: scrollY }));
    return poll(signal, ms, async () => {
      const page = await find(this.cursor);
      if (signal.aborted || (this.page && performance.now() < this.#heldUntil)) return;
      this.page = page;
      this.#redraw();
      if (returningTo?.address === this.#address) scrollTo(0, returningTo.top);
      returningTo = null;
    });
  }

  get cursor() {
    return this.#cursors.at(-1);
  }

  get isNarrowed() {
    return Boolean(this.cursor) || Object.values(this.#applied).some(Boolean);
  }

  /** The first page of the list, with these changes to its filters. */
  address(changes) {
    const trimmed = Object.entries(this.#typed).map(([name, value]) => [name, value.trim()]);
    return withQuery(this.#place, { ...Object.fromEntries(trimmed), ...changes });
  }

  /** The props of the control for one filter. */
  control(name, label) {
    return { name, value: this.#typed[name] ?? "", "aria-label": label, autocomplete: "off" };
  }

  input(name, label, props) {
    return h("input", { ...this.control(name, label), placeholder: label, ...props });
  }

  form(...controls) {
    const oninput = ({ target }) => {
      const listing = latest.get(this.#place);
      listing.#typed[target.name] = target.value;
      listing.#redraw();
    };
    const apply = (event) => {
      event.preventDefault();
      location.hash = latest.get(this.#place).address();
    };
    return h("form.finder", { role: "search", oninput, onchange: apply, onsubmit: apply }, controls, h("button.unseen", { tabindex: -1 }, "Search"));
  }

  card(content) {
    const hold = () => (this.#heldUntil = performance.now() + HOLD_MS);
    return h(".card", { onpointermove: hold, onkeydown: hold }, content);
  }

  /** A cursor leads only to older rows, so the address keeps those that led here. */
  pager([first, back, on] = ["Newest", "Newer", "Older"]) {
    const link = (label, cursors) => {
      const href = withQuery(this.#place, { ...this.#applied, pages: cursors.map(encodeURIComponent).join(" ") });
      return h("a.button", { key: label, href, onclick: () => scrollTo(0, 0) }, label);
    };
    const [cursors, next] = [this.#cursors, this.page?.cursor];
    return h(".actions", cursors.length > 1 && link(first, []), cursors.length > 0 && link(back, cursors.slice(0, -1)), next && link(on, [...cursors, next]));
  }
}
