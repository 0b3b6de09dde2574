// An admission plugin in JavaScript: a job may have more than four GPUs only at the weekend.

const MOST_ON_WEEKDAYS = 4;
const SATURDAY = 6;
const MINUTE_MS = 60_000;

// componentize-js finds this object by the interface's name.
export const admission = {
  admit({ wants, devices, starts }) {
    const counted = wants.reduce((sum, want) => sum + want.count, 0);
    if (Math.max(counted, devices.length) <= MOST_ON_WEEKDAYS) {
      return { tag: "accept" };
    }
    if (starts.weekday < SATURDAY) {
      return { tag: "refuse", val: `on weekdays a job may have ${MOST_ON_WEEKDAYS} devices` };
    }
    const minutesLeft = ((8 - starts.weekday) * 24 - starts.hour) * 60 - starts.minute;
    const reason = "a large job may last only as long as is left of the weekend";
    // A u64 is a BigInt.
    const timeLimitMs = BigInt(minutesLeft * MINUTE_MS);
    return { tag: "narrow", val: { reason, timeLimitMs, except: [] } };
  },
};
