/** Why not fused? Two operations are picked in any pane, and the compiler gives its reason. */

import { labelOf, type Place, placesOf } from "../document";
import { button, type Child, fill, h, prose } from "../dom";
import { plural } from "../format";
import { type Model } from "../model";
import { nodeKey, placeKey, type Row } from "../sheets";
import { type Pane, paragraph, section, statusArea } from "./pane";

const MOST_DECISIONS = 50;

interface Pick {
  name: string; // As the kernel knows it.
  text: string;
  nodes: Set<string>; // The keys of all that is related to it.
}

export class WhyPane implements Pane {
  readonly body: HTMLElement;
  private picked: Pick[] = [];
  private slots = h("div", "cl-slots");
  private answer = statusArea();
  private recorded = h("div");

  constructor(private model: Model) {
    this.body = h("div", "cl-page", this.slots, this.answer, this.recorded);
    model.selected.connect(() => this.body.isConnected && this.pick());
    this.pick();
  }

  /** The two latest picks are compared. */
  private pick(): void {
    const { row, marked } = this.model.selection;
    const [name, subject] = (row && this.subjectOf(row)) ?? [];
    if (name && subject && name !== this.picked.at(-1)?.name) {
      const nodes = new Set([...marked].map((next) => nodeKey(next.segment, next.id)));
      this.picked = [...this.picked.slice(-1), { name, text: subject.text, nodes }];
    }
    this.draw();
  }

  /** The source line, the node or the fusion group that a row stands for. The kernel works out what does its work. */
  private subjectOf(row: Row): [string, Row] | undefined {
    const { links, report } = this.model;
    const [place] = row.sheet === "bytecode" || row.sheet === "guards" ? placesOf(report, row.origins).slice(-1) : [];
    const source = place ? links.sourceRow(place) : row;
    for (const [index, { name: filename, lines }] of source?.place ? report.files.entries() : []) {
      const found = lines.find(({ number: line }) => placeKey({ filename, line }) === source?.place);
      if (found && source) return [`file ${index}, line ${found.number}`, source];
    }
    const isNode =
      row.id && !/(loops|tiles|plan)$/.test(row.sheet) && !(row.sheet.endsWith("fuse") && row.parents.length);
    const node = isNode ? row : links.parents(row)[0];
    return node && [nodeKey(node.segment, node.id), node];
  }

  private draw(): void {
    const slots = ["First", "Second"].map((name, index) => {
      const text = this.picked[index]?.text.trim();
      const content = text
        ? h("code", {}, text)
        : h("span", "cl-muted", "Click an operation, a kernel or a source line");
      return h("div", "cl-slot", h("span", "cl-label", name), content);
    });
    const clear = button("Clear", () => ((this.picked = []), this.draw()), { class: "cl-link" });
    fill(this.slots, [...slots, this.picked.length > 0 && clear]);
    fill(this.answer, []);
    fill(this.recorded, this.decisions());
    const [a, b] = this.picked;
    if (a && b) void this.explain(a, b);
  }

  private async explain(a: Pick, b: Pick): Promise<void> {
    fill(this.answer, [paragraph("Waiting for the kernel…", "cl-muted")]);
    const answer = await this.model
      .ask("why", { a: a.name, b: b.name })
      .then((text) => paragraph(String(text), "cl-answer"))
      .catch((error: Error) => paragraph(error.message, "cl-problem"));
    if (this.picked[0] === a && this.picked[1] === b) fill(this.answer, [answer]);
  }

  /** What the user wrote for the first of a decision's nodes, since its reason may only say "it". */
  private describe(segment: number, [id = ""]: string[]): string {
    const { report, links } = this.model;
    const origins = links
      .rowsOf(segment, id)
      .flatMap((row) => links.origins(row))
      .slice(0, 1);
    const { operation, variable } = report.origins[origins[0] ?? -1] ?? {};
    const places = placesOf(report, origins);
    const isOwn = ({ filename }: Place) => report.files.some(({ name, library }) => name === filename && !library);
    const place = places.findLast(isOwn) ?? places[0];
    return place ? `\`${operation || variable}\` at ${labelOf(report, place)}` : "";
  }

  /** What the compiler wrote down as it went. This needs no kernel. */
  private decisions(): Child[] {
    const { report, links } = this.model;
    const keys = new Set(this.picked.flatMap((pick) => [...pick.nodes]));
    const all = report.segments
      .flatMap(({ graph }, segment) => (graph?.decisions ?? []).map((decision) => ({ ...decision, segment })))
      .filter(({ segment, nodes }) => !keys.size || nodes.some((id) => keys.has(nodeKey(segment, id))));
    const items = all.slice(0, MOST_DECISIONS).map(({ outcome, rule, reason, nodes, segment }) => {
      const show = () =>
        this.model.mark(
          new Set(nodes.flatMap((id) => links.rowsOf(segment, id)).flatMap((row) => [...links.relatives(row)])),
        );
      const about = [this.describe(segment, nodes), rule].filter(Boolean).join(" · ");
      const link = button(outcome, show, { class: "cl-link" });
      return h("div", "cl-decision", link, " ", h("span", "cl-muted", ...prose(about)), paragraph(reason));
    });
    const more = all.length > items.length && `And ${plural(all.length - items.length, "more decision")}.`;
    const title = keys.size ? "Decisions about these" : "Every decision";
    return [items.length > 0 && section(title, ...items, more && paragraph(more, "cl-muted"))];
  }
}
