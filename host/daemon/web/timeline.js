// The coming days by device, in the reader's time zone.

import { h } from "./dom.js";
import { periods, ROUNDING } from "./periods.js";
import { holder, moment, names, percent, podOrUser } from "./words.js";

/**
 * @import { Device } from "./api.js"
 * @import { Period, Use } from "./periods.js"
 * @import { Scene } from "./scene.js"
 * @typedef {{ start: number, end: number }} Span
 */

const HOUR = 3_600_000;
const LONGEST = 7 * 24 * HOUR;
const SHORTEST = 8 * HOUR;
/** Of maintenance that has no end, the first hours say enough. */
const OPEN_END = 4 * HOUR;

/** @type {Record<Use, string>} */
const MEANINGS = {
  held: "held",
  unlimited: "no time limit",
  preemptible: "preemptible",
  kept: "kept for a waiter",
  booked: "booked",
  maintenance: "maintenance",
  contested: "a lease is in the way",
  unavailable: "not available",
};

/** Nothing, unless a booking or maintenance begins within a week. @param {Scene} scene */
export function timeline(scene) {
  const span = spanOf(scene);
  if (!span) return null;
  const isShown = (/** @type {Period} */ it) => it.start < span.end && it.end > span.start;
  const tracks = scene.leasable.map((device) => ({
    device,
    shown: periods(scene, device).filter(isShown),
  }));
  // Devices of one kind share a row if their coming days are the same.
  const alike = Map.groupBy(tracks, ({ device, shown }) =>
    JSON.stringify([device.resource, shown.map((it) => ({ ...it, lease: it.lease?.id }))]),
  );
  const rows = [...alike.values()].map((same) =>
    row(
      scene,
      span,
      same.map((it) => it.device),
      same[0].shown,
    ),
  );
  const uses = new Set(tracks.flatMap(({ shown }) => shown.map((it) => it.use)));
  const legend = Object.entries(MEANINGS)
    .filter(([use]) => uses.has(/** @type {Use} */ (use)))
    .map(([use, meaning]) => h("li", { key: use }, h("i.period", { class: use }), meaning));
  const zone = Intl.DateTimeFormat().resolvedOptions().timeZone;
  const cutOff = scene.copy.overview.booked > scene.bookings.length;
  return h(
    "section",
    { key: "timeline", id: "timeline" },
    h("header", {}, h("h2", {}, "Timeline ", h("small", {}, `from now, in ${zone} time`))),
    cutOff && h("p.caveat", {}, `Only the next ${scene.bookings.length} bookings are drawn.`),
    h(
      "div.panel",
      {},
      h(
        "div.tracks",
        { tabindex: 0, role: "group", "aria-label": "Timeline" },
        h("div.axis", { key: "axis", "aria-hidden": "true" }, axis(span)),
        rows,
      ),
      h("ul.legend", {}, legend),
    ),
  );
}

/** From now until the midnight after all that begins within a week. @param {Scene} scene */
function spanOf({ now, bookings, status }) {
  const ends = [...bookings.map((it) => it.booking), status.scheduled_maintenance].flatMap((it) => {
    if (!it || Date.parse(it.start) >= now + LONGEST) return [];
    return it.end ? Date.parse(it.end) : Math.max(Date.parse(it.start), now) + OPEN_END;
  });
  if (!ends.length) return undefined;
  const last = Math.min(Math.max(...ends, now + SHORTEST), now + LONGEST);
  return { start: now, end: new Date(last).setHours(24, 0, 0, 0) };
}

/** Where a time lies along the span, as CSS. @param {Span} span @param {Span} part */
function place(span, part) {
  const [from, to] = [part.start, part.end].map((time) =>
    Math.min(Math.max((time - span.start) / (span.end - span.start), 0), 1),
  );
  return {
    "--from": `${(100 * from).toFixed(2)}%`,
    "--length": `${(100 * (to - from)).toFixed(2)}%`,
  };
}

/**
 * Cuts the span at every so many hours of the local clock. A clock change makes one part longer or
 * shorter, so the axis stays true to the time that passes.
 * @param {Span} span @param {number} hours
 */
