// What an operator can do. Rows move under the pointer, so pausing and cancelling first name whom they would hit.

import { act } from "./api.js";
import { askFirst } from "./dialog.js";
import { h } from "./dom.js";
import { capitalized, counted, whom } from "./format.js";

const TOAST_MS = 5000;
const LENGTHS = { "": "Until it is resumed", "10m": "For 10 minutes", "1h": "For an hour" };

// A caller may have put a `*` into its own name.
const selection = (caller, isPattern) => (isPattern ? { caller } : { caller, exact: "" });

export class Actions {
  #onDone;
  #toastTimer;

  constructor(onDone) {
    this.#onDone = onDone;
  }

  pause(caller, isPattern = false) {
    const name = whom(caller, isPattern);
    const lengths = Object.entries(LENGTHS).map(([value, text]) =>
      h("label.option", h("input", { type: "radio", name: "for", value, checked: value === "" && "" }), text),
    );
    askFirst({
      title: ["Pause ", h("bdi", name), "?"],
      verb: "Pause",
      content: [h("p", "Waiting and new requests are held, and so is a stream that can be continued."), lengths],
      submit: async (fields) => {
        const length = fields.get("for") ? { for: fields.get("for") } : {};
        await act("PUT", "pauses", { ...selection(caller, isPattern), ...length });
        this.#say(`Paused ${name}.`);
      },
    });
  }

  async resume({ caller, isPattern }) {
    try {
      const { stillHeldBy } = await act("DELETE", "pauses", selection(caller, isPattern));
      const others = stillHeldBy.length ? ` It is still held by the pause of ${stillHeldBy.join(", ")}.` : "";
      this.#say(`Resumed ${whom(caller, isPattern)}.${others}`);
    } catch (error) {
      this.#say(`${capitalized(error.message)}.`);
    }
  }

  cancelRequest({ id, caller }) {
    askFirst({
      title: ["End this request of ", h("bdi", caller), "?"],
      verb: "End the request",
      kind: "danger",
      content: h("p", `The client of ${id} gets an error.`),
      submit: async () => {
        await act("DELETE", `requests/${encodeURIComponent(id)}`);
        this.#say(`Cancelled ${id}.`);
      },
    });
  }

  cancelCaller(caller) {
    askFirst({
      title: ["End every request of ", h("bdi", caller), "?"],
      verb: "End them all",
      kind: "danger",
      content: h("p", "Each client gets an error. New requests are served as before."),
      submit: async () => {
        const { cancelled } = await act("DELETE", "requests", selection(caller, false));
        this.#say(`Cancelled ${counted(cancelled, "request")} of ${caller}.`);
      },
    });
  }

  #say(text) {
    const toast = document.getElementById("toast");
    toast.textContent = text;
    clearTimeout(this.#toastTimer);
    this.#toastTimer = setTimeout(() => toast.replaceChildren(), TOAST_MS);
    this.#onDone();
  }
}
