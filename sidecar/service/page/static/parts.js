// The pieces that several sections are made of.

import { h } from "./dom.js";

const COLOURS = 8;
const MOST_NAMES = 1000;
const colours = new Map();

/** A class. A caller keeps its colour across the sections. */
export function colourOf(name) {
  if (name === null) return "grey";
  if (colours.size > MOST_NAMES) colours.clear();
  if (!colours.has(name)) colours.set(name, colours.size % COLOURS);
  return `colour${colours.get(name)}`;
}

/**
 * A name that is too long loses its middle, since callers on one machine differ only after the last slash.
 * `bdi` keeps a name that runs from right to left from reordering its neighbours.
 */
export function caller(name, unnamed = "Someone else") {
  const parts = (name ?? unnamed).split(/(?=\/[^/]*$)/);
  return h(`span.caller.${colourOf(name)}`, h("bdi", { title: name }, parts.map((part) => h("span", part))));
}

export const card = (id, title, tools, ...content) =>
  h("section.card", { id, "data-key": id, "aria-label": title }, h("header", h("h2", title), tools), content);

export const empty = (text) => h("p.empty", text);

export const figure = (label, value) => h("div", h("dt", label), h("dd", value));

export const button = (text, label, onclick, kind = "quiet") =>
  h(`button.${kind}`, { type: "button", "aria-label": label, "data-key": text, onclick }, text);

/** `heads` are by their column's class. */
export const table = (kind, heads, rows) =>
  h(
    `table.${kind}`,
    h("thead", h("tr", Object.entries(heads).map(([column, text]) => h(`th.${column}`, { scope: "col" }, text)))),
    h("tbody", rows),
  );

export const meter = (share, colour) =>
  h(
    `svg.meter.${colour}`,
    { "aria-hidden": "true" },
    h("rect.track", { width: "100%", height: "100%", rx: 3 }),
    h("rect", { width: `${Math.min(1, share) * 100}%`, height: "100%", rx: 3 }),
  );

export const legend = (entries) =>
  h("ul.legend", Object.entries(entries).map(([kind, text]) => h(`li.${kind}`, text)));

/** Buttons that set one parameter of a feed's question. */
export const choice = (label, feed, parameter, options) =>
  h(
    "div.choice",
    { role: "group", "aria-label": label },
    options.map(([value, text]) =>
      h(
        "button",
        {
          type: "button",
          "aria-pressed": String(feed.query[parameter] === value),
          onclick: () => feed.refresh({ [parameter]: value }),
        },
        text,
      ),
    ),
  );

/** What stands in for a feed's section until it has an answer. */
export const pending = (feed) => empty(feed.error ? "The history cannot be read just now." : "Loading…");
