// Asks the daemon for a set of answers, again and again.

const POLL_MS = 2000;
// Answers that take the daemon long are asked for less often, within a feed's `maxPauseMs`.
const PAUSE_FOR_EACH_MS_TAKEN = 10;

async function get(path, query, patienceMs) {
  const given = new URLSearchParams(Object.entries(query).filter(([, value]) => value));
  const response = await fetch(`v1/${path}?${given}`, { cache: "no-store", signal: AbortSignal.timeout(patienceMs) });
  if (!response.ok) throw Object.assign(new Error(`it gave status ${response.status}`), { response });
  // The daemon's clock, since the browser's may differ from the one that stamped the times.
  return { ...(await response.json()), nowMs: Date.parse(response.headers.get("Date")) || Date.now() };
}

export class Feed {
  latest = null;
  fetchedAtMs = null;
  failure = null;
  #timer = null;
  #isBusy = false;
  #isWantedAgain = false;

  /** `ask` takes a function like `get`, and gives an object of answers or of promises for them. */
  constructor({ ask, onChange, patienceMs, minPauseMs = POLL_MS, maxPauseMs = minPauseMs }) {
    Object.assign(this, { ask, onChange, patienceMs, minPauseMs, maxPauseMs });
    document.addEventListener("visibilitychange", () => document.hidden || this.refresh());
  }

  async #fetch() {
    const asked = Object.entries(this.ask((path, query = {}) => get(path, query, this.patienceMs)));
    try {
      this.latest = Object.fromEntries(await Promise.all(asked.map(async ([name, answer]) => [name, await answer])));
      this.fetchedAtMs = Date.now();
      this.failure = null;
    } catch (error) {
      const causes = { TimeoutError: `no reply within ${this.patienceMs / 1000} s`, TypeError: "it cannot be reached" };
      this.failure = causes[error.name] ?? error.message;
    }
  }

  /** One round is under way at a time, so that a late answer never replaces a newer one. */
  async refresh() {
    this.#isWantedAgain = this.#isBusy;
    if (this.#isBusy) return;
    clearTimeout(this.#timer);
    this.#isBusy = true;
    const startedMs = performance.now();
    await this.#fetch();
    this.#isBusy = false;
    const restMs = Math.max(this.minPauseMs, PAUSE_FOR_EACH_MS_TAKEN * (performance.now() - startedMs));
    const pauseMs = this.#isWantedAgain ? 0 : this.failure ? POLL_MS : Math.min(this.maxPauseMs, restMs);
    // A forgotten tab should cost the host nothing.
    this.#timer = setTimeout(() => document.hidden || this.refresh(), pauseMs);
    this.onChange();
  }
}
