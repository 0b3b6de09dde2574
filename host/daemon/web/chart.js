// Utilisation over time, and bars.

import { h } from "./dom.js";
import { duration, percent } from "./words.js";

/**
 * @import { Past } from "./feed.js"
 * @typedef {{ own: boolean, points: { x: number, value: number }[] }} Run An unbroken line.
 */

const [WIDTH, HEIGHT] = [600, 100];
const SHORTEST = 60_000;

/** How much time a chart covers: what there is, within bounds. @param {Past} past */
export function span(past, longest = Number.POSITIVE_INFINITY) {
  const recorded = (past.times.at(-1) ?? 0) - (past.times[0] ?? 0);
  return Math.min(Math.max(Math.ceil(recorded / SHORTEST), 1) * SHORTEST, longest);
}

/**
 * The line breaks where a reading is unknown, or no sample was taken.
 * @param {Past} past
 * @param {string} id
 * @param {number} length In milliseconds.
 * @param {number} ownSince What was measured before this time does not get the holder's colour.
 */
export function chart(past, id, length, ownSince = Number.POSITIVE_INFINITY) {
  const end = past.times.at(-1) ?? 0;
  const x = (/** @type {number} */ when) => Math.max(0, WIDTH * (1 - (end - when) / length));
  /** @type {Run[]} */
  const runs = [];
  let last = Number.NEGATIVE_INFINITY;
  for (const [at, value] of (past.values.get(id) ?? []).entries()) {
    const time = past.times[at];
    if (value === null || time <= end - length || time > end) continue;
    // A sample stands for the step before it, so that a lone one can be seen.
    const own = time - past.step >= ownSince;
    if (Math.abs(time - last) > 1.9 * past.step || own !== runs.at(-1)?.own) {
      runs.push({ own, points: [{ x: x(time - past.step), value }] });
    }
    runs[runs.length - 1].points.push({ x: x(time), value });
    last = time;
  }
  const values = runs.flatMap((run) => run.points.slice(1).map((point) => point.value));
  const summary = values.length
    ? `mean ${percent(sum(values) / values.length)}, peak ${percent(Math.max(...values))}`
    : "not known";
  return h(
    "svg.chart",
    {
      viewBox: `0 0 ${WIDTH} ${HEIGHT}`,
      preserveAspectRatio: "none",
      role: "img",
      "aria-label": `Utilisation over ${duration(length)}: ${summary}`,
    },
    h("g.others", {}, paths(runs.filter((run) => !run.own))),
    h("g.own", {}, paths(runs.filter((run) => run.own))),
  );
}

/** @param {Run[]} runs */
function paths(runs) {
  const lines = runs.map(({ points }) =>
    points.map(({ x, value }) => `${x.toFixed(1)} ${(HEIGHT * (1 - value)).toFixed(1)}`).join("L"),
  );
  const areas = runs.map((run, at) => `M${lines[at]}V${HEIGHT}H${run.points[0].x.toFixed(1)}Z`);
  return [
    h("path.area", { d: areas.join("") }),
    h("path.line", { d: lines.map((line) => `M${line}`).join("") }),
  ];
}

/**
 * The mean utilisation of devices. One that has lost its reading still counts, or the mean would
 * rise when a device dies. The result is then a lower bound.
 * @param {{ load: number | undefined, expected: boolean }[]} devices
 */
export function meanLoad(devices) {
  const known = devices.flatMap((it) => it.load ?? []);
  if (!known.length) return { ratio: undefined, text: "–", unmeasured: 0 };
  const unmeasured = devices.filter((it) => it.load === undefined && it.expected).length;
  const ratio = sum(known) / (known.length + unmeasured);
  return { ratio, text: (unmeasured ? "≥ " : "") + percent(ratio), unmeasured };
}

/** @param {number[]} values */
export function sum(values) {
  return values.reduce((total, value) => total + value, 0);
}

/** Figures stand beside every bar. @param {{ ratio: number, colour?: string }[]} parts */
export function bar(parts) {
  let x = 0;
  const part = (/** @type {(typeof parts)[0]} */ { ratio, colour }) => {
    const width = 100 * Math.min(Math.max(ratio, 0), 1);
    x += width;
    return h("rect", { class: colour, x: `${x - width}%`, width: `${width}%`, height: "100%" });
  };
  return h("svg.bar", { "aria-hidden": "true" }, parts.map(part));
}
