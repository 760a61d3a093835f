// One question at a time, in the browser's own modal dialog, which looks after focus and the Escape key.

import { h } from "./dom.js";
import { capitalized } from "./format.js";
import { button } from "./parts.js";

/** Resolves to whether `submit` succeeded. If that throws, the dialog stays open and says why. */
export function askFirst({ title, content, verb, kind = "primary", submit }) {
  const dialog = document.getElementById("dialog");
  const problem = h("p.problem", { role: "alert" });
  const form = h(
    "form",
    h("h2", { id: "dialog-title" }, title),
    content,
    problem,
    h("footer", button("Back", null, () => dialog.close(), "plain"), h(`button.${kind}`, verb)),
  );
  form.onsubmit = async (event) => {
    event.preventDefault();
    try {
      await submit(new FormData(form));
      dialog.close("done");
    } catch (error) {
      problem.textContent = `${capitalized(error.message)}.`;
    }
  };
  dialog.returnValue = "";
  dialog.replaceChildren(form);
  dialog.showModal();
  return new Promise((resolve) => {
    dialog.onclose = () => {
      form.remove(); // with whatever was typed
      resolve(dialog.returnValue === "done");
    };
  });
}
