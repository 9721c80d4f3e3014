/** Edit a kernel and try it. The kernel runs it in another process, on the recorded inputs. */

import { DISCONNECTED } from "../channel";
import { type Kernel } from "../document";
import { button, type Child, h, prose } from "../dom";
import { type createEditor, type Editor } from "../editor";
import { duration } from "../format";
import { type Model } from "../model";
import { flag, number, object, text } from "../schema";
import { type Row, sourceOf } from "../sheets";
import { liveButton, paragraph, statusArea } from "./pane";

export type KernelHeading = Row & { kernel: Kernel };

const readTrial = object({ right: flag(), message: text(), line: number, median_us: number, original_us: number });

/** Edits that have not been kept, by the source that they started from. They outlive the editor and its cell's run. */
const drafts = new Map<string, string>();

export class KernelEditor {
  readonly element: HTMLElement;
  readonly editor: Editor;
  private listed: string; // The source of the kernel that runs.
  private settings: HTMLInputElement[];
  private status = statusArea();

  static async open(model: Model, heading: KernelHeading, close: () => void): Promise<KernelEditor> {
    if (!model.host.loadEditor) throw new Error(DISCONNECTED);
    return new KernelEditor(model, heading, (await model.host.loadEditor()).createEditor, close);
  }

  private constructor(
    private model: Model,
    private heading: KernelHeading,
    create: typeof createEditor,
    close: () => void,
  ) {
    const { kernel } = heading;
    const run = liveButton(model, "Run", this.status, () => this.trial());
    run.title = "Shift+Enter";
    this.listed = sourceOf(kernel);
    const saveDraft = () => drafts.set(this.listed, this.editor.text);
    this.editor = create(this.listed, kernel.language, () => run.click(), saveDraft);
    const draft = drafts.get(this.listed) ?? this.listed;
    if (draft !== this.listed) {
      this.editor.text = draft;
      this.status.append(paragraph("This is your earlier edit, which was not kept. Ctrl+Z takes it back.", "cl-muted"));
    }
    this.settings = [...kernel.launch].map(([name, value]) => h("input", { type: "number", min: 1, name, value }));
    const actions = h(
      "div",
      "cl-actions",
      run,
      liveButton(model, "Keep", this.status, () => this.keep(this.edit())),
      liveButton(model, "Revert", this.status, () => this.revert()),
      button("Close", close),
      ...this.settings.map((input) => h("label", {}, `${input.name} `, input)),
      h("span", "cl-muted", kernel.name),
    );
    this.element = h("div", "cl-stack", this.editor.element, h("div", "cl-padded cl-footer", actions, this.status));
  }

  /** After Keep or Revert another source runs. The editor follows, unless it holds something new. */
  takeReport(): void {
    const [before, now] = [this.listed, sourceOf(this.heading.kernel)];
    this.listed = now;
    if (now !== before && this.editor.text === before) this.editor.text = now;
  }

  /** A launch setting is sent only if it was changed. */
  private edit(): object {
    const changed = this.settings.filter((input) => input.value !== input.defaultValue);
    const invalid = changed.find((input) => !input.value || !input.checkValidity());
    if (invalid) throw new Error(`The number of ${invalid.name} must be a whole number, of 1 or more.`);
    return {
      source: this.editor.text,
      ...Object.fromEntries(changed.map((input) => [input.name, input.valueAsNumber])),
    };
  }

  private ask(request: string, edit: object | null): Promise<unknown> {
    const { segment, kernel } = this.heading;
    return this.model.ask(request, { segment, name: kernel.name, language: kernel.language, edit });
  }

  private async trial(): Promise<Child[]> {
    const tried = this.editor.text;
    const result = readTrial(await this.ask("try", this.edit()), "the result");
    if (result.line > 0 && this.editor.text === tried) this.editor.goTo(result.line);
    const speed =
      result.median_us > 0 && `${duration(result.median_us)}, against ${duration(result.original_us)} before.`;
    return [
      h("div", `cl-wrapped ${result.right ? "cl-success" : "cl-problem"}`, ...prose(result.message)),
      speed && paragraph(speed),
    ];
  }

  private async keep(edit: object | null): Promise<Child[]> {
    const before = this.listed;
    const answer = await this.ask("keep", edit);
    drafts.delete(before);
    return [paragraph(String(answer))];
  }

  private async revert(): Promise<Child[]> {
    const answer = await this.keep(null);
    for (const input of this.settings) input.value = input.defaultValue;
    this.editor.text = this.listed;
    return answer;
  }
}
