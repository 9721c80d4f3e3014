/** The explorer in a page that `Report.save` wrote. The report and Graphviz are in the page itself. */

import { Viewer } from "../viewer";

const embedded = (id: string) => document.getElementById(id)?.textContent ?? "";
const main = document.querySelector("main");

if (main) {
  const viewer = new Viewer(main, { fills: true, layoutWorkerSource: async () => embedded("layout") });
  void viewer.show({ packed: embedded("report") });
}
