// The events of the node, and those of one device.

import { h } from "./dom.js";
import { EVENTS } from "./feed.js";
import { table } from "./table.js";
import { clock, HIDDEN } from "./words.js";

/**
 * @import { Event } from "./api.js"
 * @import { Feed } from "./feed.js"
 * @import { Lookup } from "./request.js"
 * @import { Scene } from "./scene.js"
 */

const KINDS = ["health", "device", "lease", "plugin", "config", "operator"];

/**
 * The latest first. The page's own copy is filtered too, so the filter holds without the daemon.
 * @param {Scene} scene
 * @param {Feed} feed
 * @param {Lookup<Event[]>} lookup
 * @param {(event: Event) => boolean} matches
 */
function selected({ copy }, feed, lookup, matches) {
  // A paused page shows nothing that happened after its pause.
  const fetched = lookup.answer?.filter((event) => event.id <= copy.lastEvent) ?? [];
  const byId = new Map([...copy.events.filter(matches), ...fetched].map((it) => [it.id, it]));
  const unanswered = lookup.choice && !lookup.answer && (feed.trouble || lookup.trouble);
  const caveat =
    Boolean(unanswered) &&
    copy.events.length === EVENTS &&
    `The daemon does not answer, so only the latest ${EVENTS} events were searched.`;
  return { all: [...byId.values()].sort((a, b) => b.id - a.id).slice(0, EVENTS), caveat };
}

/** @param {Event} event */
function time(event) {
  return h("time", { datetime: event.time }, clock(event.time));
}

/** A port that hides the text still tells its type, like `lease 7 booked`. @param {Event} event */
function text({ text, details, lease }) {
  if (text !== HIDDEN || !details) return text;
  const words = details.type.replaceAll("-", " ");
  return lease === null ? words : words.replace(/^(lease )?/, `lease ${lease} `);
}

/** @param {Scene} scene @param {Feed} feed */
export function events(scene, feed) {
  const kind = feed.eventsOfKind.choice;
  const { all, caveat } = selected(
    scene,
    feed,
    feed.eventsOfKind,
    (it) => !kind || it.kind === kind,
  );
  const rows = all.map((it) => ({ key: it.id, cells: [time(it), it.kind, text(it)] }));
  const control = h(
    "select.control",
    { "aria-label": "Kind of event", value: kind },
    h("option", { value: "" }, "all kinds"),
    KINDS.map((kind) => h("option", { value: kind }, kind)),
  );
  const empty = "There is none.";
  return table("Events", ["Time", "Kind", "Event"], rows, { empty, caveat, control });
}

/** @param {Scene} scene @param {Feed} feed @param {string} id */
export function deviceEvents(scene, feed, id) {
  const { all, caveat } = selected(scene, feed, feed.eventsOfDevice, (it) =>
    it.devices.includes(id),
  );
  const items = all.map((it) => h("li", { key: it.id }, time(it), h("span", {}, text(it))));
  return h(
    "section.history",
    { key: "events" },
    h("h3", {}, "Events"),
    caveat && h("p.caveat", {}, caveat),
    items.length
      ? h("ul", { tabindex: 0, "aria-label": "The device's events" }, items)
      : h("p.empty", {}, "There is none."),
  );
}
