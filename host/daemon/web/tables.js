// Leases, queues and plugins.

import { bar, meanLoad, sum } from "./chart.js";
import { h } from "./dom.js";
import { badge } from "./scene.js";
import { aside, table } from "./table.js";
import {
  bytes,
  counted,
  duration,
  figure,
  jobName,
  names,
  percent,
  standing,
  workload,
} from "./words.js";

/**
 * @import { Lease, QueueResource } from "./api.js"
 * @import { Scene } from "./scene.js"
 */

/** @param {Scene} scene */
export function leases(scene) {
  const granted = scene.status.leases.filter(
    (lease) => !["waiting", "booked"].includes(lease.state),
  );
  const row = (/** @type {Lease} */ lease) => {
    const shares = Object.values(lease.shares);
    const unusual = [
      lease.state !== "active" && badge({ word: standing(lease), tone: "quiet" }),
      lease.preemptible && !lease.outcome && badge({ word: "preemptible", tone: "quiet" }),
      lease.idle && badge({ word: "idle", sign: "z", tone: "warn" }),
    ];
    // The node's own marks say that once.
    const warnings = lease.warnings.filter(
      (text) =>
        !(scene.status.isolation === "advisory" && text.includes(scene.status.isolation_reason)),
    );
    const cells = [
      h("div.holders", {}, scene.tag(lease), unusual),
      [
        jobName(lease),
        aside(lease.job !== null && lease.job !== lease.id && `job ${lease.job}`),
        aside(workload(lease)),
      ],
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
  const columns = ["Lease", "Job", "Devices", "Use", "Held", "Queue", "Isolation", "Why"];
  const total = scene.copy.overview.granted;
  const note = total > granted.length && `the first ${granted.length} of ${figure(total)}`;
  return table("Leases", columns, granted.map(row), { empty: "Nobody has a lease.", note });
}

/** Its own processes' figures, or else those of the devices that it has to itself. @param {Scene} scene @param {Lease} lease */
function use(scene, lease) {
  const figures = lease.devices.map((id) => {
    const device = scene.devices.get(id);
    const own = lease.usage.find((use) => use.device === id);
    const alone = device?.leases.length === 1 && !device.occupants.length ? device.readings : {};
    return {
      expected: scene.expectsLoad(id),
      load: own?.utilisation ?? alone.utilisation,
      size: own?.memory ?? alone["memory-used"],
    };
  });
  const { ratio, text, unmeasured } = meanLoad(figures);
  const sizes = figures.flatMap((it) => it.size ?? []);
  return [
    ratio === undefined
      ? text
      : h("div.meter", {}, bar([{ ratio, colour: scene.colour(lease) }]), text),
    aside(unmeasured > 0 && `${counted(unmeasured, "device")} not measured`),
    aside(sizes.length > 0 && sizes.length === figures.length && bytes(sum(sizes))),
  ];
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
  // The counts are by user, so a port that hides names has none.
  const count = (/** @type {number[]} */ all) => (scene.hidesNames ? "–" : figure(sum(all)));
  const rows = scene.status.queues.map((queue) => ({
    key: queue.name,
    cells: [
      [
        h("b", {}, queue.name),
        aside(queue.max_time_ms && `up to ${duration(queue.max_time_ms)}`),
        aside(queue.priority !== 0 && `priority ${queue.priority}`),
        aside(queue.preemptible && "preemptible"),
      ],
      Object.entries(queue.resources).map(held),
      count(queue.accounts.map((account) => account.running)),
      count(queue.accounts.map((account) => account.waiting)),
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
