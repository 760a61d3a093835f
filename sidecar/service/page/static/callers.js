// Each caller's share of the GPU in the last minutes, and what an operator can do about it.

import { h } from "./dom.js";
import { duration, number, percent } from "./format.js";
import { button, caller, card, colourOf, empty, meter } from "./parts.js";

function tools({ caller: name, waiting }, view, actions) {
  const pause = view.pauses.find((pause) => pause.caller === name && !pause.isPattern);
  const hasRequests = waiting > 0 || view.running.some((request) => request.caller === name);
  return h(
    "span.tools",
    hasRequests && button("Cancel", `Cancel every request of ${name}`, () => actions.cancelCaller(name)),
    h(
      "button.quiet", // one button for both, so that it keeps the focus
      {
        "type": "button",
        "aria-label": `${pause ? "Resume" : "Pause"} ${name}`,
        "onclick": () => (pause ? actions.resume(pause) : actions.pause(name)),
      },
      pause ? "Resume" : "Pause",
    ),
  );
}

function row(entry, view, actions) {
  const waiting = entry.waiting ? ` · ${number(entry.waiting)} waiting` : "";
  return h(
    "li",
    { "data-key": entry.caller },
    h("div.line", caller(entry.caller), actions && tools(entry, view, actions)),
    meter(entry.share, colourOf(entry.caller)),
    h("small", `${percent(entry.share)} · ${duration(entry.gpuSeconds)} of GPU time${waiting}`),
  );
}

/** Only an operator has `actions`. */
export function callersCard(view, actions) {
  const unseen = view.callerCount - view.callers.length;
  return card(
    "callers",
    "Share, last 5 minutes",
    actions && !view.everybodyIsPaused && button("Pause all", null, () => actions.pause("*", true), "plain"),
    view.callers.length === 0
      ? empty("Nobody has called lately.")
      : h("ul.shares", view.callers.map((entry) => row(entry, view, actions))),
    unseen > 0 && h("p.foot", `And ${number(unseen)} more.`),
  );
}
