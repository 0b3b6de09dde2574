// Figures and lists, as people read them.

/** @import { Device, Drain } from "./api.js" */

/** What a port that hides names sends in place of a text. */
export const HIDDEN = "(hidden)";

/** @param {number | undefined} ratio */
export function percent(ratio) {
  return ratio === undefined ? "–" : `${Math.round(ratio * 100)}%`;
}

/** @param {number} size */
export function bytes(size) {
  const units = ["B", "KiB", "MiB", "GiB", "TiB"];
  const power = Math.min(Math.floor(Math.log2(Math.max(size, 1)) / 10), units.length - 1);
  return `${figure(size / 1024 ** power, 1)} ${units[power]}`;
}

/** @param {number} value */
export function figure(value, decimals = 2) {
  return value.toLocaleString("en", { maximumFractionDigits: decimals });
}

/** @param {number} ms */
export function duration(ms) {
  const seconds = Math.max(0, Math.floor(ms / 1000));
  const [minutes, hours, days] = [60, 3600, 86400].map((unit) => Math.floor(seconds / unit));
  if (days) return hours % 24 ? `${days}d ${hours % 24}h` : `${days}d`;
  if (hours) return minutes % 60 ? `${hours}h ${minutes % 60}m` : `${hours}h`;
  return minutes ? `${minutes}m` : `${seconds}s`;
}

/**
 * In the reader's time zone, with the day unless that is today.
 * @param {string | number} time
 * @param {"short" | "medium"} timeStyle A short time has no seconds.
 */
export function clock(time, timeStyle = "medium") {
  const date = new Date(time);
  const today = date.toDateString() === new Date().toDateString();
  const day = today ? "" : `${date.toLocaleDateString([], { month: "short", day: "numeric" })} `;
  return day + date.toLocaleTimeString([], { hourCycle: "h23", timeStyle });
}

/**
 * Like `Fri, Jan 1, 09:00 GMT+1`. The zone tells apart the two times that a clock change makes equal.
 * @param {string | number} time
 */
export function moment(time) {
  const date = new Date(time);
  return date.toLocaleString([], {
    year: date.getFullYear() === new Date().getFullYear() ? undefined : "numeric",
    month: "short",
    day: "numeric",
    weekday: "short",
    hourCycle: "h23",
    hour: "2-digit",
    minute: "2-digit",
    timeZoneName: "short",
  });
}

/** @param {number} count @param {string} noun */
export function counted(count, noun) {
  return `${figure(count)} ${noun}${count === 1 ? "" : "s"}`;
}

/** Like `gpu 0–3, 6; nic 1`. @param {Device[]} devices */
export function names(devices) {
  const kinds = Map.groupBy(devices, (device) => device.label.replace(/\d+$/, ""));
  const ranges = (/** @type {Device[]} */ kind) => {
    const all = new Set(kind.map((device) => device.index));
    const firsts = [...all].filter((index) => !all.has(index - 1)).sort((a, b) => a - b);
    return firsts.map((first) => {
      let last = first;
      while (all.has(last + 1)) last++;
      return last === first ? first : `${first}${last === first + 1 ? ", " : "–"}${last}`;
    });
  };
  return [...kinds].map(([prefix, kind]) => prefix + ranges(kind).join(", ")).join("; ");
}

/** As the daemon's notes say it. A pod has no user. @param {import("./api.js").Lease} lease */
export function holder(lease) {
  return (lease.workload?.front_end === "kubernetes" && workload(lease)) || lease.user;
}

/** A lease's state, unless it is simply active. @param {import("./api.js").Lease} lease */
export function standing({ state, outcome }) {
  if (outcome === "preempted" || outcome === "lapsed") return outcome;
  return state === "active" ? "" : state;
}

/** @param {{ job_name: string | null }} leaseOrBacklog */
export function jobName({ job_name: name }) {
  return name === HIDDEN ? null : name;
}

/** For where there is no room for its holder. @param {import("./api.js").Lease} lease */
export function podOrUser(lease) {
  return lease.workload?.pod ?? lease.user;
}

/** @param {import("./api.js").Lease} lease */
export function workload({ workload: it }) {
  return it && [it.namespace, it.pod, it.application, it.container].filter(Boolean).join("/");
}

/** @param {Pick<Drain, "user" | "note">} drain */
export function by(drain) {
  return `by ${drain.user}${drain.note ? `: ${drain.note}` : ""}`;
}

/** For a picture, which cannot wrap. @param {string} text @param {number} most */
export function cut(text, most) {
  const letters = [...text];
  return letters.length > most ? `${letters.slice(0, most - 1).join("")}…` : text;
}
