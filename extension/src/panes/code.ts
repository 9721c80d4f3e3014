/** A pane that shows one sheet: as text that can be searched, and as a picture if its rows form a graph. */

import { type Child, download, fill, h, icon, iconButton, patch } from "../dom";
import { duration, percent } from "../format";
import { Listing } from "../listing";
import { type Model } from "../model";
import { Picture } from "../picture/picture";
import { list, text } from "../schema";
import { placeKey, type Row, type Sheet } from "../sheets";
import { type Pane, paragraph, statusArea } from "./pane";
import { Search } from "./search";

const HIDDEN_STRING = /<string (\d+)>/g; // As `report/strings.py` writes one.

export class CodePane implements Pane {
  readonly body = h("div", "cl-stack");
  readonly tools: Child[];
  protected listing: Listing;
  protected status = statusArea();
  private picture?: Picture;
  private spelledOut?: Row[]; // The sheet's rows with their hidden strings, while those are on show.
  private search = new Search(
    () => this.allRows().filter((row) => row.mark !== "fold" && (row.id || !this.picture?.element.isConnected)),
    (found) => this.showFound(found),
  );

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
    this.listing.matches = this.search.matches;
    const drawable = sheet.rows.some((row) => row.inputs.length && !row.kernel);
    const draw = iconButton("picture", "Show as a picture", () => this.togglePicture(draw));
    const find = iconButton("search", "Find", () => this.search.toggle(this.listing.visibleRows[0]));
    this.listing.show(this.shownRows());
    this.tools = [followMarks(model, this.listing), drawable && draw, find];
    if (sheet.rows.some(({ text }) => text.search(HIDDEN_STRING) >= 0 && sheet.name !== "source")) {
      const reveal = iconButton("reveal", "Show the hidden strings", () => void this.toggleStrings(reveal));
      this.tools.push(reveal);
      model.replaced.connect(() => ((this.spelledOut = undefined), (reveal.ariaPressed = null)));
    }
    if (sheet.name === "fx") {
      this.tools.push(iconButton("download", "Download this graph as a script", () => void this.saveGraph()));
    }
    this.showView(this.listing.element);
    model.replaced.connect(() => this.listing.update(this.shownRows()));
    model.updated.connect(() => this.listing.redraw());
  }

  protected allRows(): Row[] {
    return this.spelledOut ?? this.sheet.rows;
  }

  /** A fold is also open for as long as a search has stopped inside it. */
  protected shownRows(): Row[] {
    const searched = this.search.found?.fold;
    return this.allRows().filter(({ mark, fold }) => !fold || (fold.open || fold === searched) !== (mark === "fold"));
  }

  protected showView(view: HTMLElement): void {
    fill(this.body, [this.status, this.search.element, view]);
  }

  private choose(row: Row): void {
    if (row.fold) row.fold.open = true;
    if (row.mark === "fold") this.listing.update(this.shownRows());
    else this.model.select(row.standsFor ?? row);
  }

  private showFound(found?: Row): void {
    this.listing.update(this.shownRows());
    if (found) this.listing.pointAt(found);
    if (this.picture?.element.isConnected) this.picture.showFound(found?.standsFor ?? found);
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
    return visible.find(this.listing.isMarked) ?? visible[0] ?? this.sheet.rows[0];
  }

  private async saveGraph(): Promise<void> {
    const segment = this.rowInFocus?.segment;
    await this.asking(async () => download("graph.py", String(await this.model.ask("graph script", { segment }))));
  }

  /** They come from the kernel, and go no further than this pane. */
  private async toggleStrings(toggle: HTMLElement): Promise<void> {
    if (this.spelledOut) this.spelledOut = undefined;
    else {
      await this.asking(async () => {
        const strings = list(text())(await this.model.ask("strings"), "the strings");
        const spell = (hidden: string, number: string) => JSON.stringify(strings[Number(number) - 1]) ?? hidden;
        this.spelledOut = this.sheet.rows.map((row) => {
          const text = row.text.replace(HIDDEN_STRING, spell);
          return text === row.text ? row : { ...row, text, colours: "", standsFor: row };
        });
      });
    }
    toggle.ariaPressed = String(this.spelledOut !== undefined);
    this.listing.update(this.shownRows());
  }

  private togglePicture(toggle: HTMLElement): void {
    this.picture ??= new Picture(this.model, this.sheet);
    const drawn = this.picture.element.isConnected;
    toggle.setAttribute("aria-pressed", String(!drawn));
    this.showView(drawn ? this.listing.element : this.picture.element);
  }
}

/** Keeps the selection in view in a listing. It returns the tool that counts the marks and steps through them. */
export function followMarks(model: Model, listing: Listing): HTMLElement {
  const tool = h("span", "cl-marks");
  const onclick = (event: MouseEvent) => listing.seek(listing.isMarked, event.shiftKey ? -1 : 1);

  function follow(): void {
    const count = model.selection.marked.size && listing.rows.filter(listing.isMarked).length;
    const title = `${count} marked. Go to the next (with Shift, the previous).`;
    const next = h(
      "button",
      { type: "button", class: "cl-tool", title, onclick },
      count.toLocaleString("en"),
      icon("down"),
    );
    patch(tool, [count > 0 && next]);
    listing.followSelection(model.selection.source);
  }

  model.selected.connect(follow);
  listing.shown.connect(follow);
  follow();
  return tool;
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
  const groups = row.mark === "heading" ? row.parents : opensNode ? [row.id] : [];
  const time = model.times.ofGroups(row.segment, groups);
  return time && heat(duration(time.microseconds), time.share);
}

function heat(text: string, share: number): HTMLElement {
  const title = `${percent(share)} of the time of all kernels and library calls`;
  return h("span", { class: "cl-badge cl-heat", style: `--cl-share: ${share}`, title }, text);
}
