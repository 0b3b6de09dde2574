// The first glance: the node's marks, and a few figures.

import { meanLoad } from "./chart.js";
import { h } from "./dom.js";
import { counted, figure, moment } from "./words.js";

/**
 * @import { Device } from "./api.js"
 * @import { Shape } from "./dom.js"
 * @import { Scene } from "./scene.js"
 */

/** @param {Scene} scene */
export function marks({ status }) {
  const fenced = status.fence.cgroups
    .filter((it) => !it.error && (status.fence.mode === "leased" || it.cgroup !== "/"))
    .map((it) => (it.cgroup === "/" ? "everywhere" : it.cgroup));
  const chip = (/** @type {string} */ text, tone = "") => h("li.badge", { class: tone }, text);
  return h(
    "ul.marks",
    {},
    status.simulation !== null && chip(`simulated: ${status.simulation}`, "warn"),
    status.maintenance && chip("in maintenance", "warn"),
    !status.maintenance &&
      status.scheduled_maintenance &&
      chip(`maintenance from ${moment(status.scheduled_maintenance.start)}`, "warn"),
    status.isolation === "advisory"
      ? chip("advisory: not isolated", "bad")
      : chip(`${status.isolation}: ${status.isolation_reason}`),
    fenced.length > 0 && chip(`fence (${status.fence.mode}): ${fenced.join(", ")}`),
    Object.entries(status.labels).map(([name, value]) => chip(`${name}=${value}`)),
  );
}

/** Like `2 gpu, 1 fpga`. @param {Device[]} devices */
function byClass(devices) {
  const classes = [...Map.groupBy(devices, (device) => device.class)];
  return classes.map(([name, all]) => `${all.length} ${name}`).join(", ");
}

/** @param {Scene} scene */
export function figures(scene) {
  const { leasable, status } = scene;
  const { waiting, granted, booked, backlog, waiting_since: oldest } = scene.copy.overview;
  // No job can run on a NIC alone, so NICs are counted apart.
  const onlyNics = leasable.every((device) => device.class === "nic");
  const main = leasable.filter((device) => onlyNics || device.class !== "nic");
  const freeNics = leasable.filter((device) => !main.includes(device) && scene.isFree(device));
  const held = main.filter((device) => device.leases.length > 0);
  const free = main.filter((device) => scene.isFree(device));
  const kept = main.filter((device) => !device.leases.length && scene.keptFor(device)).length;
  const out = main.length - held.length - free.length - kept;
  const load = meanLoad(
    held.map(({ id, readings }) => ({
      expected: scene.expectsLoad(id),
      load: readings.utilisation ?? readings["card-utilisation"],
    })),
  );
  const idle = status.leases.filter((lease) => lease.idle).length;
  /** @type {(name: string, value: string, ...notes: (string | false | null)[]) => Shape} */
  const cell = (name, value, ...notes) => {
    const note = notes.filter(Boolean).join("; ");
    return h("div", { key: name }, h("dt", {}, name), h("dd", {}, h("b", {}, value), " ", note));
  };
  return h(
    "dl.figures",
    { key: "figures" },
    cell(
      "Held",
      `${held.length} of ${main.length}`,
      counted(granted, "lease"),
      booked > 0 && counted(booked, "booking"),
    ),
    cell(
      "Free",
      String(free.length),
      main.some((device) => device.class !== main[0].class) && byClass(free),
      kept > 0 && `${kept} kept for waiters`,
      out > 0 && `${out} out of use`,
      freeNics.length > 0 && `${counted(freeNics.length, "free NIC")} not counted`,
    ),
    cell(
      "Use of held devices",
      load.text,
      load.unmeasured > 0 && `${load.unmeasured} not measured`,
      idle > 0 && counted(idle, "idle lease"),
    ),
    cell(
      "Waiting",
      figure(waiting + backlog.waiting),
      oldest && `the longest for ${scene.since(oldest)}`,
      backlog.held > 0 && `${counted(backlog.held, "more job")} held`,
    ),
  );
}
