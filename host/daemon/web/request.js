// Asks the daemon, and says in words why that failed.

const PATIENCE = 8000;

class Refusal extends Error {}

/** Routes are relative, so that a proxy may serve the page under any path. @param {string} route */
export async function get(route) {
  const answer = await fetch(route, { cache: "no-store", signal: AbortSignal.timeout(PATIENCE) });
  if (answer.ok) return answer.json();
  const body = await answer.json().catch(() => ({}));
  throw new Refusal(body.error ?? `the answer was HTTP ${answer.status}`);
}

/** @param {unknown} error */
export function explain(error) {
  if (error instanceof Error && error.name === "TimeoutError") {
    return `it has not answered within ${PATIENCE / 1000} seconds`;
  }
  return error instanceof Refusal ? error.message : "it cannot be reached";
}

/**
 * An answer that depends on what the reader has chosen, such as the words of a search. It is only
 * ever given out for the choice that it was fetched for.
 * @template T
 */
export class Lookup {
  /** What the reader has chosen. Nothing is fetched while it is empty. */
  choice = "";
  /** @type {{ choice: string, version: unknown, value?: T, trouble?: string } | undefined} */
  #last;
  #busy = false;
  #load;

  /** @param {(choice: string) => Promise<T>} load */
  constructor(load) {
    this.#load = load;
  }

  get answer() {
    return this.#last?.choice === this.choice ? this.#last.value : undefined;
  }

  /** Why the last attempt failed. */
  get trouble() {
    return this.#last?.choice === this.choice ? this.#last.trouble : undefined;
  }

  /**
   * Fetches the answer, unless it has that of this version. Returns whether it asked.
   * @param {unknown} version
   */
  async update(version) {
    const known = this.answer !== undefined && !this.trouble && this.#last?.version === version;
    if (known || this.#busy || !this.choice) return false;
    this.#busy = true;
    // The reader may choose again while a request is under way.
    for (let choice = ""; this.choice && choice !== this.choice; ) {
      choice = this.choice;
      try {
        this.#last = { choice, version, value: await this.#load(choice) };
      } catch (error) {
        const value = this.#last?.choice === choice ? this.#last.value : undefined;
        this.#last = { choice, version, value, trouble: explain(error) };
      }
    }
    this.#busy = false;
    return true;
  }

  forget() {
    this.#last = undefined;
  }
}
