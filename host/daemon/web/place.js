// Keeps the open device in the page's address. Back then closes its dialog, and a link opens it.

const PREFIX = "#device=";

/** @param {string} id */
export function deviceAddress(id) {
  return PREFIX + encodeURIComponent(id);
}

/** The id of the device in the address, or else "". */
export function openDevice() {
  return new URLSearchParams(location.hash.slice(1)).get("device") ?? "";
}

/** @param {string} id */
export function goToDevice(id) {
  history.pushState({ fromPage: true }, "", deviceAddress(id));
}

/** Returns to the page's own address. A `popstate` event follows. */
export function leaveDevice() {
  if (history.state?.fromPage) return history.back();
  // The reader came by a link, so going back would leave the site.
  history.replaceState(null, "", location.pathname + location.search);
  dispatchEvent(new PopStateEvent("popstate"));
}
