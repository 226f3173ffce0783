// Shows the page that the address names. A new page is a module, and a line in `PAGES`.

import * as api from "./api.js";
import { empty, failure, fill, h, part } from "./dom.js";
import { heldPage } from "./held.js";
import { historyPage } from "./history.js";
import { routesPage } from "./routes.js";
import { writePage } from "./write.js";

/**
 * @typedef {object} Context
 * @property {string} id What follows the page's name in the address.
 * @property {URLSearchParams} query
 * @property {api.Route[]} routes
 * @property {() => Promise<void>} reload
 *
 * @typedef {object} Page
 * @property {string} name
 * @property {string} title
 * @property {string} [under] The tab of a page that has none of its own.
 * @property {(context: Context) => Promise<import("./dom.js").Child[]>} render
 */

/** @type {Page[]} */
const PAGES = [
  { name: "held", title: "Held writes", render: heldPage },
  { name: "write", title: "Write", under: "held", render: writePage },
  { name: "routes", title: "Routes", render: routesPage },
  { name: "history", title: "History", render: historyPage },
];

let latest = 0;

async function show() {
  const turn = ++latest;
  const [path, query] = location.hash.replace(/^#\/?/, "").split("?");
  const [name, id = ""] = (path || "held").split("/");
  const page = PAGES.find((page) => page.name === name);
  const main = part("main");
  fill(part("nav"), ...tabs(page?.under ?? name));
  main.ariaBusy = "true";

  const render = async () => {
    if (!page) return [empty("No such page", "Choose one of the pages above.")];
    const { namespace, routes } = await api.routes();
    part("#service").textContent = namespace === "idemproxy" ? "" : namespace;
    document.title = `${page.title} · ${namespace}`;
    return page.render({ id, query: new URLSearchParams(query), routes, reload: show });
  };
  const content = await render().catch((error) => [failure(error, show)]);
  if (turn !== latest) return;
  fill(main, ...content);
  main.ariaBusy = "false";
  main.focus({ preventScroll: true });
}

/** @param {string} current */
function tabs(current) {
  return PAGES.filter((page) => !page.under).map(({ name, title }) => {
    const tab = h("a", { href: `#/${name}`, ariaCurrent: name === current ? "page" : null }, title);
    // A link to where we are changes no address, and should still bring the page up to date.
    tab.onclick = () => {
      if (tab.hash === location.hash) show();
    };
    return tab;
  });
}

addEventListener("hashchange", () => {
  // A question about one page's writes must not be answered over another's.
  for (const dialog of document.querySelectorAll("dialog")) dialog.close();
  fill(part("#notice"));
  scrollTo(0, 0);
  show();
});
show();
