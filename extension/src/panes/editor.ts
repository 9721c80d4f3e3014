/** Edit a kernel and try it. The kernel runs it in another process, on the recorded inputs. */

import { type Kernel } from "../document";
import { button, type Child, h } from "../dom";
import { duration } from "../format";
import { type Model } from "../model";
import { flag, number, object, text } from "../schema";
import { liveButton, paragraph, statusArea } from "./pane";

const readTrial = object({ right: flag(), message: text(), line: number, median_us: number, original_us: number });

export function kernelEditor(model: Model, kernel: Kernel, segment: number, close: () => void): HTMLElement {
  const original = kernel.text.map((line) => line.text).join("\n");
  const editor = h("textarea", { class: "cl-editor", spellcheck: "false", wrap: "off", "aria-label": "Kernel source" });
  editor.value = original;
  const status = statusArea();
  const which = { segment, name: kernel.name, language: kernel.language };
  const settings = [...kernel.launch].map(([name, value]) => h("input", { type: "number", min: 1, name, value }));

  /** A launch setting is sent only if it was changed. */
  function edit(): object {
    const changed = settings.filter((input) => input.value !== input.defaultValue);
    return { source: editor.value, ...Object.fromEntries(changed.map((input) => [input.name, input.valueAsNumber])) };
  }

  async function trial(): Promise<Child[]> {
    const result = readTrial(await model.ask("try", { ...which, edit: edit() }), "the result");
    if (result.line > 0) selectLine(editor, result.line);
    const speed =
      result.median_us > 0 && `${duration(result.median_us)}, against ${duration(result.original_us)} before.`;
    return [
      h("div", `cl-wrapped ${result.right ? "cl-success" : "cl-problem"}`, result.message),
      speed && paragraph(speed),
    ];
  }

  async function keep(edit: object | null): Promise<Child[]> {
    const answer = await model.ask("keep", { ...which, edit });
    return [paragraph(String(answer))];
  }

  const actions = h(
    "div",
    "cl-actions",
    liveButton(model, "Run", status, trial),
    liveButton(model, "Keep", status, () => keep(edit())),
    liveButton(model, "Revert", status, () => ((editor.value = original), keep(null))),
    button("Close", close),
    ...settings.map((input) => h("label", {}, `${input.name} `, input)),
  );
  return h("div", "cl-stack", editor, h("div", "cl-padded cl-footer", actions, status));
}

function selectLine(editor: HTMLTextAreaElement, line: number): void {
  const lines = editor.value.split("\n");
  const start = lines.slice(0, line - 1).join("\n").length + (line > 1 ? 1 : 0);
  editor.focus();
  editor.setSelectionRange(start, start + (lines[line - 1]?.length ?? 0));
  editor.scrollTop = ((line - 3) / lines.length) * editor.scrollHeight;
}
