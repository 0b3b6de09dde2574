// A tile for each device, with partitions inside their card.

import { bar, chart, span } from "./chart.js";
import { h } from "./dom.js";
import { badge } from "./scene.js";
import { bytes, clock, counted, duration, jobName, percent, standing } from "./words.js";

/**
 * @import { Device } from "./api.js"
 * @import { Card, Scene } from "./scene.js"
 */

const LONGEST = 15 * 60_000;
/** How many holders a tile names. */
const NAMED = 3;

/** @param {Scene} scene */
export function devices(scene) {
  const length = span(scene.copy.past, LONGEST);
  const show = (/** @type {Card} */ card) =>
    card.parts.length ? partitioned(scene, card, length) : tile(scene, card.first, length, true);
  return h(
    "section",
    { key: "devices", id: "devices" },
    h(
      "h2",
      {},
      "Devices",
      h("small", {}, `utilisation over the last ${duration(length)}, and memory`),
    ),
    scene.cards.length
      ? h("div.tiles", {}, scene.cards.map(show))
      : h("p.empty", {}, "No plugin has found a device."),
  );
}

/** @param {Scene} scene @param {Card} card @param {number} length */
function partitioned(scene, { id, label, first, parts }, length) {
  const { past } = scene.copy;
  const itself = scene.devices.get(id);
  const load = itself?.readings.utilisation ?? first.readings["card-utilisation"];
  return h(
    "article.card",
    { key: id },
    h(
      "header",
      {},
      h("h3", {}, itself ? opener(itself) : label),
      h("p.model", {}, `${first.model} · ${counted(parts.length, "partition")}`),
      past.values.has(id) && [chart(past, id, length), h("b.load", {}, percent(load))],
    ),
    h(
      "div.parts",
      {},
      parts.map((part) => tile(scene, part, length, false)),
    ),
  );
}

/** @param {Device} device */
function opener(device) {
  // A narrow tile breaks a label like `nvidia.com/gpu:0` after its slash.
  const label = device.label.split(/(?<=\/)/).map((part, at) => [at > 0 && h("wbr", {}), part]);
  return h("button.plain", { "data-device": device.id, "aria-haspopup": "dialog" }, label);
}

/** @param {Scene} scene @param {Device} device @param {number} length @param {boolean} whole */
function tile(scene, device, length, whole) {
  const { past } = scene.copy;
  const marks = scene.marks(device);
  const load = device.readings.utilisation;
  const measured = load !== undefined || past.values.has(device.id);
  const job = [...new Set(scene.holders(device).flatMap((it) => jobName(it) ?? []))].join(", ");
  return h(
    "article.tile",
    { key: device.id, class: scene.look(device), "data-device": device.id },
    h("header", {}, h("h3", {}, opener(device)), measured && h("b.load", {}, percent(load))),
    whole && h("p.model", { key: "model", title: device.model }, device.model || device.resource),
    h("div.holders", { key: "holders" }, holders(scene, device), marks.map(badge)),
    whole && job && h("p.job", { key: "job", title: job }, job),
    shares(scene, device),
    whole && marks[0]?.why && h("p.why", { key: "why", title: marks[0].why }, marks[0].why),
    h(
      "footer",
      {},
      measured && chart(past, device.id, length, scene.ownSince(device)),
      memory(device),
      whole && !measured && h("p.model", {}, "utilisation is not known"),
    ),
  );
}

/** @param {Scene} scene @param {Device} device */
function holders(scene, device) {
  const all = scene.holders(device);
  const tags = all.slice(0, NAMED).map((lease) => {
    const share = lease.shares[device.id];
    return scene.tag(lease, [share && percent(share), standing(lease)].filter(Boolean).join(" "));
  });
  const more = all.length > NAMED && `and ${all.length - NAMED} more`;
  const waiter = scene.keptFor(device);
  const needed = scene.neededFrom(device);
  const ahead =
    needed !== undefined && needed > scene.now && `free until ${clock(needed, "short")}`;
  const free = needed === undefined ? "free" : ahead || "booked";
  const words = [more, waiter ? `kept for lease ${waiter}` : scene.isFree(device) && free];
  const isPreemptible = all.length > 0 && all.every((it) => it.preemptible && !it.outcome);
  words.push(isPreemptible && "preemptible");
  return [tags, words.map((word) => word && h("span.free", {}, word))];
}

/** @param {Scene} scene @param {Device} device */
function shares(scene, device) {
  const parts = scene.holders(device).flatMap((lease) => {
    const ratio = lease.within === null && lease.shares[device.id];
    return ratio ? { ratio, colour: scene.colour(lease) } : [];
  });
  const leased = `${percent(device.booked)} leased`;
  return parts.length > 0 && h("div.meter.shares", { key: "shares" }, bar(parts), leased);
}

/** @param {Device} device */
export function memory(device) {
  const [used, size] = [device.readings["memory-used"], device.attributes.memory];
  if (used === undefined) return null;
  if (typeof size !== "number" || size <= 0) return h("div.meter", {}, `${bytes(used)} used`);
  return h("div.meter", {}, bar([{ ratio: used / size }]), `${bytes(used)} of ${bytes(size)}`);
}
