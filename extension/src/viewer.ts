/**
 * The viewer that every host mounts: give it an element, then a cell's output.
 *
 *     output -> document.ts -> sheets.ts, links.ts -> model.ts -> explorer.ts -> board.ts -> panes/
 */

import { type Channel, registry } from "./channel";
import { openReport, readOutput, type Report } from "./document";
import { fill, h, icon, Signal } from "./dom";
import { Explorer } from "./explorer";
import { type Host, Model } from "./model";
import { ReportError } from "./schema";
import style from "./style.css";

export class Viewer {
  readonly shown = new Signal<Explorer>();
  explorer: Explorer | null = null;
  private latest: unknown;
  private packed = "";
  private progress = "";
  private channelName = "";
  private stopWatching = registry().added.connect((name) => name === this.channelName && this.connect());

  constructor(
    private element: HTMLElement,
    private host: Host,
  ) {}

  get channel(): Channel | null {
    return registry().channels.get(this.channelName) ?? null;
  }

  /** It may be called again, as a loop goes on or times come in. What the user has opened stays open. */
  async show(data: unknown, channelName?: string): Promise<void> {
    this.latest = data;
    try {
      const output = readOutput(data, "the output");
      if (!this.explorer || output.packed !== this.packed) {
        const report = await openReport(output);
        if (data !== this.latest) return;
        this.present(report, output.progress);
      } else this.explorer.model.takeProgress(output.progress);
      [this.packed, this.progress] = [output.packed, output.progress];
      this.channelName = channelName ?? output.channel;
      this.connect();
    } catch (error) {
      const message = error instanceof ReportError ? error.message : `This report cannot be shown: ${error}`;
      this.explorer = null;
      this.mount(
        h(
          "div",
          "cl-explorer",
          h("div", { class: "cl-header cl-headline cl-tone-warning", role: "alert" }, icon("warning"), message),
        ),
      );
    }
  }

  dispose(): void {
    this.stopWatching();
    this.explorer?.model.connect(null);
  }

  /** A report on both engines is shown one engine at a time, with the same panes open. */
  private present(report: Report, progress: string, ofOther = false): void {
    const before = this.explorer;
    before?.model.connect(null);
    const other = report.other && { ...report.other, other: null, comparison: report.comparison };
    const model = new Model(ofOther && other ? other : report, this.host, ofOther);
    model.takeProgress(progress);
    const switchEngine = () => {
      this.present(report, this.progress, !ofOther);
      this.connect();
      this.explorer?.focusOnEngines();
    };
    this.explorer = new Explorer(model, other ? switchEngine : undefined);
    if (before?.touched) this.explorer.takeOver(before);
    this.mount(this.explorer.element);
    model.links.prepare();
    this.shown.emit(this.explorer);
  }

  private connect(): void {
    this.explorer?.model.connect(this.channel);
  }

  private mount(element: HTMLElement): void {
    keepPlainKeys(element);
    element.classList.add("mathjax_ignore", "tex2jax_ignore");
    fill(this.element, [h("style", {}, style), element]);
  }
}

/** A notebook would take the arrow keys and letters for itself. It still gets Shift+Enter, Ctrl+S and the like. */
function keepPlainKeys(element: HTMLElement): void {
  const suppress = (on: boolean) => element.toggleAttribute("data-lm-suppress-shortcuts", on);
  const follow = (event: KeyboardEvent) => {
    const plain = !(event.shiftKey || event.ctrlKey || event.metaKey || event.altKey);
    suppress(plain);
    if (plain) event.stopPropagation();
  };
  element.addEventListener("keydown", follow);
  element.addEventListener("keyup", follow);
  element.addEventListener("focusout", () => suppress(true));
  suppress(true);
}
