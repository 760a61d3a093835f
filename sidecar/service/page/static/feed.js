// An answer of the sidecar that is kept fresh.

import { ask } from "./api.js";

export class Feed {
  value = null;
  error = null;
  #timer = null;
  #round = 0;

  constructor(path, seconds, onChange, query) {
    Object.assign(this, { path, seconds, onChange, query });
  }

  get isRunning() {
    return this.#timer !== null;
  }

  /** Asks now, and from then on. An answer to an earlier question is dropped. */
  async refresh(query = this.query) {
    const round = ++this.#round;
    this.query = query;
    clearTimeout(this.#timer);
    this.#timer = 0;
    const outcome = await ask(this.path, { query }).then(
      (value) => ({ value, error: null }),
      (error) => ({ error }),
    );
    if (round !== this.#round) return;
    Object.assign(this, outcome);
    this.#timer = setTimeout(() => this.#whenSeen(round), this.seconds * 1000);
    this.onChange();
  }

  stop() {
    this.#round++;
    clearTimeout(this.#timer);
    this.#timer = this.value = this.error = null;
  }

  // A hidden tab gets no animation frames, and so costs the sidecar nothing.
  #whenSeen(round) {
    requestAnimationFrame(() => round === this.#round && this.refresh());
  }
}
