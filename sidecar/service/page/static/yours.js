// A visitor's own requests, use and quotas.

import { columns } from "./columns.js";
import { h } from "./dom.js";
import { clock, counted, day, duration, number, short } from "./format.js";
import { caller, card, empty, figure, meter } from "./parts.js";
import { details, doing, isRunning, place, startsIn } from "./request.js";

const UNKNOWN =
  "The sidecar knows only your proxy's address, so it cannot tell which requests are yours. " +
  "Sign in with a key, or have the proxy listed in server.trustedProxies.";

function request(row) {
  const last = row.lastWaitMs === null ? "" : `; the last starts in ${startsIn(row.lastWaitMs)}`;
  const starts = !isRunning(row) && row.estimatedWaitMs !== null && `starts in ${startsIn(row.estimatedWaitMs)}`;
  return h(
    "li",
    { "data-key": row.id },
    place(row),
    h(
      "div",
      h("div.line", caller(row.caller), starts && h("strong", starts)),
      h("small", details(row)),
      doing(row),
      row.behind > 0 && h("p.more", `And ${number(row.behind)} more${last}.`),
    ),
  );
}

export function ownRequestsCard({ you, running, waiting }) {
  if (!you) return card("yours", "Your requests", null, empty(UNKNOWN));
  const own = [...running, ...waiting].filter((row) => row.isOwn);
  return card(
    "yours",
    "Your requests",
    you.waiting > 0 && h("span.aside", `${number(you.waiting)} waiting`),
    own.length > 0
      ? h("ul.requests", own.map(request))
      : empty(["Nothing ", you.hasKey ? "with the key " : "from ", h("bdi", you.name), " runs or waits."]),
  );
}

function useCard(days) {
  if (!days) return card("use", "Your use", null, empty("The usage file cannot be read just now."));
  const today = days.at(-1);
  const bars = days.map((each) => ({
    label: day(each.day, { weekday: "short" }),
    title: `${day(each.day)}: ${duration(each.gpuSeconds)} of GPU time, ${counted(each.requests, "request")}`,
    values: [each.gpuSeconds],
  }));
  return card(
    "use",
    "Your use today",
    null,
    h(
      "dl.figures",
      figure("Requests", short(today.requests)),
      figure("Tokens", short(today.tokens)),
      figure("GPU time", duration(today.gpuSeconds)),
    ),
    days.some((each) => each.gpuSeconds) && [
      h("h3", `GPU time, last ${days.length} days`),
      columns(bars, { height: 72, unit: "seconds", label: "Your GPU time by day" }),
    ],
  );
}

function quota({ key, rule, unit, limit, remaining }) {
  const left = limit ? remaining / limit : 0;
  return h(
    "li",
    h("div.line", h("span", h("strong", number(remaining)), ` of ${number(limit)} ${unit} left`)),
    meter(left, left < 0.1 ? "bad" : "good"),
    h("small", `${rule} · `, h("bdi", key.replace(/^caller:/, ""))),
  );
}

const quotaCard = (quotas) =>
  card(
    "quota",
    "Your quota",
    quotas.length > 0 && h("span.aside", `Resets at ${clock(quotas[0].resetsAt / 1000)}`),
    quotas.length > 0 ? h("ul.shares", quotas.map(quota)) : empty("You have no daily limit."),
  );

export const allowanceCards = ({ you }) => you && [useCard(you.use), quotaCard(you.quotas)];
