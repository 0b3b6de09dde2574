// The bookings and the scheduled maintenance, with their exact times.

import { h } from "./dom.js";
import { endOf, isFirm } from "./periods.js";
import { badge } from "./scene.js";
import { aside, table } from "./table.js";
import { by, duration, figure, holder, jobName, moment, names, percent } from "./words.js";

/**
 * @import { Booked, Lease, MaintenanceWindow } from "./api.js"
 * @import { Scene } from "./scene.js"
 */

const COLUMNS = ["What", "Devices", "From", "Until", "In the way"];
/** How many of the leases in the way are named. */
const NAMED = 8;

/** Nothing, unless something is booked or scheduled. @param {Scene} scene */
export function bookings(scene) {
  const window = scene.status.scheduled_maintenance;
  const rows = [
    ...scene.bookings.map((lease) => booking(scene, lease)),
    ...(window ? [maintenance(scene, window)] : []),
  ];
  if (!rows.length) return null;
  const [listed, total] = [scene.bookings.length, scene.copy.overview.booked];
  const note = total > listed && `the next ${listed} of ${figure(total)}`;
  rows.sort((a, b) => a.start - b.start);
  return table("Bookings", COLUMNS, rows, { empty: "Nothing is booked.", note });
}

/** @param {Scene} scene @param {Booked} lease */
function booking(scene, lease) {
  const { start, devices, shares, in_the_way: inTheWay } = lease.booking;
  const [share] = Object.values(shares);
  const listed = devices.flatMap((id) => scene.devices.get(id) ?? []);
  const isLate = Date.parse(start) <= scene.now;
  const cells = [
    [
      h("div.holders", {}, scene.tag(lease), isLate && badge({ word: "late", tone: "warn" })),
      aside(jobName(lease)),
    ],
    [
      share !== undefined && `${percent(share)} of `,
      names(listed),
      aside(listed.length < devices.length && `${devices.length - listed.length} not listed`),
    ],
    ...times(scene, lease.booking),
    obstacles(inTheWay.flatMap((id) => scene.leases.get(id) ?? [])),
  ];
  return { key: lease.id, start: Date.parse(start), cells };
}

/** @param {Scene} scene @param {MaintenanceWindow} window */
function maintenance(scene, window) {
  const start = Date.parse(window.start);
  const cells = [
    [badge({ word: "maintenance", tone: "warn" }), aside(!scene.hidesNames && by(window))],
    "all",
    ...times(scene, window),
    obstacles(scene.holding.filter((it) => isFirm(it) && endOf(it.ends) > start)),
  ];
  return { key: "maintenance", start, cells };
}

/** @param {Scene} scene @param {{ start: string, end: string | null }} period */
function times(scene, { start, end }) {
  const time = (/** @type {string} */ it) => h("time", { datetime: it }, moment(it));
  const isAhead = Date.parse(start) > scene.now;
  return [
    [time(start), aside(isAhead ? `in ${scene.until(start)}` : `${scene.since(start)} ago`)],
    end
      ? [time(end), aside(`after ${duration(Date.parse(end) - Date.parse(start))}`)]
      : "an admin ends it",
  ];
}

/** @param {Lease[]} leases */
function obstacles(leases) {
  const named = leases.slice(0, NAMED).map((lease) => `lease ${lease.id} (${holder(lease)})`);
  return named.join(", ") + (leases.length > NAMED ? ` and ${leases.length - NAMED} more` : "");
}
