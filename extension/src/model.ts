/** What the panes of one explorer share: the report, the selection, the times and the live channel. */

import { type Channel, DISCONNECTED } from "./channel";
import {
  type Fix,
  type Measurement,
  placesOf,
  readComparison,
  readProgress,
  type Report,
  type SourceFile,
} from "./document";
import { Signal } from "./dom";
import { type createEditor } from "./editor";
import { groupBy } from "./format";
import { Links } from "./links";
import { carryOver, segmentKeys } from "./continuity";
import { makeSheets, type Row, type Sheet } from "./sheets";
import { type Cost, Times } from "./times";

export interface Selection {
  row: Row | null;
  marked: Set<Row>;
  source?: Row; // The line that the source pane should bring into view.
  foremost?: Set<Row>; // Those of the marked rows that the panes should bring into view, if not just any.
}

/** What differs between the places that show an explorer. */
export interface Host {
  layoutWorkerSource(): Promise<string>;
  loadEditor?(): Promise<{ createEditor: typeof createEditor }>; // Where there can be a kernel to try an edit in.
  fills?: boolean; // It has a panel or a page to itself.
  openInPanel?: () => void;
  apply?: (file: SourceFile, fixes: Fix[]) => Promise<string>; // Where the cells can be edited.
}

export class Model {
  sheets: Sheet[];
  links: Links;
  readonly selected = new Signal();
  readonly replaced = new Signal(); // The sheets changed. `updated` follows.
  readonly updated = new Signal(); // The report, the times or the connection changed.
  readonly wanted = new Signal<[string, number]>(); // A pane asks for another, at one of its items.
  selection: Selection = { row: null, marked: new Set() };
  times: Times;
  timingState = "finished";
  private channel: Channel | null = null;
  private fetching = false;
  private unsubscribe = () => {};

  constructor(
    readonly report: Report,
    readonly host: Host,
    readonly isOther = false, // It shows the second engine's half of a report on both.
  ) {
    this.sheets = makeSheets(report);
    this.links = new Links(report, this.sheets);
    this.times = new Times(report, this.links);
  }

  sheet(name: string): Sheet | undefined {
    return this.sheets.find((sheet) => sheet.name === name);
  }

  select(row: Row | null | undefined): void {
    if (row) this.mark(this.links.relatives(row), row, this.mostTellingSource(row));
    else this.mark(new Set());
  }

  /** Marks every launch or call that a cost adds up, with the costliest in view. */
  selectCost({ steps }: Cost): void {
    const weight = ({ segment, id }: Measurement) => this.times.ofGroups(segment, [id])?.share ?? 0;
    const rows = steps
      .toSorted((a, b) => weight(b) - weight(a))
      .flatMap(({ segment, id }) => this.links.rowsOf(segment, id)[0] ?? []);
    const [costliest] = rows;
    if (!costliest) return;
    const marked = [...groupBy(rows, (row) => row.sheet).values()].flatMap((of) => [...this.links.relatives(...of)]);
    this.mark(new Set(marked), costliest, this.mostTellingSource(costliest), this.links.relatives(costliest));
  }

  mark(marked: Set<Row>, row: Row | null = null, source?: Row, foremost?: Set<Row>): void {
    this.selection = { row, marked, source, foremost };
    this.selected.emit();
  }

  /** The innermost call that is not PyTorch's own: `self.dense(x)` says more than `F.linear(...)`. */
  private mostTellingSource(row: Row): Row | undefined {
    const stack = placesOf(this.report, this.links.origins(row).slice(0, 1));
    const place = stack.findLast(({ filename }) => !filename.startsWith("torch/")) ?? stack.at(-1);
    return place && this.links.sourceRow(place);
  }

  get connected(): boolean {
    return this.channel?.connected ?? false;
  }

  ask(request: string, parameters?: object): Promise<unknown> {
    return (
      this.channel?.ask(request, { ...parameters, of_other: this.isOther }) ?? Promise.reject(new Error(DISCONNECTED))
    );
  }

  connect(channel: Channel | null): void {
    this.unsubscribe();
    this.channel = channel;
    if (!channel) return;
    this.unsubscribe = channel.changed.connect(() => this.takeProgress(channel.progress));
    this.takeProgress(channel.progress);
  }

  /** A later state of the same run. Whatever it shares with the earlier one keeps its identity, and so its place. */
  takeReport(report: Report, progress: string): void {
    const before = { sheets: this.sheets, keys: segmentKeys(this.report) };
    Object.assign(this.report, report);
    this.sheets = carryOver(before, { sheets: makeSheets(this.report), keys: segmentKeys(this.report) });
    this.links = new Links(this.report, this.sheets);
    this.times = new Times(this.report, this.links);
    const { row, marked } = this.selection;
    if (row) for (const relative of this.links.relatives(row)) marked.add(relative);
    this.replaced.emit();
    this.takeProgress(progress);
  }

  /** The times and the verdict, which change after the rest of the report has been sent. */
  takeProgress(json: string): void {
    if (json) {
      const { timing, verdict, comparison, other, state, profile } = readProgress(JSON.parse(json), "the progress");
      this.timingState = state;
      Object.assign(this.report, this.isOther ? other : { timing, verdict, profile }, comparison && { comparison });
      this.times = new Times(this.report, this.links);
    }
    this.updated.emit();
    if (this.report.has_previous && this.connected) void this.fetchComparison();
  }

  /** The run before holds lines that have since been deleted, so it is not in the output. One request is enough. */
  private async fetchComparison(): Promise<void> {
    if (this.fetching) return;
    this.fetching = true;
    const answer = await this.ask("comparison").catch(() => null);
    this.fetching = false;
    this.report.comparison = readComparison(answer, "the answer") ?? this.report.comparison;
    this.updated.emit();
  }
}
