// The first thing on the page: is the GPU free, and how long would I wait?

import { h } from "./dom.js";
import { counted, milliseconds, number, percent } from "./format.js";
import { figure } from "./parts.js";

const NOTICEABLE_MS = 100;
const HISTORY_SECONDS = 120;

export function headline(view) {
  if (!view.upstream.answers) return { tone: "bad", title: "Ollama does not answer" };
  if (view.upstream.breaker !== "closed") return { tone: "bad", title: "Ollama is failing" };
  if (view.everybodyIsPaused) return { tone: "warn", title: "Everything is paused" };
  return view.gpuIsBusy ? { tone: "busy", title: "The GPU is busy" } : { tone: "good", title: "The GPU is free" };
}

function outlook({ estimatedWaitMs, estimatedFor, upstream }) {
  if (estimatedWaitMs === null || !upstream.answers) return "A new request would be held for now.";
  const request = estimatedFor ? `A new request for ${estimatedFor}` : "A new request";
  const wait = estimatedWaitMs < NOTICEABLE_MS ? "start at once" : `wait about ${milliseconds(estimatedWaitMs)}`;
  return [`${request} would `, h("strong", wait), "."];
}

function model({ name, slots, size, sizeVram }) {
  const share = size && sizeVram < size ? `, ${percent(sizeVram / size)} on the GPU` : "";
  return h("li", h("b", name), ` loaded, ${counted(slots, "slot")}${share}`);
}

function depthChart(depths) {
  const peak = Math.max(0, ...depths);
  const beforeStart = Array(HISTORY_SECONDS - depths.length).fill(0);
  const line = `M${[...beforeStart, ...depths].map((depth, x) => `${x},${40 - (38 * depth) / (peak || 1)}`).join(" ")}`;
  const caption = peak ? `Last 2 min: up to ${number(peak)} waiting` : "Last 2 min: no queue";
  return h(
    "figure.depth",
    h(
      "svg",
      { viewBox: `0 0 ${HISTORY_SECONDS - 1} 41`, preserveAspectRatio: "none", "aria-hidden": "true" },
      h("path.area", { d: `${line} V40 H0 Z` }),
      h("path.outline", { d: line }),
    ),
    h("figcaption", caption),
  );
}

export function nowCard(view) {
  const { tone, title } = headline(view);
  return h(
    `section.card.now.${tone}`,
    { id: "now", "data-key": "now", "aria-label": "Now" },
    h(
      "div.verdict",
      h("h2", { "aria-live": "polite" }, title),
      h("p", outlook(view)),
      view.models.length > 0 && h("ul.models", view.models.map(model)),
    ),
    h("dl.figures", figure("Running", number(view.running.length)), figure("Waiting", number(view.depth))),
    depthChart(view.depthHistory),
  );
}
