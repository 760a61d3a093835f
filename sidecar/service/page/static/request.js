// What a request is doing, in words.

import { h } from "./dom.js";
import { capitalized, milliseconds } from "./format.js";

const STATES = { loading: "Loading its model", working: "Working", answering: "Answering" };
const ORDINARY = { "other callers": "Behind other callers", "own requests": "Behind own requests" };
const HOLDS = {
  "paused": "Gave way to a person",
  "operator's pause": "Paused by an operator",
  "another model": "Behind another model",
  "other options": "Needs other options",
  "model load": "Behind a model load",
  "warm turn": "Behind a cached prompt",
  "upstream away": "Ollama is away",
  "retry": "Waits for a retry",
};

export const isRunning = (request) => "state" in request;

export function doing(request) {
  if (isRunning(request)) {
    const what = request.server ? `On ${new URL(request.server).host}` : STATES[request.state];
    return h("span.doing.good", `${what}, ${milliseconds(request.runningMs)}`);
  }
  const { reason } = request;
  if (reason in ORDINARY) return h("span.doing", ORDINARY[reason]);
  return h("span.doing.warn", HOLDS[reason] ?? capitalized(reason));
}

export const startsIn = (ms) => (ms === null ? "unknown" : `~${milliseconds(ms)}`);

export const place = (request) =>
  isRunning(request)
    ? h("span.place.running", { role: "img", "aria-label": "running" })
    : h("span.place", String(request.position));

export const details = (request) =>
  [request.model, request.priority !== "normal" && request.priority, request.id].filter(Boolean).join(" · ");
