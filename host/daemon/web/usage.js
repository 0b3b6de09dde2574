// Who held and used how much in the last week.

import { bar, sum } from "./chart.js";
import { h } from "./dom.js";
import { table } from "./table.js";
import { clock, figure, percent } from "./words.js";

/**
 * @import { Feed } from "./feed.js"
 * @import { Scene } from "./scene.js"
 */

/** @param {number} count */
function hours(count) {
  return count > 0 && count < 0.05 ? "under 0.1" : figure(count, 1);
}

/** @param {Scene} scene @param {Feed} feed */
export function usage(scene, feed) {
  const { answer, trouble } = feed.week;
  const all = answer?.rows ?? [];
  const byResource = Map.groupBy(all, (row) => row.resource);
  const rows = all.map(({ name, resource, leases, held_hours, measured_hours, used_hours }) => {
    const total = sum(byResource.get(resource)?.map((row) => row.held_hours) ?? []);
    const measured = used_hours !== null && measured_hours > 0;
    const cells = [
      h("b", {}, name),
      resource,
      h("div.meter", {}, bar([{ ratio: total && held_hours / total }]), hours(held_hours)),
      measured ? hours(used_hours) : "–",
      measured ? percent(used_hours / measured_hours) : "–",
      figure(leases),
    ];
    return { key: `${name} ${resource}`, cells };
  });
  const who = scene.hidesNames ? "Queue" : "User";
  const columns = [who, "Resource", "Hours held", "Hours used", "Utilisation", "Leases"];
  const kept = answer?.complete_since;
  const caveat = trouble
    ? !feed.trouble && `The daemon did not give the latest figures: ${trouble}.`
    : kept
      ? `Leases that ended by ${clock(kept)} are no longer kept, and are not counted.`
      : false;
  const empty = answer ? "Nobody has held a device." : "Not known yet.";
  return table("Usage", columns, rows, { empty, note: "device-hours in the last 7 days", caveat });
}
