/** Why not fused? Two operations are picked in any pane, and the compiler gives its reason. */

import { button, type Child, fill, h } from "../dom";
import { plural } from "../format";
import { type Model } from "../model";
import { nodeKey, type Row } from "../sheets";
import { type Pane, paragraph, section, statusArea } from "./pane";

const MOST_DECISIONS = 50;

export class WhyPane implements Pane {
  readonly body: HTMLElement;
  private picked: Row[] = [];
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
    const operation = this.operationOf(this.model.selection.row);
    if (operation && operation !== this.picked.at(-1)) this.picked = [...this.picked.slice(-1), operation];
    this.draw();
  }

  /** The fusion group or the prim that a row stands for. For a source line that is the last prim made from it. */
  private operationOf(row: Row | null): Row | undefined {
    const { links, selection } = this.model;
    if (!row) return undefined;
    if (row.kernel && row.mark === "heading") return links.parents(row)[0];
    const isMember = (next: Row) => next.sheet.endsWith("fuse") && next.parents.length > 0;
    if (row.sheet.endsWith("fuse")) return links.parents(row)[0] ?? row;
    // The forward's stage comes before the backward's.
    const [member] = this.model.sheets.flatMap(
      (sheet) => sheet.rows.findLast((next) => selection.marked.has(next) && isMember(next)) ?? [],
    );
    return member && links.parents(member)[0];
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

  private async explain(a: Row, b: Row): Promise<void> {
    fill(this.answer, [paragraph("Waiting for the kernel…", "cl-muted")]);
    const answer = await this.model
      .ask("why", { a: nodeKey(a.segment, a.id), b: nodeKey(b.segment, b.id) })
      .then((text) => paragraph(String(text), "cl-answer"))
      .catch((error: Error) => paragraph(error.message, "cl-problem"));
    if (this.picked[0] === a && this.picked[1] === b) fill(this.answer, [answer]);
  }

  /** What the compiler wrote down as it went. This needs no kernel. */
  private decisions(): Child[] {
    const { report, links } = this.model;
    const prims = this.picked.flatMap((row) =>
      row.sheet.endsWith("fuse") ? links.rowsOf(row.segment, row.id).flatMap(links.parents) : [row],
    );
    const keys = new Set(prims.map((row) => nodeKey(row.segment, row.id)));
    const all = report.segments
      .flatMap(({ graph }, segment) => (graph?.decisions ?? []).map((decision) => ({ ...decision, segment })))
      .filter(({ segment, nodes }) => !keys.size || nodes.some((id) => keys.has(nodeKey(segment, id))));
    const items = all.slice(0, MOST_DECISIONS).map(({ outcome, rule, reason, nodes, segment }) => {
      const show = () =>
        this.model.mark(
          new Set(nodes.flatMap((id) => links.rowsOf(segment, id)).flatMap((row) => [...links.relatives(row)])),
        );
      return h(
        "div",
        "cl-decision",
        button(outcome, show, { class: "cl-link", title: `Rule: ${rule}` }),
        paragraph(reason),
      );
    });
    const more = all.length > items.length && `And ${plural(all.length - items.length, "more decision")}.`;
    const title = keys.size ? "Decisions about these" : "Every decision";
    return [items.length > 0 && section(title, ...items, more && paragraph(more, "cl-muted"))];
  }
}
