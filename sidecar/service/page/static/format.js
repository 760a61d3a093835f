// Numbers and times, in words.

const compact = new Intl.NumberFormat("en", { notation: "compact", maximumFractionDigits: 1 });

export const number = (value) => value.toLocaleString("en");
export const short = (value) => (value < 10_000 ? number(value) : compact.format(value));
export const counted = (count, thing) => `${number(count)} ${thing}${count === 1 ? "" : "s"}`;
export const percent = (share) => (share > 0 && share < 0.005 ? "<1%" : `${Math.round(share * 100)}%`);
export const capitalized = (text) => text[0].toUpperCase() + text.slice(1);
export const whom = (caller, isPattern = true) => (caller === "*" && isPattern ? "everybody" : caller);

export function duration(seconds) {
  if (seconds === null) return "–";
  if (seconds < 9.95) return `${Number(seconds.toFixed(1))}\u00a0s`;
  if (seconds < 99.5) return `${Math.round(seconds)}\u00a0s`;
  if (seconds < 99.5 * 60) return `${Math.round(seconds / 60)}\u00a0min`;
  return `${number(Number((seconds / 3600).toFixed(seconds < 36_000 ? 1 : 0)))}\u00a0h`;
}

export const milliseconds = (ms) => duration(ms / 1000);

export const clock = (unixSeconds) =>
  new Date(unixSeconds * 1000).toLocaleTimeString("en-GB", { hour: "2-digit", minute: "2-digit" });

/** Of a day such as 2027-01-31. */
export const day = (text, options = { day: "numeric", month: "short" }) =>
  new Date(`${text}T12:00`).toLocaleDateString("en-GB", options);
