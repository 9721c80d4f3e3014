/** Recompiles, grouped by root cause, each with its remedy. */

import { labelOf } from "../document";
import { button, h } from "../dom";
import { groupBy, plural } from "../format";
import { type Model } from "../model";
import { functionName } from "../sheets";
import { type Pane, paragraph } from "./pane";

export function recompilesPane(model: Model): Pane {
  const { report, links } = model;
  const causes = [...groupBy(report.recompiles, (recompile) => recompile.cause)].map(([cause, recompiles]) =>
    h(
      "section",
      "cl-section",
      h("div", "cl-card-title", `${cause}: ${plural(recompiles.length, "recompile")}`),
      paragraph(recompiles[0]?.remedy ?? ""),
      ...recompiles.map((recompile) => {
        const where = `${functionName(recompile.function)}, ${labelOf(report, recompile)}`;
        const link = button(where, () => model.select(links.sourceRow(recompile)), { class: "cl-link" });
        return h("div", {}, link, h("div", "cl-code cl-wrapped", recompile.reason));
      }),
    ),
  );
  return { body: h("div", "cl-page", ...causes, !causes.length && paragraph("Nothing was compiled twice.")) };
}
