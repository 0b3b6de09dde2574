// Puts the page together, and answers the reader's clicks.

import { details } from "./details.js";
import { devices } from "./devices.js";
import { h, patch } from "./dom.js";
import { Feed } from "./feed.js";
import { Scene } from "./scene.js";
import { attention, concerns, figures, marks } from "./summary.js";
import { events, leases, plugins, queues, waiters } from "./tables.js";
import { topology } from "./topology.js";
import { clock, duration } from "./words.js";

/** Older than this, a copy is not called live, whatever the reason. */
const STALE = 7000;

const find = (/** @type {string} */ it) => /** @type {HTMLElement} */ (document.querySelector(it));
const dialog = /** @type {HTMLDialogElement} */ (find("dialog"));
const feed = new Feed(show);

/** @type {Scene | undefined} */
let scene;
/** The lease that is singled out. @type {number | undefined} */
let chosen;
/** The device in the dialog. */
let opened = "";

function show() {
  if (feed.copy) {
    // The daemon was upgraded, and has a page to match.
    if (scene && scene.status.version !== feed.copy.overview.status.version) location.reload();
    scene = new Scene(feed.copy, chosen);
    const wrong = concerns(scene);
    patch(find("main"), [
      figures(scene),
      attention(wrong),
      h("div.pair.hardware", { key: "hardware" }, devices(scene), topology(scene)),
      leases(scene),
      waiters(scene),
      queues(scene),
      h("div.pair", { key: "records" }, events(scene), plugins(scene)),
      h("footer", {}, `Hostler ${scene.status.version}. This page changes nothing.`),
    ]);
    if (dialog.open) patch(dialog, [h("p.stale", {}, loss()), details(scene, opened)]);
    const urgent = wrong.filter((concern) => concern.tone !== "quiet").length;
    const prefix = feed.trouble ? "(lost) " : urgent ? `(${urgent}) ` : "";
    document.title = `${prefix}${feed.copy.overview.node} · Hostler`;
  }
  showAge();
}

function loss() {
  if (!feed.trouble) return "";
  if (!feed.copy) return `No answer from the daemon: ${feed.trouble}. Trying again.`;
  return `Lost the daemon: ${feed.trouble}. This is the node at ${clock(feed.copy.taken)}.`;
}

function showAge() {
  const age = feed.copy && Date.now() - feed.copy.taken;
  const [word, tone] = standing(age);
  const old = age !== undefined && word !== "live" && `${duration(age)} old`;
  patch(find("#top"), [
    h("h1", {}, h("span", {}, "Hostler "), feed.copy?.overview.node),
    scene && marks(scene),
    h(
      "div.link",
      {},
      h("span", { id: "standing", class: tone }, word, old && `, ${old}`),
      h("button.control", { "data-pause": true }, feed.paused ? "Resume" : "Pause"),
    ),
  ]);
  // A screen reader should hear of a loss once, and not at every tick.
  const ticking = old && h("span", { "aria-hidden": "true" }, ` It is ${old}. Trying again.`);
  patch(find("#lost"), feed.trouble && h("p", {}, loss(), ticking));
  document.body.classList.toggle("lost", Boolean(feed.trouble));
}

/** @param {number | undefined} age */
function standing(age) {
  if (feed.trouble) return ["lost", "bad"];
  if (feed.paused) return ["paused", "warn"];
  if (age === undefined) return ["connecting", "quiet"];
  return age > STALE ? ["waiting", "warn"] : ["live", "good"];
}

document.addEventListener("click", ({ target }) => {
  if (!(target instanceof Element)) return;
  const pressed = target.closest("[data-lease], [data-device], [data-pause], [data-close]");
  const [lease, device] = ["data-lease", "data-device"].map((name) => pressed?.getAttribute(name));
  if (lease) {
    chosen = chosen === Number(lease) ? undefined : Number(lease);
  } else if (device && scene) {
    // A drag that selects text in a tile also ends with a click.
    if (pressed?.matches("article") && !getSelection()?.isCollapsed) return;
    opened = device;
    patch(dialog, details(scene, opened));
    dialog.showModal();
  } else if (pressed?.hasAttribute("data-pause")) {
    feed.paused = !feed.paused;
    feed.resume();
  } else if (pressed || target === dialog) {
    dialog.close();
  }
  show();
});

document.addEventListener("change", ({ target }) => {
  if (!(target instanceof HTMLSelectElement)) return;
  feed.eventKind = target.value;
  feed.refresh();
});

document.addEventListener("keydown", ({ key }) => {
  if (key !== "Escape" || dialog.open) return;
  chosen = undefined;
  show();
});

setInterval(showAge, 1000);
showAge();
feed.resume();
