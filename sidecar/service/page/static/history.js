// Use and waits over days: by caller, by hour and by day.

import { columns } from "./columns.js";
import { h } from "./dom.js";
import { counted, day, duration, number, percent, short } from "./format.js";
import { caller, card, choice, colourOf, empty, figure, legend, meter, pending, table } from "./parts.js";

const PERIODS = [[1, "Today"], [7, "7 days"], [30, "30 days"]];
const HEIGHT = 150;

function byCaller({ callers, callerCount }) {
  const most = callers[0]?.gpuSeconds || 1;
  const heads = {
    "whose": "Caller",
    "number": "GPU time",
    "number.wide": "Requests",
    "number.wide.median": "Median wait",
    "number.p95": "p95 wait",
  };
  const row = (total) =>
    h(
      "tr",
      h("td.whose", caller(total.name), meter(total.gpuSeconds / most, colourOf(total.name))),
      h("td.number", duration(total.gpuSeconds)),
      h("td.number.wide", short(total.requests)),
      h("td.number.wide", duration(total.medianWait)),
      h("td.number", duration(total.p95Wait)),
    );
  const unseen = callerCount - callers.length;
  return card(
    "by-caller",
    "Use by caller",
    null,
    table("totals", heads, callers.map(row)),
    unseen > 0 && h("p.foot", `And ${number(unseen)} more.`),
  );
}

const ofHour = (total) => ({ label: total.name.slice(0, 2), name: `From ${total.name}` });
const ofDay = (total) => ({ label: day(total.name), name: day(total.name) });

function byHour({ hours }) {
  const bars = hours.map((total) => ({
    label: ofHour(total).label,
    title: `${ofHour(total).name}: ${percent(total.busy)} busy, ${counted(total.requests, "request")}`,
    values: [total.busy],
  }));
  const label = "How busy, by hour of the day";
  return card("by-hour", label, null, columns(bars, { height: HEIGHT, unit: "share", label }));
}

function waits({ hours, days }) {
  const [totals, named, label] = days.length > 1 ? [days, ofDay, "Waits, by day"] : [hours, ofHour, "Waits, by hour"];
  const bars = totals.map((total) => ({
    label: named(total).label,
    title: `${named(total).name}: median ${duration(total.medianWait)}, p95 ${duration(total.p95Wait)}`,
    values: [total.medianWait ?? 0, total.p95Wait ?? 0],
  }));
  const key = legend({ layer0: "Median", layer1: "p95" });
  return card("waits", label, key, columns(bars, { height: HEIGHT, unit: "seconds", label }));
}

function content(totals) {
  const { all } = totals;
  if (all.requests + all.unserved === 0) return h("div.card", empty("No request has ended in this time."));
  return [
    h(
      "dl.card.figures.overall",
      figure("GPU busy", percent(all.busy)),
      figure("Requests", short(all.requests)),
      figure("Not served", short(all.unserved)),
      figure("Tokens", short(all.tokens)),
      figure("Median wait", duration(all.medianWait)),
      figure("p95 wait", duration(all.p95Wait)),
    ),
    h("div.columns.halves", byCaller(totals), h("div.stack", byHour(totals), waits(totals))),
  ];
}

export const historySection = (feed) =>
  h(
    "section.stack",
    { "id": "history", "aria-label": "History" },
    h("header.heading", h("h2", "History"), choice("Period", feed, "days", PERIODS)),
    feed.value && !feed.error ? content(feed.value) : h("div.card", pending(feed)),
  );
