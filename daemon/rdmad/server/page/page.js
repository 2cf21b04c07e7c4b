// Joins the daemon's answers to the sections of the page.

import { asked, linkTo } from "./address.js";
import { showQuotas, showTotals, totalSamples } from "./budgets.js";
import { showFallbacks, showShortfalls } from "./connections.js";
import { deviceSamples, showDevices } from "./devices.js";
import { byId, show } from "./dom.js";
import { Feed } from "./feed.js";
import { headline, showFindings } from "./findings.js";
import { showHolders } from "./holders.js";
import { showIncidents, showJobs } from "./jobs.js";
import { limitOf, MAX_ITEMS, showMore } from "./lists.js";
import { madSamples, showMads } from "./mads.js";
import { record } from "./plots.js";
import { showStory } from "./story.js";
import { dated, duration, plural, printable, sum } from "./text.js";

const FIRST_ROWS = 25;
const FIRST_JOB_ROWS = 10;
const FIRST_PAST_ROWS = 5;
const NO_FINDINGS = { items: [], total: 0, left_out: [] };
const TYPING_MS = 200;

// A browser on another host may not ask for what names a user.
function ifAllowed(answer) {
  return answer.catch((error) => {
    if (error.response?.status !== 403) throw error;
    return { items: [], total: 0, nowMs: Date.now() };
  });
}

const WHOSE = {
  own: "Only your own jobs are shown, since you are not in the group of the daemon's socket.",
  node: "Jobs and holders are not shown to other hosts. Open this page through ssh -L, or set http.public.",
};

const node = new Feed({
  ask: (get) => ({
    status: get("status"),
    findings: get("findings", { scope: "node", limit: MAX_ITEMS }),
    devices: get("devices", { limit: MAX_ITEMS }),
    mads: ifAllowed(get("mad/subscriptions", { limit: MAX_ITEMS })),
  }),
  onChange: showNode,
  patienceMs: 5000,
});

// Holders and jobs wait for a device that hangs, and the verdict must not wait with them.
const lists = new Feed({
  ask(get) {
    const search = asked().filter ?? "";
    const first = (list, rows, path, state) => ({
      [list]: ifAllowed(get(path, { order: "rank", limit: limitOf(list, rows), search, state })),
    });
    return {
      search,
      ...first("jobs", FIRST_JOB_ROWS, "jobs"),
      ...first("endedJobs", FIRST_PAST_ROWS, "jobs", "ended"),
      ...first("incidents", FIRST_PAST_ROWS, "incidents"),
      ...first("shortfalls", FIRST_ROWS, "shortfalls"),
      ...first("holders", FIRST_ROWS, "holders"),
      ...first("exited", FIRST_PAST_ROWS, "holders", "exited"),
    };
  },
  onChange: showLists,
  patienceMs: 15_000,
  maxPauseMs: 10_000,
});

// Asking for these makes the daemon run its costlier checks, over every holder.
const ofJobs = new Feed({
  ask: (get) => ({ findings: get("findings", { scope: "job", limit: MAX_ITEMS }) }),
  onChange: showLists,
  patienceMs: 15_000,
  minPauseMs: 20_000,
});

const story = new Feed({
  ask(get) {
    const id = asked().job;
    const refused = async (error) => {
      if (!error.response || error.response.status >= 500) throw error;
      return { error: (await error.response.json()).detail };
    };
    return id ? { id, story: get(`jobs/${encodeURIComponent(id)}/story`).catch(refused) } : {};
  },
  onChange: showLists,
  patienceMs: 15_000,
  maxPauseMs: 10_000,
});

const feeds = [node, lists, ofJobs, story];

function showFreshness() {
  const failed = feeds.find((feed) => feed.failure);
  const isReady = node.latest?.status.ready;
  const [pulse, tone] = failed ? ["no answer", "bad"] : isReady ? ["live", "good"] : ["starting", "warn"];
  show("pulse", pulse);
  byId("pulse").className = `state ${tone}`;
  byId("notice").hidden = !failed;
  document.body.classList.toggle("stale", Boolean(node.failure));
  if (!failed) return;
  const { failure, fetchedAtMs } = failed;
  const what = failed === node ? "" : " for jobs, holders and connections";
  const age = fetchedAtMs && ` What you see is from ${dated(fetchedAtMs)}, ${duration(Date.now() - fetchedAtMs)} ago.`;
  show("notice", `rdmad is not answering${what}: ${failure}.${age ?? ""} This page keeps trying.`);
  if (failed === node) document.title = "No answer · rdmad";
}

function showNode() {
  if (!node.failure) {
    const { status, findings, devices, mads } = node.latest;
    record(node.fetchedAtMs, [...totalSamples(status), ...deviceSamples(devices), ...madSamples(mads)]);
    const hostname = printable(status.hostname);
    document.title = `${headline(findings)} · ${hostname}${status.simulated ? " (simulated)" : ""} · rdmad`;
    show("hostname", hostname);
    show("version", `rdmad ${status.version}`);
    byId("simulated").hidden = !status.simulated;
    byId("monitor-only").hidden = !status.monitor_only;
    byId("whose").hidden = !WHOSE[status.shown];
    show("whose", WHOSE[status.shown] ?? "");
    for (const id of ["jobs", "incidents", "shortfalls", "holders", "exited", "quotas", "mads", "fallbacks"]) {
      byId(id).parentElement.classList.toggle("withheld", status.shown === "node");
    }
    showTotals(status);
  }
  showLists();
}

let wantedSection = null;

function showLists() {
  showFreshness();
  const { job } = asked();
  byId("node").hidden = Boolean(job) || !node.latest;
  byId("story").hidden = !job || story.latest?.id !== job;
  if (!byId("story").hidden) showStory(story.latest);
  if (!node.latest) return;
  const { status, findings, mads } = node.latest;
  const { search = "", ...searched } = lists.latest ?? {};
  const ofTheJobs = ofJobs.latest?.findings ?? NO_FINDINGS;
  const hits = [
    showFindings(findings, ofTheJobs, status, search),
    showDevices(node.latest, [...findings.items, ...ofTheJobs.items], search),
    showQuotas(status.quotas, search),
    showMads(mads, search),
    showFallbacks(status, search),
    ...Object.values(searched).map((list) => list.total),
  ];
  show("hits", search && !job && plural(sum(hits), "hit"));
  if (!lists.latest) return;
  showJobs(lists.latest, status);
  showIncidents(lists.latest, status);
  showShortfalls(lists.latest, status);
  showHolders(lists.latest);
  byId(wantedSection)?.scrollIntoView();
  wantedSection = null;
}

function followAddress() {
  const { filter = "", section } = asked();
  if (byId("filter").value.trim() !== filter) byId("filter").value = filter;
  for (const link of document.querySelectorAll("nav a")) link.href = linkTo({ filter, section: link.dataset.section });
  wantedSection = section;
  showLists();
  lists.refresh();
  story.refresh();
}

let typing = null;
byId("filter").addEventListener("input", () => {
  clearTimeout(typing);
  typing = setTimeout(() => {
    // Back leads to the job's page, and not through each letter.
    history[asked().job ? "pushState" : "replaceState"](null, "", linkTo({ filter: byId("filter").value.trim() }));
    followAddress();
  }, TYPING_MS);
});
document.addEventListener("click", ({ target }) => {
  if (target.hash === location.hash) followAddress();
  if (!target.dataset.more) return;
  showMore(target.dataset.more);
  lists.refresh();
});
addEventListener("hashchange", () => {
  if (asked().job) scrollTo(0, 0);
  followAddress();
});
followAddress();
node.refresh();
ofJobs.refresh();
