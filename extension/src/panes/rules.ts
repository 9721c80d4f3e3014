/** The rules behind a kernel, as switches. Turning one compiles its graph again, and Apply makes it the cell's flag. */

import { type Fix } from "../document";
import { type Child, fill, h } from "../dom";
import { plural } from "../format";
import { type Model } from "../model";
import { flag, list, number, object, text } from "../schema";
import { readChangedLine } from "../sheets";
import { outcome, readCandidate } from "./candidates";
import { applyButton } from "./fix";
import { paragraph, section, statusArea } from "./pane";

export const readRule = object({ name: text(), about: text(), on: flag() });
const readChange = object({ lines: list(readChangedLine), kernels: list(number) });

type Lines = ReturnType<typeof readChange>["lines"];

export class RuleSwitches {
  private switches = h("div", "cl-knobs");
  private status = statusArea();
  private ask?: (off: string[]) => Promise<unknown>;
  private latest = 0;
  readonly element = section("Rules", this.switches, this.status);

  /** `showLines` is given the new source, or null when all the rules are as they were. */
  constructor(
    private model: Model,
    private showLines: (lines: Lines | null) => void,
  ) {}

  show(rules: ReturnType<typeof readRule>[], ask: (off: string[]) => Promise<unknown>): void {
    this.ask = ask;
    this.latest++;
    const onchange = () => void this.turn();
    const box = (name: string, checked: boolean) => h("input", { type: "checkbox", value: name, checked, onchange });
    fill(
      this.switches,
      rules.map(({ name, about, on }) => h("label", { title: about }, box(name, on), name)),
    );
    fill(this.status, []);
  }

  private async turn(): Promise<void> {
    const [request, boxes] = [++this.latest, [...this.switches.querySelectorAll("input")]];
    const off = boxes.flatMap(({ checked, value }) => (checked ? [] : value));
    if (boxes.every(({ checked, defaultChecked }) => checked === defaultChecked)) {
      fill(this.status, []);
      return this.showLines(null);
    }
    fill(this.status, [paragraph("Compiling the graph again…", "cl-muted")]);
    try {
      const answer = await this.ask?.(off);
      if (request !== this.latest) return;
      const [{ lines, kernels }, result] = [readChange(answer, "the answer"), readCandidate(answer, "the answer")];
      const [before = 0, after = 0] = kernels;
      this.showLines(lines);
      fill(this.status, [
        paragraph(`These operations are then in ${plural(after, "kernel")}, against ${before}.`),
        result.message && outcome(result),
        (result.right || !result.message) && this.offer(off),
      ]);
    } catch (error) {
      if (request === this.latest) fill(this.status, [paragraph((error as Error).message, "cl-problem")]);
    }
  }

  private offer(off: string[]): Child {
    const file = this.model.report.files.find(({ label }) => label === "Cell");
    const line = file?.lines.find(({ text }) => text.startsWith("%%compile"));
    if (!file || !line) return null;
    const flag = off.length ? ` --off ${off.join(",")}` : "";
    const after = line.text.replace(/\s+--off[\s=]+\S+/g, "").replace("%%compile", `$&${flag}`);
    const fix: Fix = { line: line.number, before: line.text, after, caveat: "" };
    const status = statusArea();
    const apply = applyButton(this.model, file.name, [fix], status);
    return h("div", {}, h("div", "cl-actions", apply, h("code", {}, after)), status);
  }
}
