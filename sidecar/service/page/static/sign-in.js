// One field takes a key or the admin token. The sidecar's answer says which it was.

import { ask, secret } from "./api.js";
import { askFirst } from "./dialog.js";
import { h } from "./dom.js";

export const signIn = () =>
  askFirst({
    title: "Sign in",
    verb: "Sign in",
    content: [
      h("p", "A key shows its own requests. The admin token shows everything. This tab alone remembers it."),
      h("p", "Under systemd, this prints the token: ", h("code", "sudo cat /var/lib/ollama-sidecar/admin-token")),
      h(
        "label.field",
        "Key or admin token",
        h("input", { name: "secret", type: "password", required: "", autocomplete: "current-password" }),
      ),
    ],
    async submit(fields) {
      const bearer = fields.get("secret").trim();
      if (!(await isKnown(bearer))) throw new Error("that is neither a key nor the admin token");
      secret.keep(bearer);
    },
  });

async function isKnown(bearer) {
  if (!/^[ -~]+$/.test(bearer)) return false; // no header could carry it
  try {
    const view = await ask("view", { bearer });
    return view.isOperator || view.you?.hasKey;
  } catch (error) {
    if (error.status === 401) return false;
    throw error;
  }
}
