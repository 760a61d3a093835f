// Talks to the sidecar. The key or admin token is kept for this tab only, and is sent only in a header.

const STORED = `secret of ${location.pathname}`;
const TIMEOUT_MS = 15_000;

export class Refused extends Error {
  constructor(status, message) {
    super(message);
    this.status = status;
  }
}

export const secret = {
  get: () => sessionStorage.getItem(STORED),
  keep: (text) => sessionStorage.setItem(STORED, text),
  forget: () => sessionStorage.removeItem(STORED),
};

/** `path` is relative, so the page also works under a reverse proxy's sub-path. */
export async function ask(path, { method = "GET", query, bearer = secret.get() } = {}) {
  const response = await fetch(query ? `${path}?${new URLSearchParams(query)}` : path, {
    method,
    headers: bearer ? { Authorization: `Bearer ${bearer}` } : {},
    redirect: "error",
    signal: AbortSignal.timeout(TIMEOUT_MS),
  });
  const answer = await response.json();
  if (!response.ok) throw new Refused(response.status, answer.error);
  return answer;
}

export const act = (method, path, query) => ask(`../api/v1/admin/${path}`, { method, query });
