// What each device is spoken for, and from when until when.

/**
 * @import { Device, Lease } from "./api.js"
 * @import { Scene } from "./scene.js"
 * @typedef {"unavailable" | "preemptible" | "kept" | "held" | "unlimited" | "maintenance" |
 *   "booked" | "contested"} Use
 * @typedef {object} Period
 * @property {Use} use
 * @property {Lease} [lease]
 * @property {number} start
 * @property {number} end Infinite if it has none.
 * @property {number} share Of the device, from 0 to 1.
 */

/** Shares are whole thousandths, so a smaller difference comes from floating point. */
export const ROUNDING = 0.0005;

/** @param {string | null} time */
export function endOf(time) {
  return time ? Date.parse(time) : Number.POSITIVE_INFINITY;
}

/** Whether a lease has devices that it need not give up before its time limit. @param {Lease} lease */
export function isFirm(lease) {
  return lease.within === null && lease.state !== "releasing" && !lease.preemptible;
}

/** In the order in which they are drawn. @param {Scene} scene @param {Device} device */
export function periods(scene, device) {
  const { now, status } = scene;
  const holders = scene.holders(device);
  /** @type {Period[]} */
  const all = [];
  /** @type {(period: Period, inTheWay: Lease[]) => void} */
  const claim = (period, inTheWay) => {
    const end = Math.min(period.end, Math.max(...inTheWay.map((it) => endOf(it.ends))));
    all.push(period);
    if (end > period.start) all.push({ ...period, use: "contested", end, share: 1 });
  };

  if (device.withheld || device.owner || device.occupants.length) {
    all.push({ use: "unavailable", start: now, end: endOf(null), share: 1 });
  }
  for (const lease of status.leases.filter((it) => it.promised.includes(device.id))) {
    const start = Math.max(now, Date.parse(lease.estimated_start ?? "") || now);
    const end = Math.min(start + (lease.time_ms ?? endOf(null)), givesWay(scene, lease));
    all.push({ use: "kept", lease, start: now, end, share: 1 });
  }
  all.push(...holders.map((lease) => held(scene, lease, device)));

  const window = status.scheduled_maintenance;
  // Maintenance that an admin began does not end with a window.
  const since = status.maintenance?.since;
  const begun = since && since !== window?.start ? { start: since, end: null } : null;
  for (const it of [window, begun]) {
    if (!it) continue;
    const times = { start: Date.parse(it.start), end: endOf(it.end) };
    claim({ use: "maintenance", ...times, share: 1 }, holders.filter(isFirm));
  }
  for (const lease of scene.bookingsOf(device)) {
    const { start, end, shares, in_the_way: inTheWay } = lease.booking;
    const times = { start: Date.parse(start), end: Date.parse(end) };
    claim(
      { use: "booked", lease, ...times, share: shares[device.id] ?? 1 },
      holders.filter((it) => inTheWay.includes(it.id)),
    );
  }
  return all;
}

/** @param {Scene} scene @param {Lease} lease @param {Device} device @returns {Period} */
function held(scene, lease, device) {
  const isEnding = lease.state === "releasing";
  const firm = lease.ends || isEnding ? "held" : "unlimited";
  const end = isEnding ? scene.now : Math.min(endOf(lease.ends), givesWay(scene, lease));
  return {
    use: lease.preemptible ? "preemptible" : firm,
    lease,
    start: scene.now,
    // A lease that is over, or overdue, still has the device now.
    end: Math.max(end, scene.now + 1),
    share: lease.shares[device.id] ?? 1,
  };
}

/**
 * When a booking of any of its devices, or the maintenance, is sure to end a preemptible job.
 * @param {Scene} scene @param {Lease} lease
 */
function givesWay(scene, lease) {
  if (!lease.preemptible) return endOf(null);
  const own = [...lease.devices, ...lease.promised];
  const bookings = scene.bookings.filter(({ booking: { devices, shares } }) =>
    devices.some(
      (id) => own.includes(id) && (lease.shares[id] ?? 1) + (shares[id] ?? 1) > 1 + ROUNDING,
    ),
  );
  const starts = bookings.map((it) => Date.parse(it.booking.start));
  return Math.min(...starts, endOf(scene.status.scheduled_maintenance?.start ?? null));
}
