// What runs and what waits, and why. A caller's backlog is one row.

import { h } from "./dom.js";
import { counted, milliseconds, number } from "./format.js";
import { button, caller, card, empty, table } from "./parts.js";
import { details, doing, isRunning, place, startsIn } from "./request.js";

function row(request, actions) {
  return h(
    request.isOwn ? "tr.own" : "tr",
    { "data-key": request.id },
    h("td.at", place(request)),
    h(
      "td.whose",
      h(
        "div.line",
        caller(request.caller),
        request.isOwn && h("span.tag.you", "you"),
        request.behind > 0 && h("span.tag", `+${number(request.behind)} more`),
      ),
      h("small", details(request)),
    ),
    h("td.why", doing(request)),
    h("td.waited.number", { "data-label": "waited" }, milliseconds(request.waitedMs)),
    h("td.starts.number", isRunning(request) ? "now" : startsIn(request.estimatedWaitMs)),
    actions && h("td.tools", button("Cancel", `Cancel request ${request.id}`, () => actions.cancelRequest(request))),
  );
}

/** Only an operator has `actions`. */
export function queueCard(view, actions) {
  const requests = [...view.running, ...view.waiting];
  const unseen = view.depth - view.waiting.reduce((count, request) => count + 1 + request.behind, 0);
  const heads = { "at": "#", "whose": "Caller", "why": "Status", "waited.number": "Waited", "starts.number": "Starts" };
  const summary = `${number(view.depth)} waiting, from ${counted(view.waitingCallers, "caller")}`;
  return card(
    "queue",
    "Queue",
    view.depth > 0 && h("span.aside", summary),
    requests.length === 0
      ? empty("Nothing runs, and nobody waits.")
      : table(
          "queue",
          actions ? { ...heads, tools: h("span.unseen", "Actions") } : heads,
          requests.map((request) => row(request, actions)),
        ),
    unseen > 0 && h("p.foot", `And ${number(unseen)} more.`),
  );
}
