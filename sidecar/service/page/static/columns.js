// A column chart. Across, it is drawn in percent, so it fits any width without its text being stretched.

import { h } from "./dom.js";
import { duration, percent } from "./format.js";

const LABEL_ROOM = 36; // characters, on a phone
const UNITS = {
  // Each top has a round half.
  seconds: { format: duration, tops: [1, 2, 4, 10, 20, 40, 60, 120, 240, 600, 1200, 2400, 3600, 14_400, 43_200, 86_400] },
  share: { format: percent, tops: [0.02, 0.1, 0.2, 0.5, 1] },
};

/** Each bar has a `label`, a `title`, and `values` from the front to the back. */
export function columns(bars, { height, unit, label }) {
  const { format, tops } = UNITS[unit];
  const highest = Math.max(...bars.flatMap((bar) => bar.values));
  const top = tops.find((value) => value >= highest) ?? highest;
  const step = 100 / bars.length;
  const width = Math.min(step * 0.7, 9);
  const labelEvery = Math.ceil((bars.length * (bars[0].label.length + 2)) / LABEL_ROOM);
  const y = (value) => height * (1 - value / top);

  const gridLine = (value) => [
    h("line.grid", { x1: 0, x2: "100%", y1: y(value), y2: y(value) }),
    h("text", { "x": -8, "y": y(value) + 4, "text-anchor": "end" }, value ? format(value) : "0"),
  ];
  const column = (bar, index) => {
    const middle = (index + 0.5) * step;
    const layers = bar.values.map((value, layer) => {
      const tall = value ? Math.max(height - y(value), 1.5) : 0;
      const box = { x: `${middle - width / 2}%`, width: `${width}%`, y: height - tall, height: tall, rx: 2 };
      return h(`rect.layer${layer}`, box);
    });
    return h(
      "g.column",
      h("title", bar.title),
      h("rect.target", { x: `${index * step}%`, width: `${step}%`, height }),
      layers.reverse(),
      index % labelEvery === 0 &&
        h("text", { "x": `${middle}%`, "y": height + 18, "text-anchor": "middle" }, bar.label),
    );
  };
  const inWords = [label, ...bars.map((bar) => bar.title)].join(". ");
  const marks = [[0, top / 2, top].map(gridLine), bars.map(column)];
  return h("div.plot", h("svg", { "height": height + 22, "role": "img", "aria-label": inWords }, marks));
}
