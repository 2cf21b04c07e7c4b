// The host's totals, its budgets and its quotas.

import { byId, html, show, small, table } from "./dom.js";
import { firstItems, firstOf, narrowed } from "./lists.js";
import { meter, plot, share, toneOf } from "./plots.js";
import { count, plural, printable, size, sum } from "./text.js";

const FIRST_QUOTAS = 25;

export const totalSamples = (status) => [
  ["rdma", status.working_rdma_connections],
  ["tcp", status.tcp_connections],
  ["queue_memory", status.queue_memory.used_bytes],
  ["pool", status.pool.used_bytes],
];

const tile = (title, tone, figure, caption, chart, gauge) =>
  html("article", `card tile ${tone}`, html("h3", "", title), html("strong", "", figure), small(caption), gauge, chart);

const freeOf = (used, limit, format) => `${format(Math.max(0, limit - used))} free of ${format(limit)}`;

export function showTotals(status) {
  const budget = (title, key) => {
    const { used_bytes: used, limit_bytes: limit } = status[key];
    const fraction = share(used, limit);
    return tile(title, toneOf(fraction), size(used), freeOf(used, limit, size), plot(key, size), meter(fraction));
  };
  const { working_rdma_connections: rdma, tcp_connections: tcp } = status;
  const { interrupted, shrunken, elastic } = status.shortfalls;
  const smaller = [shrunken && `${count(shrunken)} shrunken`, elastic && `${count(elastic)} elastic`].filter(Boolean);
  const caption = [
    smaller.join(", ") || plural(status.devices, "device"),
    interrupted && html("b", "toned", ` · ${count(interrupted)} interrupted`),
  ];
  const fallbacks = `${plural(sum(Object.values(status.fallbacks)), "fallback")} since rdmad started`;
  show(
    "totals",
    tile("Working on RDMA", interrupted ? "bad" : "good", count(rdma), caption, plot("rdma", count)),
    tile("On TCP", tcp ? "warn" : "good", count(tcp), fallbacks, plot("tcp", count)),
    budget("Queue memory", "queue_memory"),
    budget("Pool", "pool"),
  );
}

export function showQuotas(quotas, search) {
  const use = (used, limit, format) =>
    limit == null ? format(used) : [format(used), small(freeOf(used, limit, format)), meter(share(used, limit))];
  const failure = ({ error }) => error && html("small", "toned bad", `rdma.max is not set: ${printable(error)}`);
  const columns = [
    ["Subject", "text", (quota) => [html("span", "name", printable(quota.subject)), failure(quota)]],
    ["Connections", "", (quota) => use(quota.connections, quota.max_connections, count)],
    ["Memory", "", (quota) => use(quota.used_bytes, quota.limit_bytes, size)],
  ];
  const ranked = quotas.toSorted((a, b) => Boolean(b.error) - Boolean(a.error) || b.used_bytes - a.used_bytes);
  const found = firstItems("quotas", FIRST_QUOTAS, narrowed(ranked, search, (quota) => [quota.subject, quota.job]));
  byId("quotas").parentNode.hidden = !found.total;
  show("quotas", table(columns, found.items, (quota) => quota.subject), firstOf("quotas", found, "largest"));
  return found.total;
}
