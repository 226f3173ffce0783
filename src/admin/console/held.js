// The held writes. The list changes only when asked to, so that no row moves under a finger.

import * as api from "./api.js";
import { box, button, empty, failure, fill, h, heading, note, part, small } from "./dom.js";
import { actions } from "./settle.js";
import * as words from "./words.js";

/** @typedef {import("./api.js").Write} Write */

const BATCH = 500;
const TYPING_MS = 200;
const SOON_SECONDS = 3600;
const PERIODS = { "": "Any time", "10m": "Last 10 minutes", "1h": "Last hour", "24h": "Last day" };

/** @param {import("./main.js").Context} context */
export async function heldPage({ query, routes }) {
  const search = h("input", { type: "search", className: "grow", ariaLabel: "Search" });
  search.placeholder = "Search notes, or paste a key or id";
  const labels = Object.fromEntries(routes.map(({ route }) => [route, route]));
  const route = select("Route", { "": "All routes", ...labels }, query.get("route"));
  const since = select("Held since", PERIODS, query.get("since"));
  const results = box("");
  let [latest, timer] = [0, 0];

  async function load(limit = BATCH) {
    const turn = ++latest;
    const filter = { route: route.value, since: since.value };
    const text = search.value.trim();
    results.ariaBusy = "true";
    const content = await find(filter, text, limit).then(
      ({ writes, hasMore }) =>
        writes.length > 0
          ? list(writes, reload, hasMore && button("Show more", () => load(limit + BATCH)))
          : nothing(Boolean(text || filter.route || filter.since)),
      (error) => failure(error, reload),
    );
    if (turn !== latest) return;
    fill(results, content);
    results.ariaBusy = "false";
  }

  async function reload() {
    await load();
    part("main").focus({ preventScroll: true });
  }

  function refilter() {
    if (!results.isConnected) return;
    // The search may be a client's key, which has no place in the browser's history.
    sessionStorage.setItem("search", search.value);
    const filter = Object.entries({ route: route.value, since: since.value });
    const kept = new URLSearchParams(filter.filter(([, value]) => value));
    history.replaceState({ searched: true }, "", `#/held?${kept}`);
    load();
  }

  search.value = (history.state?.searched && sessionStorage.getItem("search")) || "";
  search.oninput = () => {
    clearTimeout(timer);
    timer = setTimeout(refilter, TYPING_MS);
  };
  route.onchange = refilter;
  since.onchange = refilter;
  await load();
  return [
    heading(
      "Held writes",
      "These requests were sent to your API, and nobody knows whether they ran. " +
        "Their retries are refused, so that nothing runs twice. " +
        "Find each one in your API's own data, then say what happened.",
    ),
    box("row", search, route, since, button("Refresh", refilter)),
    results,
  ];
}

/** @param {string} ariaLabel @param {Record<string, string>} choices @param {string | null} chosen */
function select(ariaLabel, choices, chosen) {
  // A link may name a choice that is not offered, such as a route that has been removed.
  const all = Object.entries(
    chosen ? { ...choices, [chosen]: choices[chosen] ?? chosen } : choices,
  );
  const options = all.map(([value, label]) => new Option(label, value, false, value === chosen));
  return h("select", { ariaLabel }, ...options);
}

/** Takes `text` for an id, or else for both a key and part of a note. @param {api.Query} filter @param {string} text @param {number} limit */
async function find(filter, text, limit) {
  if (!text) return collect(filter, limit);
  const write = /^[0-9a-f]{32}$/.test(text) && (await api.write(text));
  if (write && write.state === "unknown") return { writes: [write], hasMore: false };
  const keyed = await collect({ ...filter, key: text }, limit);
  const noted = await collect({ ...filter, note: text }, limit);
  const writes = new Map([...keyed.writes, ...noted.writes].map((write) => [write.id, write]));
  return { writes: [...writes.values()], hasMore: keyed.hasMore || noted.hasMore };
}

/** @param {api.Query} query @param {number} limit */
async function collect(query, limit) {
  /** A scan may meet a record twice. @type {Map<string, Write>} */
  const writes = new Map();
  let cursor = "";
  do {
    const { records, next } = await api.held({ ...query, cursor });
    for (const write of records) writes.set(write.id, write);
    cursor = next ?? "";
  } while (cursor && writes.size < limit);
  return { writes: [...writes.values()], hasMore: Boolean(cursor) };
}

/** @param {boolean} isFiltered */
function nothing(isFiltered) {
  const past = h("a", { href: "#/history" }, "history");
  return isFiltered
    ? empty("No held write matches", "It may have been settled already: see the ", past, ".")
    : empty("Nothing is held", "No write is waiting for you. Earlier ones are in the ", past, ".");
}

/** @param {Write[]} writes @param {() => unknown} reload @param {HTMLElement | false} more */
function list(writes, reload, more) {
  const rows = writes.map((write) => {
    const ariaLabel = `Select ${words.request(write)} ${Object.values(write.note).join(" ")}`;
    return { write, tick: h("input", { type: "checkbox", ariaLabel, onchange: update }) };
  });
  const chosen = () => rows.filter(({ tick }) => tick.checked).map(({ write }) => write);
  const all = h("input", { type: "checkbox", name: "all" });
  const { lookUp, ran, didNotRun } = actions(chosen, reload);
  const total = h("strong", { className: "grow" });
  const bar = box("card row bar", total, lookUp, ran, didNotRun);
  const summary = `${more ? "the first " : ""}${words.count(rows.length, "held write")}`;
  const top = h("label", { className: "check all" }, all, `Select ${summary}`);
  const items = h("ul", { className: "list writes" }, ...rows.map((it) => row(it.write, it.tick)));

  function update() {
    const number = chosen().length;
    all.checked = number === rows.length;
    all.indeterminate = number > 0 && !all.checked;
    fill(total, `${number} selected`, small("Enter on a checkbox jumps here"));
    lookUp.disabled = !chosen().some((write) => write.has_lookup);
    if (number > 0) top.after(bar);
    else bar.remove();
  }

  all.onchange = () => {
    for (const { tick } of rows) tick.checked = all.checked;
    update();
  };
  const selection = box("selection", top, items, more);
  selection.onkeydown = (event) => {
    if (event.key !== "Enter" || !(event.target instanceof HTMLInputElement)) return;
    event.preventDefault();
    (lookUp.disabled ? ran : lookUp).focus();
  };
  return selection;
}

/** @param {Write} write @param {HTMLElement} tick */
function row(write, tick) {
  /** @param {string} text */
  const tag = (text) => h("span", { className: "tag" }, text);
  const left = write.expires_in ?? Number.POSITIVE_INFINITY;
  const link = h("a", { className: "request", href: `#/write/${write.id}` }, words.request(write));
  return h(
    "li",
    {},
    h("label", {}, tick),
    box("", link, note(write.note)),
    box(
      "",
      box("", words.cause(write.cause)),
      write.last_lookup && small(words.finding(write.last_lookup.result)),
      write.may_still_run && tag("May still run"),
      write.has_checkpoint && tag("Partly ran"),
    ),
    box(
      "",
      write.held_since && box("", `Held ${words.age(write.held_since)}`),
      Number.isFinite(left) &&
        (left < SOON_SECONDS ? tag : small)(`Expires in ${words.duration(left)}`),
    ),
  );
}
