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
  async show(output: unknown, channelName?: string): Promise<void> {
    this.latest = output;
    try {
      const report = await openReport(output);
      if (output !== this.latest) return;
      this.channelName = channelName ?? readOutput(output, "the output").channel;
      this.present(report);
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

  private present(report: Report): void {
    const before = this.explorer;
    if (before && outline(before.model.report) === outline(report)) return before.model.update(report);
    before?.model.connect(null);
    this.explorer = new Explorer(new Model(report, this.host));
    if (before?.touched) this.explorer.restore(before.sideBySide, before.board.open);
    this.mount(this.explorer.element);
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

/** The same for two reports that differ only in their times. */
function outline({ run, segments, errors, files }: Report): string {
  return JSON.stringify([run, errors, files[0], segments.map(({ name, calls }) => [name, calls])]);
}
