/** Recompiles, grouped by what changed, each with its remedy. */

import { labelOf } from "../document";
import { button, type Child, fill, h, patch } from "../dom";
import { groupBy, plural } from "../format";
import { type Model } from "../model";
import { list, text } from "../schema";
import { functionName } from "../sheets";
import { liveButton, type Pane, paragraph, statusArea } from "./pane";

const STAND_IN = /<string (\d+)>/g;

export function recompilesPane(model: Model): Pane {
  const [causes, actions, status] = [h("div"), h("div", "cl-actions"), statusArea()];
  let strings: string[] = [];
  const reveal = liveButton(model, "Show the strings", status, async () => {
    strings = list(text())(await model.ask("strings"), "the answer");
    draw();
    return [];
  });
  const how = paragraph("A string that is not in the source stays in the kernel, and is never saved.", "cl-muted");

  function draw(): void {
    const cards = sections(model, strings);
    patch(causes, cards.length ? cards : [paragraph("Nothing was compiled twice.")]);
    fill(actions, causes.textContent?.match(STAND_IN) ? [reveal, how] : []);
  }

  model.updated.connect(draw);
  draw();
  return { body: h("div", "cl-page", causes, actions, status) };
}

function sections(model: Model, strings: string[]): Child[] {
  const { report } = model;
  const changes = report.recompiles.flatMap((recompile) =>
    (recompile.changes.length ? recompile.changes : [recompile]).map(({ cause, remedy, reason }) => {
      const shown = reason.replace(STAND_IN, (standIn, number) => quoted(strings[Number(number) - 1]) ?? standIn);
      return { recompile, cause, remedy, shown };
    }),
  );
  return [...groupBy(changes, ({ cause }) => cause)].map(([cause, alike]) =>
    h(
      "section",
      "cl-section",
      h("div", "cl-card-title", `${cause}: ${plural(new Set(alike.map((x) => x.recompile)).size, "recompile")}`),
      ...[...groupBy(alike, ({ remedy }) => remedy)].flatMap(([remedy, cases]) => [
        paragraph(remedy),
        ...cases.map(({ recompile, shown }) => {
          const where = `${functionName(recompile.function)}, ${labelOf(report, recompile)}`;
          const select = () => model.select(model.links.sourceRow(recompile));
          const link = button(where, select, { class: "cl-link", title: where });
          return h("div", {}, link, h("div", "cl-code cl-wrapped", shown));
        }),
      ]),
    ),
  );
}

function quoted(text?: string): string | undefined {
  return text === undefined ? undefined : `'${text}'`;
}
