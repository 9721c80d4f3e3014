/** Every pane that a report can show: one for each of its sheets, then the tools. */

import { type Model } from "../model";
import { AdvicePane } from "./advice";
import { BreaksPane } from "./breaks";
import { CodePane } from "./code";
import { comparePane } from "./compare";
import { detailsPane } from "./details";
import { KernelPane } from "./kernels";
import { LimitsPane } from "./limits";
import { memoryPane } from "./memory";
import { type PaneKind } from "./pane";
import { passesPane } from "./passes";
import { recompilesPane } from "./recompiles";
import { SchedulePane } from "./schedule";
import { TimelinePane } from "./timeline";
import { TimingPane } from "./timing";
import { WhyPane } from "./why";

export function catalogue(model: Model): PaneKind[] {
  const sheets = model.sheets.map((sheet): PaneKind => {
    const kernel = sheet.rows[0]?.kernel;
    return {
      name: sheet.name,
      title: kernel && kernel.target !== "cpu" ? `${sheet.title} · ${kernel.target}` : sheet.title,
      summary: sheet.summary,
      build: () => new (kernel ? KernelPane : CodePane)(model, sheet),
    };
  });
  return [
    ...sheets,
    {
      name: "breaks",
      title: "Graph breaks",
      summary: "Where capture had to hand back to Python, and resume afterwards. Step with the arrow keys.",
      build: () => new BreaksPane(model),
    },
    {
      name: "recompiles",
      title: "Recompiles",
      summary: "A guard failed, so the same code was compiled again. The guards pane lists them all.",
      build: () => recompilesPane(model),
    },
    {
      name: "advice",
      title: "Advice",
      summary: "What to change, by the time that it saves in a step. Try it measures a change on copies of the graphs.",
      build: () => new AdvicePane(model),
    },
    {
      name: "timeline",
      title: "Timeline",
      summary: "Where the real run's time went: on the host, in kernels, and in the gaps between them.",
      build: () => new TimelinePane(model),
    },
    {
      name: "limits",
      title: "Limits",
      summary: "The least time that this machine needs for each kernel's bytes and arithmetic, and each module's.",
      build: () => new LimitsPane(model),
    },
    {
      name: "memory",
      title: "Memory",
      summary: "What the graph that needs the most memory holds at its peak, with its backward if that ran.",
      build: () => memoryPane(model),
    },
    {
      name: "timing",
      title: "Timing",
      summary: "Each kernel and library call, replayed alone on the recorded inputs. Your Python is not run again.",
      build: () => new TimingPane(model),
    },
    {
      name: "schedule",
      title: "Schedule",
      summary:
        "How a kernel's loops are cut into tiles. Turn a knob to see the new source, then run it to check and time it.",
      build: () => new SchedulePane(model),
    },
    {
      name: "why",
      title: "Why not fused?",
      summary: "Click two operations in any pane. The compiler says what kept them out of one kernel.",
      build: () => new WhyPane(model),
    },
    {
      name: "passes",
      title: "Passes",
      summary: "What each pass did. Lines that it consumed (−) stand above those that it made from them (+).",
      build: () => passesPane(model),
    },
    {
      name: "compare",
      title: model.report.comparison?.kind === "engines" ? "The two engines" : "What changed",
      summary:
        "Times are of the graphs alone, replayed, for one call or iteration. " +
        "A kernel is listed at each line that it computes, and its time is split evenly among them.",
      build: () => comparePane(model),
    },
    {
      name: "details",
      title: "Details",
      summary: "The figures behind the verdict. Whatever ran eagerly is listed here.",
      build: () => detailsPane(model),
    },
  ];
}