function parts(span, hours) {
  const today = new Date(span.start);
  const edge = (/** @type {number} */ at) =>
    new Date(today.getFullYear(), today.getMonth(), today.getDate(), at * hours).getTime();
  /** @type {Span[]} */
  const all = [];
  for (let at = 0; edge(at) < span.end; at++) all.push({ start: edge(at), end: edge(at + 1) });
  return all.filter((it) => it.end > Math.max(it.start, span.start));
}

/** The style sheet hides the words for which a part is too narrow. @param {Span} span */
function axis(span) {
  const day = (/** @type {Span} */ it) => {
    const date = new Date(it.start);
    const name = date.toLocaleDateString([], { weekday: "short" });
    const words = h("span", {}, name, h("span", {}, ` ${date.getDate()}`));
    return h("div.day", { key: it.start, ...place(span, it) }, words);
  };
  const hour = (/** @type {Span} */ it) => {
    const digits = String(new Date(it.start).getHours()).padStart(2, "0");
    return h("div.hour", { key: `h${it.start}`, ...place(span, it) }, h("span", {}, digits));
  };
  const every = [3, 6].find((hours) => span.end - span.start <= 12 * hours * HOUR) ?? 12;
  const hours = parts(span, every).filter((it) => it.start >= span.start);
  return [parts(span, 24).map(day), hours.map(hour)];
}

/** @param {Scene} scene @param {Span} span @param {Device[]} devices @param {Period[]} shown */
function row(scene, span, devices, shown) {
  const midnights = parts(span, 24)
    .slice(1)
    .map((it) => h("i.midnight", { key: it.start, ...place(span, it) }));
  const bars = stacked(shown).map(({ period, top }) => bar(scene, span, period, top));
  const said = shown.map((it) => inWords(scene, it)).join("; ") || "free";
  return [
    h("div.devices", { key: `name ${devices[0].id}` }, names(devices)),
    h("div.track", { key: devices[0].id, role: "img", "aria-label": said }, midnights, bars),
  ];
}

/** Puts each share in the first gap between those that it overlaps in time. @param {Period[]} all */
function stacked(all) {
  /** @type {{ period: Period, top: number }[]} */
  const placed = [];
  for (const period of all) {
    const beside = placed.filter(
      ({ period: it }) => it.share < 1 && it.start < period.end && period.start < it.end,
    );
    let top = 0;
    for (const other of beside.sort((a, b) => a.top - b.top)) {
      if (other.top < top + period.share - ROUNDING) {
        top = Math.max(top, other.top + other.period.share);
      }
    }
    placed.push({ period, top: Math.min(top, 1 - period.share) });
  }
  return placed;
}

/** @param {Scene} scene @param {Span} span @param {Period} period @param {number} top */
function bar(scene, span, period, top) {
  const { use, lease, share } = period;
  const dimmed = scene.chosen && scene.chosen !== lease;
  const name = lease && [
    h("b", {}, lease.id),
    !scene.hidesNames && h("span", {}, podOrUser(lease)),
  ];
  const words = use === "maintenance" ? h("span", {}, "maintenance") : name;
  return h(
    "div.period",
    {
      key: `${use} ${lease?.id}`,
      class: [use, scene.colour(lease), dimmed && "dimmed"].filter(Boolean).join(" "),
      "data-lease": lease?.id,
      title: inWords(scene, period),
      ...place(span, period),
      "--top": `${(100 * top).toFixed(1)}%`,
      "--share": `${(100 * share).toFixed(1)}%`,
    },
    share >= 0.5 && words,
  );
}

/** @param {Scene} scene @param {Period} period */
function inWords(scene, { use, lease, start, end, share }) {
  return [
    lease && `lease ${lease.id} (${holder(lease)}):`,
    share < 1 && percent(share),
    MEANINGS[use],
    start > scene.now && `from ${moment(start)}`,
    Number.isFinite(end) && lease?.state !== "releasing" && `until ${moment(end)}`,
  ]
    .filter(Boolean)
    .join(" ");
}
