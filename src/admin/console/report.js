// Which endpoints get duplicates, as observe mode has found.

import * as api from "./api.js";
import { box, empty, h, heading, p, small } from "./dom.js";
import * as words from "./words.js";

const COLUMNS = ["Endpoint", "Writes", "With a key", "Repeats", "Usual gap"];

export async function reportPage() {
  const { seconds, missed, endpoints } = await api.report();
  const intro = heading(
    "Duplicates",
    `What this replica has observed in ${words.duration(seconds)}. A repeat has the key of an ` +
      "earlier write, or is the same caller's same request within ten minutes.",
  );
  if (endpoints.length === 0) {
    const hint = "Start the proxy with --observe, and its writes will be listed here.";
    return [intro, empty("Nothing observed", hint)];
  }
  const head = h("tr", {}, ...COLUMNS.map((name) => h("th", { scope: "col" }, name)));
  const table = h("table", {}, h("thead", {}, head), ...endpoints.map(rows));
  const more = `${words.count(missed, "write")} to further endpoints could not be counted.`;
  return [intro, box("card report", table), ...(missed > 0 ? [box("warning", p(more))] : [])];
}

/** @param {api.Endpoint} it */
function rows(it) {
  const counts = [it.writes, it.keyed, it.repeats].map((count) => count.toLocaleString("en"));
  const cells = [...counts, gap(it.median_gap_ms)].map((text) => h("td", {}, text));
  /** @type {[string, number][]} */
  const facts = [
    ["came while the first ran", it.while_running],
    ["followed a failure", it.after_failure],
    ["had new credentials", it.with_new_credentials],
    ["would be held", it.would_hold],
    ["would still run twice", it.would_run_twice],
    ["ended too early to be compared", it.not_compared],
  ];
  for (const [code, count] of Object.entries(it.would_refuse)) {
    facts.push([`would get ${code}`, count]);
  }
  const found = facts.filter(([, count]) => count > 0).map(([what, count]) => `${count} ${what}`);
  const notes = [it.repeats > 0 && it.advice, found.length > 0 && small(`${found.join("; ")}.`)];
  return h(
    "tbody",
    {},
    h("tr", {}, h("th", { scope: "row" }, it.endpoint), ...cells),
    notes.some(Boolean) &&
      h("tr", {}, h("td", { className: "advice", colSpan: COLUMNS.length }, ...notes)),
  );
}

/** @param {number | null} millis */
function gap(millis) {
  if (millis === null) return "–";
  return millis < 1000 ? `${millis} ms` : `${millis / 1000} s`;
}
