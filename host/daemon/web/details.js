// All that is known of one device.

import { chart, span } from "./chart.js";
import { memory } from "./devices.js";
import { h } from "./dom.js";
import { badge } from "./scene.js";
import { bytes, duration, figure, holder, names, percent } from "./words.js";

/**
 * @import { Device } from "./api.js"
 * @import { Child } from "./dom.js"
 * @import { Scene } from "./scene.js"
 */

/** @param {Scene} scene @param {string} id */
export function details(scene, id) {
  const device = scene.devices.get(id);
  return h(
    "div",
    { class: scene.colour(device && scene.holders(device)[0]) },
    h(
      "header",
      {},
      h("h2", { id: "details-title" }, device?.label ?? id, h("small", {}, device?.model)),
      h("button.control", { "data-close": true }, "Close"),
    ),
    device ? body(scene, device) : h("p", {}, "It is no longer listed."),
  );
}

/** @param {Scene} scene @param {Device} device */
function body(scene, device) {
  const { past } = scene.copy;
  const measured = [device.id, device.parent].find((id) => id && past.values.has(id));
  const whose = measured === device.id ? "Utilisation" : "Utilisation of the whole card";
  const since = device.health_since ? ` for ${scene.since(device.health_since)}` : "";
  return [
    scene.marks(device).map((mark) => h("p", { key: mark.word }, badge(mark), " ", mark.why)),
    measured &&
      h(
        "figure",
        {},
        h("h3", {}, `${whose}, 0 to 100%`),
        chart(past, measured, span(past)),
        h("figcaption", {}, h("span", {}, `${duration(span(past))} ago`), h("span", {}, "now")),
      ),
    memory(device),
    facts(
      "Holders",
      scene.holders(device).map((lease) => {
        const use = lease.usage.find((use) => use.device === device.id);
        const parts = [
          `holds ${percent(lease.shares[device.id] ?? 1)}`,
          use?.utilisation !== undefined && `uses ${percent(use.utilisation)}`,
          use?.memory !== undefined && bytes(use.memory),
        ];
        return [`lease ${lease.id} (${holder(lease)})`, parts.filter(Boolean).join(", ")];
      }),
    ),
    facts("Device", [
      ["id", device.id],
      ["health", device.health + since],
      ["resource", device.resource],
      ["kept for", device.owner],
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
  const { devices, links } = scene.copy.topology;
  const own = (/** @type {number} */ at) => [device.id, device.parent].includes(devices[at]);
  const kinds = Map.groupBy(
    links.filter(({ a, b }) => own(a) !== own(b)),
    ({ kind, count, bandwidth }) =>
      kind +
      (count > 1 ? ` ×${count}` : "") +
      (bandwidth ? `, ${figure(bandwidth / 1000)} GB/s` : ""),
  );
  return [...kinds].map(([kind, links]) => [
    kind,
    names(links.flatMap(({ a, b }) => scene.devices.get(devices[own(a) ? b : a]) ?? [])),
  ]);
}
