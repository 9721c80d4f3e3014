/** The kernels of one language: their source, what Triton makes of it, and a way into the editor. */

import { type Kernel } from "../document";
import { download, fill, h, iconButton } from "../dom";
import { type Model } from "../model";
import { makeRow, type Row, type Sheet } from "../sheets";
import { CodePane } from "./code";
import { kernelEditor } from "./editor";

export class KernelPane extends CodePane {
  private level?: HTMLSelectElement;

  constructor(model: Model, sheet: Sheet) {
    super(model, sheet);
    const levels = new Set(
      sheet.rows.flatMap((row) => (row.mark === "heading" && [...(row.kernel?.assembly.keys() ?? [])]) || []),
    );
    if (levels.has("ptx")) levels.add("sass");
    if (levels.size) {
      const options = [...levels].map((level) => h("option", { value: level }, level.toUpperCase()));
      const attributes = { class: "cl-select", "aria-label": "Level", onchange: () => void this.showLevel() };
      this.level = h("select", attributes, h("option", { value: "" }, "Source"), ...options);
    }
    this.tools.unshift(this.level);
    if (model.report.engine !== "lab") return; // Only our own kernels can be built and run apart from their graph.
    this.tools.push(
      iconButton("edit", "Edit this kernel and try it", () => this.edit()),
      iconButton("download", "Download this kernel as a script", () => void this.save()),
    );
  }

  /** To the kernel that does the same work as this one, which may be in the other language. */
  scrollTo(other?: Row): void {
    const same = (row: Row) => row.segment === other?.segment && row.kernel?.groups[0] === other.kernel?.groups[0];
    this.listing.scrollTo(this.listing.rows.findIndex(same));
  }

  /** The heading of the selected kernel, or else of the one in view. */
  private get current(): (Row & { kernel: Kernel }) | undefined {
    const headings = this.sheet.rows.filter((row): row is Row & { kernel: Kernel } => row.mark === "heading");
    const chosen = this.rowInFocus;
    return headings.find((row) => row.kernel === chosen?.kernel) ?? headings[0];
  }

  private async showLevel(): Promise<void> {
    const [level, current] = [this.level?.value ?? "", this.current];
    if (!current) return;
    const { kernel, segment } = current;
    if (level === "sass" && !kernel.assembly.has(level)) {
      await this.asking(async () => kernel.assembly.set(level, String(await this.ask("sass", kernel, segment))));
    } else fill(this.status, []);
    const rows = level
      ? this.sheet.rows.flatMap((row) => (row.mark === "heading" ? assembly(row, level) : []))
      : this.foldedRows();
    this.listing.show(rows);
    this.listing.scrollTo(rows.indexOf(current));
  }

  private edit(): void {
    const current = this.current;
    if (!current) return;
    const shown = [...this.body.children];
    fill(this.body, [kernelEditor(this.model, current.kernel, current.segment, () => fill(this.body, shown))]);
  }

  private async save(): Promise<void> {
    const current = this.current;
    if (!current) return;
    const { kernel, segment } = current;
    await this.asking(async () =>
      download(`${kernel.name}.py`, String(await this.ask("kernel script", kernel, segment))),
    );
  }

  private ask(request: string, { name, language }: Kernel, segment: number): Promise<unknown> {
    return this.model.ask(request, { segment, name, language });
  }
}

function assembly(heading: Row, level: string): Row[] {
  const { sheet, segment, kernel } = heading;
  const lines = kernel?.assembly.get(level)?.trimEnd().replaceAll("\t", "    ").split("\n");
  const colours = (text: string) => (/^\s*(\/\/|#loc)/.test(text) ? `c${text.length}` : "");
  return lines
    ? [heading, ...lines.map((text) => makeRow(sheet, segment, { text, kernel, colours: colours(text) }))]
    : [];
}
