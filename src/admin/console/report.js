// Which endpoints get duplicates, as observe mode has found.

import * as api from "./api.js";
import { box, empty, h, heading, p } from "./dom.js";
import * as words from "./words.js";

export async function reportPage() {
  const { seconds, endpoints } = await api.report();
  const period = words.duration(seconds);
  const intro = heading("Duplicates", `What this replica has observed, over ${period}.`);
  if (endpoints.length === 0) {
    const hint = "Start the proxy with --observe, and its writes will be listed here.";
    return [intro, empty("Nothing observed", hint)];
  }
  return [intro, ...endpoints.map(card)];
}

/** @param {api.Endpoint} it */
function card(it) {
  const refused = Object.values(it.would_refuse).reduce((sum, count) => sum + count, 0);
  /** @type {[string, number | string][]} */
  const facts = [
    ["Writes", it.writes],
    ["With a key", it.keyed],
    ["Repeats", it.repeats],
    ["Usual gap", it.median_gap_ms === null ? 0 : `${it.median_gap_ms / 1000} s`],
    ["While the first ran", it.while_running],
    ["After a failure", it.after_failure],
    ["Would be refused", refused],
    ["Would be held", it.would_hold],
    ["Would still run twice", it.would_run_twice],
  ];
  const counts = facts
    .filter(([, value]) => value !== 0)
    .map(([name, value]) => box("", h("dt", {}, name), h("dd", {}, value.toLocaleString("en"))));
  return box(
    "card",
    h("h2", {}, it.endpoint),
    h("dl", { className: "counts" }, ...counts),
    p(it.advice),
  );
}
