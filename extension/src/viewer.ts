/**
 * The viewer that every host mounts: give it an element, then a cell's output.
 *
 *     output -> document.ts -> sheets.ts, links.ts -> model.ts -> explorer.ts -> board.ts -> panes/
 */

import { type Channel, registry } from "./channel";
import { openReport, readOutput, type Report } from "./document";
import { fill, h, icon, Signal } from "./dom";
import { Explorer } from "./explorer";
import { FullWindow } from "./fullwindow";
import { keepKeys } from "./keys";
import { type Host, Model } from "./model";
import { damaged, ReportError } from "./schema";
import style from "./style.css";

export class Viewer {
  readonly shown = new Signal<Explorer>();
  explorer: Explorer | null = null;
  readonly fullWindow: FullWindow;
  private frame = h("div", "cl-viewer");
  private earlier: Explorer | null = null; // The next explorer opens with its panes.
  private report: Report | null = null;
  private latest: unknown;
  private packed = "";
  private progress = "";
  private channelName = "";
  private stopWatching = registry().added.connect((name) => name === this.channelName && this.connect());

  constructor(
    private element: HTMLElement,
    private host: Host,
  ) {
    this.fullWindow = new FullWindow(this.frame, element);
    keepKeys(this.frame);
  }

  get channel(): Channel | null {
    return registry().channels.get(this.channelName) ?? null;
  }

  /** It may be called again for the same run, as a loop goes on or times come in. Nothing then loses its place. */
  async show(data: unknown, channelName?: string): Promise<void> {
    this.latest = data;
    try {
      const output = readOutput(data, "the output");
      if (!this.explorer || output.packed !== this.packed) {
        const report = await openReport(output);
        if (data !== this.latest) return;
        this.report = report;
        if (!this.explorer) this.present(output.progress);
        else this.explorer.model.takeReport(half(report, this.explorer.model.isOther), output.progress);
        if (this.explorer) this.shown.emit(this.explorer);
      } else this.explorer.model.takeProgress(output.progress);
      [this.packed, this.progress] = [output.packed, output.progress];
      this.channelName = channelName ?? output.channel;
      this.connect();
    } catch (error) {
      if (data !== this.latest) return;
      const { message } = error instanceof ReportError ? error : damaged("the viewer cannot make sense of it");
      if (!(error instanceof ReportError)) console.error(error);
      this.forget();
      this.mount(
        h(
          "div",
          "cl-explorer",
          h(
            "div",
            "cl-header",
            h("div", { class: "cl-headline cl-tone-warning", role: "alert" }, icon("warning"), message),
          ),
        ),
      );
    }
  }

  /** Let go of this run. What is shown next is another's. */
  forget(): void {
    this.explorer?.model.connect(null);
    this.earlier = this.explorer ?? this.earlier;
    this.explorer = this.latest = null;
  }

  dispose(): void {
    this.stopWatching();
    this.fullWindow.leave();
    this.forget();
  }

  /** A report on both engines is shown one engine at a time, with the same panes open. */
  private present(progress: string, ofOther = false): void {
    if (!this.report) return;
    const model = new Model(half(this.report, ofOther), this.host, ofOther);
    model.takeProgress(progress);
    const switchEngine = () => {
      this.forget();
      this.present(this.progress, !ofOther);
      this.connect();
      if (this.explorer) this.shown.emit(this.explorer);
      this.explorer?.focusOnEngines();
    };
    this.explorer = new Explorer(model, this.fullWindow, this.report.other ? switchEngine : undefined);
    if (this.earlier?.touched) this.explorer.takeOver(this.earlier);
    this.earlier = null;
    this.mount(this.explorer.element);
    model.links.prepare();
  }

  private connect(): void {
    this.explorer?.model.connect(this.channel);
  }

  private mount(element: HTMLElement): void {
    element.classList.add("mathjax_ignore", "tex2jax_ignore");
    fill(this.frame, [h("style", {}, style), element]);
    if (!this.fullWindow.on && this.frame.parentNode !== this.element) fill(this.element, [this.frame]);
  }
}

function half(report: Report, ofOther: boolean): Report {
  return ofOther && report.other ? { ...report.other, other: null, comparison: report.comparison } : report;
}
