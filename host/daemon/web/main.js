// Puts the page together, and answers the reader's clicks.

import { attention, concerns } from "./attention.js";
import { bookings } from "./bookings.js";
import { details } from "./details.js";
import { devices } from "./devices.js";
import { h, patch } from "./dom.js";
import { events } from "./events.js";
import { Feed } from "./feed.js";
import { goToDevice, leaveDevice, openDevice } from "./place.js";
import { Scene } from "./scene.js";
import { figures, marks } from "./summary.js";
import { leases, plugins, queues } from "./tables.js";
import { timeline } from "./timeline.js";
import { topology } from "./topology.js";
import { usage } from "./usage.js";
import { waiters } from "./waiters.js";
import { clock, duration } from "./words.js";

/** Older than this, a copy is not called live, whatever the reason. */
const STALE = 7000;
/** The daemon is searched once the reader has stopped typing for this long. */
const TYPING_PAUSE = 250;

const find = (/** @type {string} */ it) => /** @type {HTMLElement} */ (document.querySelector(it));
const dialog = /** @type {HTMLDialogElement} */ (find("dialog"));
const feed = new Feed(show);

/** @type {Scene | undefined} */
let scene;
/** The lease that is singled out. @type {number | undefined} */
let chosen;
/** The device whose dialog was opened last, for as long as the address names it. */
let opened = "";
let typing = 0;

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
      timeline(scene),
      bookings(scene),
      leases(scene),
      waiters(scene, feed),
      queues(scene),
      usage(scene, feed),
      h("div.pair", { key: "records" }, events(scene, feed), plugins(scene)),
      h("footer", {}, `Hostler ${scene.status.version}. This page changes nothing.`),
    ]);
    showDialog(scene);
    const urgent = wrong.filter((concern) => concern.tone !== "quiet").length;
    const prefix = feed.trouble ? "(lost) " : urgent ? `(${urgent}) ` : "";
    document.title = `${prefix}${feed.copy.overview.node} · Hostler`;
  }
  showAge();
}

/** The address says which device is open. @param {Scene} scene */
function showDialog(scene) {
  const id = openDevice();
  feed.eventsOfDevice.choice = scene.devices.has(id) ? id : "";
  // Once the dialog is closed, the address takes a moment to follow.
  const isNew = id !== opened;
  opened = id;
  if (!id) return dialog.close();
  patch(dialog, details(scene, feed, id, loss()));
  if (dialog.open || !isNew) return;
  dialog.showModal();
  dialog.scrollTop = 0;
}

/** Shows what the reader has chosen at once, and again when the daemon has answered. */
function choose() {
  show();
  feed.lookUp();
}

/** @param {string} text */
function search(text) {
  feed.typed = text;
  feed.search.choice = text.trim();
}

function loss() {
  if (!feed.trouble) return "";
  if (!feed.copy) return `No answer from the daemon: ${feed.trouble}.`;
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
  const ticking = old && h("span", { "aria-hidden": "true" }, ` It is ${old}.`);
  const next = feed.paused ? " The page is paused; press Resume to try again." : " Trying again.";
  patch(find("#lost"), feed.trouble && h("p", {}, loss(), ticking, next));
  document.body.classList.toggle("lost", Boolean(feed.trouble));
}

/** @param {number | undefined} age */
function standing(age) {
  if (feed.trouble) return [feed.paused ? "lost and paused" : "lost", "bad"];
  if (feed.paused) return ["paused", "warn"];
  if (age === undefined) return ["connecting", "quiet"];
  return age > STALE ? ["waiting", "warn"] : ["live", "good"];
}

document.addEventListener("click", (event) => {
  const { target } = event;
  if (!(target instanceof Element)) return;
  const pressed = target.closest(
    "[data-lease], [data-device], [data-events], [data-waiter], [data-pause], [data-close]",
  );
  const [lease, device, kind, waiter] = ["lease", "device", "events", "waiter"].map((name) =>
    pressed?.getAttribute(`data-${name}`),
  );
  if (lease) {
    chosen = chosen === Number(lease) ? undefined : Number(lease);
  } else if (device) {
    // A drag that selects text in a tile also ends with a click.
    if (pressed?.matches("article") && !getSelection()?.isCollapsed) return;
    // With one of these keys, the browser opens a link elsewhere.
    if (pressed?.matches("a") && (event.ctrlKey || event.metaKey || event.shiftKey)) return;
    event.preventDefault();
    goToDevice(device);
  } else if (kind) {
    feed.eventsOfKind.choice = kind;
  } else if (waiter) {
    search(waiter);
  } else if (pressed?.hasAttribute("data-pause")) {
    feed.paused = !feed.paused;
    feed.resume();
  } else {
    if (pressed || target === dialog) dialog.close();
    return;
  }
  choose();
});

addEventListener("popstate", choose);

// The browser closes the dialog by itself on Escape, and on a phone's Back gesture.
dialog.addEventListener("close", () => {
  if (!dialog.open && openDevice()) leaveDevice();
});

document.addEventListener("change", ({ target }) => {
  if (!(target instanceof HTMLSelectElement)) return;
  feed.eventsOfKind.choice = target.value;
  choose();
});

document.addEventListener("input", ({ target }) => {
  if (!(target instanceof HTMLInputElement)) return;
  search(target.value);
  show();
  clearTimeout(typing);
  typing = setTimeout(choose, TYPING_PAUSE);
});

document.addEventListener("keydown", ({ key }) => {
  if (key !== "Escape" || dialog.open) return;
  chosen = undefined;
  show();
});

setInterval(showAge, 1000);
showAge();
feed.resume();
