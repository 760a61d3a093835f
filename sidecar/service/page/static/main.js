// Keeps the feeds running, and puts the page together from them.

import { Actions } from "./actions.js";
import { Refused, secret } from "./api.js";
import { callersCard } from "./callers.js";
import { h, update } from "./dom.js";
import { Feed } from "./feed.js";
import { capitalized } from "./format.js";
import { historySection } from "./history.js";
import { adviceCard, notice, notices } from "./notices.js";
import { headline, nowCard } from "./now.js";
import { button } from "./parts.js";
import { queueCard } from "./queue.js";
import { signIn } from "./sign-in.js";
import { timelineCard } from "./timeline.js";
import { allowanceCards, ownRequestsCard } from "./yours.js";

const live = new Feed("view", 1, render);
const timeline = new Feed("timeline", 2, render, { seconds: 300 });
const totals = new Feed("totals", 10, render, { days: 7 });
const actions = new Actions(() => live.refresh());

function render() {
  const isShutOut = live.error instanceof Refused && live.error.status < 500;
  const view = isShutOut ? null : live.value;
  for (const feed of [timeline, totals]) {
    if (!view?.isOperator) feed.stop();
    else if (!feed.isRunning) feed.refresh();
  }
  document.title = view && !live.error ? `${headline(view).title} · ollama-sidecar` : "ollama-sidecar";
  document.body.classList.toggle("stale", Boolean(view && live.error));
  update(document.getElementById("session"), session(view));
  update(document.getElementById("main"), view ? sections(view) : shutOut(live.error));
}

function sections(view) {
  const top = [live.error && notice("bad", "Not live", trouble(live.error)), notices(view, actions), nowCard(view)];
  if (!view.isOperator) {
    const shares = view.callers.length > 0 && callersCard(view);
    return [top, sideBySide([ownRequestsCard(view), queueCard(view)], [allowanceCards(view), shares])];
  }
  const queue = sideBySide([queueCard(view, actions), adviceCard(view)], [callersCard(view, actions)]);
  return [top, timelineCard(timeline, view), queue, historySection(totals)];
}

const sideBySide = (wide, narrow) =>
  narrow.some(Boolean) ? h("div.columns", h("div.stack", wide), h("div.stack", narrow)) : wide;

const trouble = (error) =>
  error instanceof Refused ? `${capitalized(error.message)}.` : "The sidecar does not answer. Trying again…";

function shutOut(error) {
  if (error.status !== 401) return h("section.card.door", h("h2", "There is nothing to show"), h("p", trouble(error)));
  const why = secret.get() ? "The key that you signed in with is no longer valid." : "This server asks for a key.";
  return h(
    "section.card.door",
    h("h2", "Sign in to see the queue"),
    h("p", `${why} Use the one that your programs send, or the admin token.`),
    button("Sign in with a key", null, openSignIn, "primary"),
  );
}

function session(view) {
  const who = view?.isOperator ? "Operator" : view?.you?.name;
  return [
    who && h("bdi.who", who),
    secret.get() ? button("Sign out", null, signOut, "plain") : button("Sign in", null, openSignIn, "plain"),
  ];
}

async function openSignIn() {
  if (await signIn()) live.refresh();
}

function signOut() {
  secret.forget();
  location.reload(); // so that nothing of what was shown stays behind
}

live.refresh();
