// The routes, with their counts and the gaps in their protection.

import { box, h, heading, p, small } from "./dom.js";
import * as words from "./words.js";

/** @param {import("./main.js").Context} context */
export async function routesPage({ routes }) {
  return [
    heading(
      "Routes",
      "Requests are counted by this replica alone, since it started. " +
        "Held writes are counted across all replicas.",
    ),
    ...routes.map(card),
  ];
}

/** @param {import("./api.js").Route} route */
function card({ route, mode, held, outcomes, gaps }) {
  const counts = Object.entries(outcomes)
    .filter(([, number]) => number > 0)
    .sort(([, a], [, b]) => b - a)
    .map(([name, number]) =>
      box("", h("dt", {}, words.outcome(name)), h("dd", {}, number.toLocaleString("en"))),
    );
  const href = `#/held?${new URLSearchParams({ route })}`;
  return box(
    "card",
    h("h2", {}, route === "default" ? "Everything else" : route, small(words.mode(mode))),
    counts.length > 0 ? h("dl", { className: "counts" }, ...counts) : p("No requests yet."),
    held > 0 && p(h("a", { href }, words.count(held, "held write"))),
    ...gaps.map(({ cause, count, advice }) =>
      box(
        "warning",
        p(h("strong", {}, `A gap in protection, ${words.count(count, "time")} (${cause})`)),
        p(`${advice[0].toUpperCase()}${advice.slice(1)}.`),
      ),
    ),
  );
}
