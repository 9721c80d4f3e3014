/** A pane that shows one sheet: as text that can be searched, and as a picture if its rows form a graph. */

import { type Child, download, fill, h, icon, iconButton } from "../dom";
import { duration, percent } from "../format";
import { Listing } from "../listing";
import { type Model } from "../model";
import { Picture } from "../picture/picture";
import { placeKey, type Row, type Sheet } from "../sheets";
import { type Pane, paragraph, statusArea } from "./pane";

export class CodePane implements Pane {
  readonly body = h("div", "cl-stack");
  readonly tools: Child[];
  protected listing: Listing;
  protected status = statusArea();
  private picture?: Picture;
  private marks = h("span", "cl-marks");
  private search: HTMLInputElement;

  constructor(
    protected model: Model,
    protected sheet: Sheet,
  ) {
    this.listing = new Listing(
      model,
      sheet.title,
      (row) => badge(model, row),
      (row) => this.choose(row),
    );
    this.search = h("input", {
      type: "search",
      class: "cl-search",
      placeholder: "Find (Enter for the next)",
      "aria-label": `Find in ${sheet.title}`,
      hidden: true,
      oninput: () => this.find(1),
      onkeydown: (event: KeyboardEvent) => event.key === "Enter" && this.find(event.shiftKey ? -1 : 1),
    });
    const drawable = sheet.rows.some((row) => row.inputs.length && !row.kernel);
    const draw = iconButton("picture", "Show as a picture", () => this.togglePicture(draw));
    this.tools = [this.marks, drawable && draw, iconButton("search", "Find", () => this.toggleSearch())];
    if (sheet.name === "fx") {
      this.tools.push(iconButton("download", "Download this graph as a script", () => void this.saveGraph()));
    }
    fill(this.body, [this.status, this.search, this.listing.element]);
    this.listing.show(this.foldedRows());
    model.selected.connect(() => this.followSelection());
    model.updated.connect(() => this.listing.redraw());
    this.followSelection();
  }

  protected foldedRows(): Row[] {
    return this.sheet.rows.filter(({ mark, fold }) => !fold || fold.open !== (mark === "fold"));
  }

  private choose(row: Row): void {
    if (row.mark !== "fold" || !row.fold) return this.model.select(row);
    const top = this.listing.rows.indexOf(this.listing.visibleRows[0] ?? row);
    row.fold.open = true;
    this.listing.show(this.foldedRows());
    this.listing.scrollTo(top);
  }

  protected followSelection(): void {
    const { marked, source } = this.model.selection;
    const isMarked = (row: Row) => marked.has(row);
    const count = marked.size && this.listing.rows.filter(isMarked).length;
    const next = h(
      "button",
      {
        type: "button",
        class: "cl-tool",
        title: `${count} marked. Go to the next (with Shift, the previous).`,
        onclick: (event: MouseEvent) => this.listing.seek(isMarked, event.shiftKey ? -1 : 1),
      },
      count.toLocaleString("en"),
      icon("down"),
    );
    fill(this.marks, [count > 0 && next]);
    this.listing.followSelection(source);
  }

  /** Do something that needs the kernel, and show the wait or the failure above the listing. */
  protected async asking(act: () => Promise<unknown>): Promise<void> {
    fill(this.status, [paragraph("Waiting for the kernel…", "cl-muted cl-padded")]);
    const problem = await act().then(
      () => null,
      (error: Error) => paragraph(error.message, "cl-problem cl-padded"),
    );
    fill(this.status, [problem]);
  }

  /** The selected row, or else the first that is in view. */
  protected get rowInFocus(): Row | undefined {
    const visible = this.listing.visibleRows;
    return visible.find((row) => this.model.selection.marked.has(row)) ?? visible[0] ?? this.sheet.rows[0];
  }

  private async saveGraph(): Promise<void> {
    const segment = this.rowInFocus?.segment;
    await this.asking(async () => download("graph.py", String(await this.model.ask("graph script", { segment }))));
  }

  private toggleSearch(): void {
    this.search.hidden = !this.search.hidden;
    this.search.value = "";
    this.find(1);
    this.search.focus();
  }

  private find(direction: 1 | -1): void {
    this.listing.query = this.search.value.toLowerCase();
    if (this.picture?.element.isConnected) this.picture.find(this.listing.matches, direction);
    this.listing.seek(this.listing.matches, direction);
    this.listing.draw();
  }

  private togglePicture(toggle: HTMLElement): void {
    this.picture ??= new Picture(this.model, this.sheet);
    const drawn = this.picture.element.isConnected;
    toggle.setAttribute("aria-pressed", String(!drawn));
    fill(this.body, [this.status, this.search, drawn ? this.listing.element : this.picture.element]);
  }
}

/** What stands at the right of a row: a time, a share of the time, or a graph break. */
function badge(model: Model, row: Row): Child {
  if (row.place) {
    if (model.report.breaks.some((stop) => placeKey(stop) === row.place)) {
      return h("span", "cl-badge cl-badge-break", icon("break"), "break");
    }
    const share = model.times.shareOfSource(row);
    return share >= 0.005 && heat(percent(share), share);
  }
  if (row.kernel && row.mark === "heading" && !row.kernel.runs) return h("span", "cl-badge", "not run");
  const opensNode = row.id && model.links.rowsOf(row.segment, row.id)[0] === row;
  const groups = row.mark === "heading" ? (row.kernel?.groups ?? []) : opensNode ? [row.id] : [];
  const time = model.times.ofGroups(row.segment, groups);
  return time && heat(duration(time.microseconds), time.share);
}

function heat(text: string, share: number): HTMLElement {
  const title = `${percent(share)} of the time of all kernels and library calls`;
  return h("span", { class: "cl-badge cl-heat", style: `--cl-share: ${share}`, title }, text);
}
