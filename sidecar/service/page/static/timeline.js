// Who had the GPU and who waited, with a lane for each caller, and what else happened meanwhile.

import { h } from "./dom.js";
import { clock, duration, whom } from "./format.js";
import { caller, card, choice, colourOf, empty, legend, pending } from "./parts.js";

const SPANS = [[300, "5 min"], [3600, "1 h"], [21_600, "6 h"], [86_400, "24 h"]];
const TICK_SECONDS = [60, 900, 3600, 21_600];
const MOST_LANES = 10;
const EVENTS_LISTED = 4;
const EVENTS = {
  paused: (name) => ["Paused ", h("bdi", whom(name))],
  failing: (cause) => `Outage: ${cause}`,
  reloaded: () => "Configuration reloaded",
  started: () => "The sidecar started",
};

/** The history has only requests that have ended. */
function withOpenRequests({ lanes, end }, view) {
  const byName = new Map(lanes.map((lane) => [lane.caller, structuredClone(lane)]));
  const laneOf = (name) => {
    if (!byName.has(name) && byName.size >= MOST_LANES) name = null;
    if (!byName.has(name)) byName.set(name, { caller: name, runs: [], waits: [], loads: [], gaveWay: [] });
    return byName.get(name);
  };
  for (const request of [...view.running, ...view.waiting].filter((request) => !request.server)) {
    const lane = laneOf(request.caller);
    const runs = request.runsAgo.map((run) => run.map((ago) => end - ago));
    lane.waits.push([end - request.arrivedAgo, end]); // its runs cover the rest
    lane.gaveWay.push(...runs.slice(0, request.interruptions).map(([, to]) => to));
    lane.runs.push(...runs);
    if (request.state === "loading") lane.loads.push(runs.at(-1));
  }
  return [...byName.values()].sort(inFixedOrder);
}

const inFixedOrder = (a, b) => (a.caller === null) - (b.caller === null) || a.caller.localeCompare(b.caller);

function ticks({ start, end }) {
  const step = TICK_SECONDS.find((seconds) => (end - start) / seconds <= 6);
  const local = start - new Date().getTimezoneOffset() * 60;
  const first = start + step - (local % step);
  return Array.from({ length: Math.ceil((end - first) / step) }, (_, index) => first + index * step);
}

function chart(timeline, lanes) {
  const { start, end, events, completeSince } = timeline;
  const x = (time) => (Math.min(Math.max(time, start), end) - start) / (end - start) * 100;
  const gridLine = (time) => h("line.grid", { x1: `${x(time)}%`, x2: `${x(time)}%`, y2: "100%" });
  const row = (key, name, colour, ...marks) =>
    h(
      "div.lane",
      { "data-key": key },
      name,
      h(`svg.${colour}`, { "aria-hidden": "true" }, ticks(timeline).map(gridLine), marks),
    );
  // One path for all the spans of a kind, since a lane can have hundreds.
  const spans = (kind, list, top, height) => {
    const boxes = list.map(([from, to]) => {
      const width = Math.max(x(to) - x(from), 0.12).toFixed(3);
      return `M${x(from).toFixed(3)},${top}h${width}v${height}h-${width}z`;
    });
    return h("svg", { viewBox: "0 0 100 28", preserveAspectRatio: "none" }, h(`path.${kind}`, { d: boxes.join("") }));
  };
  const callerRow = (lane) =>
    row(
      `caller ${lane.caller}`,
      caller(lane.caller, "All others"),
      colourOf(lane.caller),
      spans("waits", lane.waits, 12, 4),
      spans("runs", lane.runs, 5, 18),
      spans("loads", lane.loads, 5, 18),
      lane.gaveWay.map((time) => h("circle.gave-way", { cx: `${x(time)}%`, cy: 14, r: 3.5 })),
    );
  const eventMarks = events.map(({ kind, start: from, end: to }) =>
    from === to
      ? h("circle.event", { cx: `${x(from)}%`, cy: 14, r: 4 })
      : spans(kind, [[from, to ?? end]], 9, 10),
  );
  const labels = ticks(timeline)
    .filter((time) => x(time) > 4 && x(time) < 96)
    .map((time) => h("text", { "x": `${x(time)}%`, "y": 18, "text-anchor": "middle" }, clock(time)));
  return [
    h(
      "div.lanes",
      lanes.map(callerRow),
      events.length > 0 && row("events", h("span.aside", "Events"), "grey", eventMarks),
      h("div.lane.axis", h("span"), h("svg", { "aria-hidden": "true" }, labels)),
    ),
    completeSince && h("p.foot", `Requests that ended before ${clock(completeSince)} are too many to draw.`),
  ];
}

function event({ kind, name, start, end }) {
  const length = end === null ? ", still going on" : end > start && `, for ${duration(end - start)}`;
  return h(`li.${kind}`, h("span", h("time", clock(start)), " ", EVENTS[kind](name), length));
}

function content(timeline, view) {
  const lanes = withOpenRequests(timeline, view);
  const events = h("ul.legend.events", timeline.events.slice(-EVENTS_LISTED).map(event));
  if (lanes.length === 0) return [empty("Nobody had the GPU in this time."), h("footer", events)];
  const key = legend({ "runs": "On the GPU", "waits": "Waiting", "loads": "Model load", "gave-way": "Gave way" });
  return [chart(timeline, lanes), h("footer", key, events)];
}

export const timelineCard = (feed, view) =>
  card(
    "timeline",
    "Who had the GPU",
    choice("Span", feed, "seconds", SPANS),
    feed.value && !feed.error ? content(feed.value, view) : pending(feed),
  );
