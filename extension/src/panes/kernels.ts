/** The kernels of one language: their source, what Triton makes of it, and a way into the editor. */

import { type Measurement } from "../document";
import { download, fill, h, iconButton } from "../dom";
import { groupBy } from "../format";
import { type Model } from "../model";
import { makeRow, type Row, type Sheet, sourceOf } from "../sheets";
import { CodePane } from "./code";
import { type KernelHeading, KernelEditor } from "./editor";
import { generatedKernels } from "./schedule";

export class KernelPane extends CodePane {
  private level?: HTMLSelectElement;
  private lowered?: { rows: Row[]; from: Row[] }; // The rows of the chosen level, and the sheet's that they are of.
  private sass = new Map<string, string>(); // By the kernel's source. It is made on request.
  private editing?: KernelEditor;
  private pencil = iconButton("edit", "Edit this kernel and try it", () => void this.toggleEditor());

  constructor(model: Model, sheet: Sheet) {
    super(model, sheet);
    const levels = new Set(this.headings.flatMap(({ kernel }) => [...kernel.assembly.keys()]));
    if (levels.has("ptx")) levels.add("sass");
    if (levels.size) {
      const options = [...levels].map((level) => h("option", { value: level }, level.toUpperCase()));
      const attributes = { class: "cl-select", "aria-label": "Level", onchange: () => void this.showLevel() };
      this.level = h("select", attributes, h("option", { value: "" }, "Source"), ...options);
    }
    this.tools.unshift(this.level);
    if (model.report.engine !== "lab") return; // Only our own kernels can be built and run apart from their graph.
    this.tools.push(
      iconButton("tiles", "See this kernel's schedule, and turn it", () => this.showSchedule()),
      this.pencil,
      iconButton("download", "Download this kernel as a script", () => void this.save()),
    );
    model.replaced.connect(() => this.editing?.takeReport());
  }

  /** An absent GPU has other fusion groups, so there it is the first kernel for any of the same operations. */
  scrollTo({ segment, id, origins }: Measurement): void {
    const headings = this.headings.filter((row) => row.segment === segment);
    const heading =
      headings.find(({ kernel }) => kernel.groups.includes(id)) ??
      headings.find(({ kernel }) => kernel.origins.some((origin) => origins.includes(origin)));
    if (heading) this.listing.scrollTo(this.listing.rows.indexOf(heading));
  }

  protected override allRows(): Row[] {
    const level = this.level?.value;
    if (!level) return this.sheet.rows;
    if (this.lowered?.from !== this.sheet.rows) this.lowered = { rows: this.lower(level), from: this.sheet.rows };
    return this.lowered.rows;
  }

  private get headings(): KernelHeading[] {
    return this.sheet.rows.filter((row): row is KernelHeading => row.mark === "heading");
  }

  /** The heading of the selected kernel, or else of the one in view. */
  private get current(): KernelHeading | undefined {
    const chosen = this.rowInFocus;
    return this.headings.find((row) => row.kernel === (chosen?.standsFor ?? chosen)?.kernel) ?? this.headings[0];
  }

  private async showLevel(): Promise<void> {
    const current = this.current;
    if (!current) return;
    this.closeEditor();
    const source = sourceOf(current.kernel);
    if (this.level?.value === "sass" && !this.sass.has(source)) {
      await this.asking(async () => this.sass.set(source, String(await this.ask("sass", current))));
    } else fill(this.status, []);
    this.lowered = undefined;
    this.listing.show(this.shownRows());
    if (this.listing.visibleRows.some(this.listing.isMarked)) return;
    this.listing.scrollTo(this.listing.rows.indexOf(current));
  }

  private lower(level: string): Row[] {
    const lines = this.sheet.rows.filter(({ mark }) => mark !== "heading" && mark !== "fold");
    const byKernel = groupBy(lines, (row) => `${row.segment} ${row.kernel?.name}`);
    return this.headings.flatMap((heading) => {
      const { segment, kernel } = heading;
      const text = level === "sass" ? this.sass.get(sourceOf(kernel)) : kernel.assembly.get(level);
      return text ? [heading, ...assembly(text, heading, byKernel.get(`${segment} ${kernel.name}`) ?? [])] : [];
    });
  }

  private async toggleEditor(): Promise<void> {
    const current = this.current;
    if (this.editing || !current) return this.closeEditor();
    const inView = this.rowInFocus;
    const lines = this.sheet.rows.filter((row) => row.kernel === current.kernel && !row.mark);
    const line = lines.findIndex((row) => row === inView);
    await this.asking(async () => {
      this.editing = await KernelEditor.open(this.model, current, () => this.closeEditor());
      this.pencil.ariaPressed = "true";
      this.showView(this.editing.element);
      this.editing.editor.goTo((line < 0 ? lines.findIndex((row) => !row.fold) : line) + 1);
    });
  }

  private showSchedule(): void {
    const index = generatedKernels(this.model.report).findIndex(({ kernel }) => kernel === this.current?.kernel);
    this.model.wanted.emit(["schedule", index]);
  }

  private closeEditor(): void {
    if (!this.editing) return;
    this.editing = undefined;
    this.pencil.ariaPressed = null;
    this.showView(this.listing.element);
  }

  private async save(): Promise<void> {
    const current = this.current;
    if (!current) return;
    await this.asking(async () =>
      download(`${current.kernel.name}.py`, String(await this.ask("kernel script", current))),
    );
  }

  private ask(request: string, { segment, kernel: { name, language } }: KernelHeading): Promise<unknown> {
    return this.model.ask(request, { segment, name, language });
  }
}

/** `// line 12` says which line of the kernel's source the instructions after it are for, and 0 stands for none. */
function assembly(text: string, { sheet, segment, kernel }: KernelHeading, source: Row[]): Row[] {
  let number = 0;
  return text
    .trimEnd()
    .replaceAll("\t", "    ")
    .split("\n")
    .flatMap((text) => {
      const note = /^\/\/ line (\d+)$/.exec(text);
      if (note) return ((number = Number(note[1])), []);
      const colours = /^\s*(\/\/|#loc)/.test(text) ? `c${text.length}` : "";
      return makeRow(sheet, segment, { text, kernel, colours, standsFor: source[number - 1] });
    });
}
