// Leases, waiters, queues, plugins and events.

import { bar, mean, sum } from "./chart.js";
import { h } from "./dom.js";
import { badge } from "./scene.js";
import { bytes, clock, duration, figure, names, percent, workload } from "./words.js";

/**
 * @import { Lease, QueueResource } from "./api.js"
 * @import { Child } from "./dom.js"
 * @import { Scene } from "./scene.js"
 * @typedef {{ key: string | number, cells: Child[] }} Row
 */

const EVENT_KINDS = ["health", "device", "lease", "plugin", "config", "operator"];

/**
 * @param {string} title
 * @param {string[]} columns
 * @param {Row[]} rows
 * @param {{ empty: string, total?: number, control?: Child }} more
 */
function table(title, columns, rows, { empty, total = rows.length, control }) {
  const id = title.toLowerCase();
  const part = total > rows.length && `the first ${rows.length} of ${figure(total)}`;
  const head = columns.map((name) => h("th", { scope: "col" }, name));
  // On a phone a row is a block, in which each cell shows its column's name.
  const cell = (/** @type {Child} */ content, /** @type {number} */ at) =>
    h("td", { "data-column": columns[at] }, content);
  const body = rows.map(({ key, cells }) => h("tr", { key }, cells.map(cell)));
  return h(
    "section",
    { key: id, id },
    h("header", {}, h("h2", {}, title, h("small", {}, part)), control),
    h(
      "div.panel.rows",
      { tabindex: 0, role: "group", "aria-label": title },
      rows.length
        ? h("table", {}, h("thead", {}, h("tr", {}, head)), h("tbody", {}, body))
        : h("p.empty", {}, empty),
    ),
  );
}

/** @param {Child} text */
function aside(text) {
  return text && h("small", {}, text);
}

/** @param {Scene} scene */
export function leases(scene) {
  const granted = scene.status.leases.filter((lease) => lease.state !== "waiting");
  const row = (/** @type {Lease} */ lease) => {
    const shares = Object.values(lease.shares);
    const unusual = [
      lease.state !== "active" && badge({ word: lease.state, tone: "quiet" }),
      lease.idle && badge({ word: "idle", sign: "z", tone: "warn" }),
    ];
    // The node's own marks say that once.
    const warnings = lease.warnings.filter(
      (text) =>
        !(scene.status.isolation === "advisory" && text.includes(scene.status.isolation_reason)),
    );
    const cells = [
      [h("div.holders", {}, scene.tag(lease), unusual), aside(workload(lease))],
      [
        shares.length > 0 && `${percent(shares[0])} of `,
        names(scene.devicesOf(lease)) || "none",
        aside(lease.within !== null && `within lease ${lease.within}`),
      ],
      use(scene, lease),
      [
        scene.since(lease.granted ?? lease.created),
        aside(lease.ends && `${scene.until(lease.ends)} left`),
      ],
      lease.queue,
      [lease.isolation, aside(lease.reservation ? "reserved" : lease.pid && `pid ${lease.pid}`)],
      [lease.reason, warnings.map((text) => h("small", { key: text }, text))],
    ];
    return { key: lease.id, cells };
  };
  const columns = ["Lease", "Devices", "Use", "Held", "Queue", "Isolation", "Why"];
  const total = scene.copy.overview.granted;
  return table("Leases", columns, granted.map(row), { empty: "Nobody has a lease.", total });
}

/** Its own processes' figures, or else those of the devices that it has to itself. @param {Scene} scene @param {Lease} lease */
function use(scene, lease) {
  const figures = scene.devicesOf(lease).map((device) => {
    const own = lease.usage.find((use) => use.device === device.id);
    const alone = device.leases.length === 1 && !device.occupants.length ? device.readings : {};
    return {
      load: own?.utilisation ?? alone.utilisation,
      size: own?.memory ?? alone["memory-used"],
    };
  });
  const load = mean(figures.map((it) => it.load));
  const sizes = figures.flatMap((it) => it.size ?? []);
  return [
    load === undefined
      ? "–"
      : h("div.meter", {}, bar([{ ratio: load, colour: scene.colour(lease) }]), percent(load)),
    aside(sizes.length > 0 && sizes.length === figures.length && bytes(sum(sizes))),
  ];
}

/** @param {Scene} scene */
export function waiters(scene) {
  const { wants, waiting } = scene.copy.overview;
  const rows = scene.status.leases
    .filter((lease) => lease.state === "waiting")
    .map((lease) => ({
      key: lease.id,
      cells: [
        h("div.holders", {}, scene.tag(lease)),
        lease.stranded ? badge({ word: "stranded", tone: "warn" }) : lease.position,
        wants[lease.id],
        scene.since(lease.created),
        lease.queue,
        lease.reason,
      ],
    }));
  const columns = ["Lease", "Position", "Wants", "Waited", "Queue", "Why"];
  return table("Waiting", columns, rows, { empty: "Nobody waits.", total: waiting });
}

/** @param {Scene} scene */
export function queues(scene) {
  const held = (/** @type {[string, QueueResource]} */ [name, it]) => {
    const limits = { guaranteed: it.guaranteed, "at most": it.maximum, "per user": it.per_user };
    const set = Object.entries(limits).filter(([, limit]) => limit !== null);
    const ratio = it.capacity ? it.held / it.capacity : 0;
    return [
      h("div.meter", {}, bar([{ ratio }]), `${figure(it.held)} of ${it.capacity} ${name}`),
      aside(set.map((limit) => limit.join(" ")).join(", ")),
    ];
  };
  const rows = scene.status.queues.map((queue) => ({
    key: queue.name,
    cells: [
      [h("b", {}, queue.name), aside(queue.max_time_ms && `up to ${duration(queue.max_time_ms)}`)],
      Object.entries(queue.resources).map(held),
      figure(sum(queue.accounts.map((account) => account.running))),
      figure(sum(queue.accounts.map((account) => account.waiting))),
      `${queue.placement}, ${queue.ordering}`,
    ],
  }));
  const columns = ["Queue", "Held", "Leases", "Waiting", "Policies"];
  return table("Queues", columns, rows, { empty: "There is no queue." });
}

/** @param {Scene} scene */
export function plugins(scene) {
  const all = scene.copy.overview.plugins.toSorted((a, b) => Number(!a.error) - Number(!b.error));
  const rows = all.map(({ name, file, version, state, error, exports, calls }) => {
    const failures = sum(calls.map((call) => call.failures));
    const cells = [
      [h("b", {}, name), version && ` ${version}`, aside(file)],
      [error ? badge({ word: state, tone: "bad" }) : state, aside(error)],
      exports.join(", "),
      [
        figure(sum(calls.map((it) => it.count))),
        aside(failures > 0 && `${figure(failures)} failed`),
      ],
    ];
    return { key: `${name} ${file}`, cells };
  });
  return table("Plugins", ["Plugin", "State", "Does", "Calls"], rows, { empty: "There is none." });
}

/** @param {Scene} scene */
export function events(scene) {
  const rows = scene.copy.events
    .toSorted((a, b) => b.id - a.id)
    .map(({ id, time, kind, text }) => ({
      key: id,
      cells: [h("time", { datetime: time }, clock(time)), kind, text],
    }));
  const control = h(
    "select.control",
    { "aria-label": "Kind of event" },
    h("option", { value: "" }, "all kinds"),
    EVENT_KINDS.map((kind) => h("option", { value: kind }, kind)),
  );
  return table("Events", ["Time", "Kind", "Event"], rows, { empty: "There is none.", control });
}
