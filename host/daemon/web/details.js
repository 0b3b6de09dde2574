// All that is known of one device.

import { chart, span } from "./chart.js";
import { memory } from "./devices.js";
import { h } from "./dom.js";
import { deviceEvents } from "./events.js";
import { badge } from "./scene.js";
import { bytes, duration, figure, holder, jobName, moment, names, percent } from "./words.js";

/**
 * @import { Device } from "./api.js"
 * @import { Child } from "./dom.js"
 * @import { Feed } from "./feed.js"
 * @import { Scene } from "./scene.js"
 */

/** @param {Scene} scene @param {Feed} feed @param {string} id @param {string} loss */
export function details(scene, feed, id, loss) {
  const device = scene.devices.get(id);
  return h(
    "div",
    { class: scene.colour(device && scene.holders(device)[0]) },
    h(
      "header",
      {},
      h("h2", { id: "details-title" }, device?.label ?? id, " ", h("small", {}, device?.model)),
      h("button.control", { "data-close": true }, "Close"),
    ),
    loss && h("p.stale", { key: "stale" }, loss),
    device ? body(scene, feed, device) : h("p", {}, "This device is not listed."),
  );
}

/** @param {Scene} scene @param {Feed} feed @param {Device} device */
function body(scene, feed, device) {
  const { past } = scene.copy;
  const measured = [device.id, device.parent].find((id) => id && past.values.has(id));
  const whose = measured === device.id ? "Utilisation" : "Utilisation of the whole card";
  const since = device.health_since ? ` for ${scene.since(device.health_since)}` : "";
  const { advice } = scene.copy.overview;
  const remedy = advice[device.id] ?? advice[device.parent ?? ""];
  const waiter = scene.keptFor(device);
  const hasPreempted = waiter && scene.leases.get(waiter)?.promised.includes(device.id);
  const waitsFor = hasPreempted ? "waits for the jobs that it has preempted" : "waits for more";
  const ownSince = measured === device.id ? scene.ownSince(device) : undefined;
  return [
    scene.marks(device).map((mark) => h("p", { key: mark.word }, badge(mark), " ", mark.why)),
    remedy && h("p.advice", { key: "advice" }, h("b", {}, "What to do: "), commands(remedy)),
    waiter && h("p", { key: "kept" }, `It is kept for lease ${waiter}, which ${waitsFor}.`),
    measured &&
      h(
        "figure",
        {},
        h("h3", {}, `${whose}, 0 to 100%`),
        chart(past, measured, span(past), ownSince),
        h("figcaption", {}, h("span", {}, `${duration(span(past))} ago`), h("span", {}, "now")),
      ),
    memory(device),
    facts(
      "Holders",
      scene.holders(device).map((lease) => {
        const use = lease.usage.find((use) => use.device === device.id);
        const parts = [
          jobName(lease),
          `holds ${percent(lease.shares[device.id] ?? 1)}`,
          use?.utilisation !== undefined && `uses ${percent(use.utilisation)}`,
          use?.memory !== undefined && bytes(use.memory),
          lease.preemptible && "preemptible",
        ];
        return [`lease ${lease.id} (${holder(lease)})`, parts.filter(Boolean).join(", ")];
      }),
    ),
    facts(
      "Bookings",
      scene
        .bookingsOf(device)
        .map((lease) => [
          `lease ${lease.id} (${holder(lease)})`,
          `${moment(lease.booking.start)} to ${moment(lease.booking.end)}`,
        ]),
    ),
    deviceEvents(scene, feed, device.id),
    facts("Device", [
      ["id", device.id],
      ["health", device.health + since],
      ["resource", device.resource],
      ["belongs to", device.owner],
      ["plugin", device.plugin],
      ["PCI address", device.pci],
      ["NUMA node", device.numa_node],
      ["card", device.parent],
    ]),
    facts("Links", links(scene, device)),
    facts("Readings", Object.entries(device.readings).map(withUnit)),
    facts("Attributes", Object.entries(device.attributes).map(withUnit)),
    facts("Labels", Object.entries(device.labels)),
  ];
}

/** Sets what stands between backticks as code. @param {string} text */
function commands(text) {
  return text.split("`").map((part, at) => (at % 2 ? h("code", {}, part) : part));
}

/** @param {string} title @param {[string, Child][]} pairs */
function facts(title, pairs) {
  const rows = pairs
    .filter(([, value]) => value !== null)
    .map(([name, value]) => h("div", { key: name }, h("dt", {}, name), h("dd", {}, value)));
  return rows.length > 0 && h("section", { key: title }, h("h3", {}, title), h("dl", {}, rows));
}

/** @param {[string, unknown]} fact @returns {[string, string]} */
function withUnit([name, value]) {
  if (typeof value !== "number") return [name, String(value)];
  const quantity = name.replace(/^card-/, "");
  if (quantity === "utilisation") return [name, percent(value)];
  if (quantity === "memory" || quantity === "memory-used") return [name, bytes(value)];
  if (quantity === "temperature") return [name, `${figure(value, 0)} °C`];
  if (quantity === "power") return [name, `${figure(value, 0)} W`];
  return [name, Number.isInteger(value) ? String(value) : figure(value)];
}

/** @param {Scene} scene @param {Device} device @returns {[string, string][]} */
function links(scene, device) {
  const { devices, links, slow } = scene.copy.topology;
  const own = (/** @type {number} */ at) => [device.id, device.parent].includes(devices[at]);
  const kinds = Map.groupBy(
    links.filter(({ a, b }) => own(a) !== own(b)),
    ({ kind, count, bandwidth }) =>
      kind +
      (count > 1 ? ` ×${count}` : "") +
      (bandwidth ? `, ${figure(bandwidth / 1000)} GB/s` : ""),
  );
  /** @type {[string, string][]} */
  const rows = [...kinds].map(([kind, links]) => [
    kind,
    names(links.flatMap(({ a, b }) => scene.devices.get(devices[own(a) ? b : a]) ?? [])),
  ]);
  const reasons = slow.filter((link) => link.devices.some(own)).map((link) => link.reason);
  if (reasons.length > 0) rows.push(["slow", reasons.join("; ")]);
  return rows;
}
