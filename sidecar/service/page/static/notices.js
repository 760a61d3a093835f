// What needs attention: problems, pauses and advice.

import { h } from "./dom.js";
import { capitalized, duration, number, whom } from "./format.js";
import { button, card } from "./parts.js";

export const notice = (tone, label, text, action, key = label) =>
  h(`div.notice.${tone}`, { "data-key": key }, h("p", h("strong", label), " ", text), action);

export function notices(view, actions) {
  if (!view.isOperator) {
    const isOnlyYou = view.you?.isPaused && !view.everybodyIsPaused;
    return isOnlyYou && notice("warn", "Paused", "An operator holds your requests. They keep their places.");
  }
  const problems = [view.upstream.cause, ...view.problems].filter(Boolean);
  return [
    problems.map((problem) => notice("bad", "Problem", `${capitalized(problem)}.`)),
    view.pauses.map((pause) => pauseNotice(pause, actions)),
  ];
}

function pauseNotice(pause, actions) {
  const name = whom(pause.caller, pause.isPattern);
  const until = pause.secondsLeft === null ? "until resumed" : `for ${duration(pause.secondsLeft)} more`;
  const text = [h("bdi", name), `, ${until}: ${number(pause.waiting)} held, ${number(pause.running)} still running.`];
  const resume = button("Resume", `Resume ${name}`, () => actions.resume(pause), "plain");
  return notice("warn", "Paused", text, resume, `pause ${pause.isPattern} ${pause.caller}`);
}

export const adviceCard = ({ advice }) =>
  advice.length > 0 && card("advice", "Advice", null, h("ul.advice", advice.map((text) => h("li", text))));
