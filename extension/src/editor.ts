/** CodeMirror, set up for a kernel's source. It is a bundle of its own, and in JupyterLab it shares JupyterLab's. */

import { defaultKeymap, history, historyKeymap, indentWithTab, isolateHistory } from "@codemirror/commands";
import { cppLanguage } from "@codemirror/lang-cpp";
import { pythonLanguage } from "@codemirror/lang-python";
import { bracketMatching, indentOnInput, indentUnit, syntaxHighlighting } from "@codemirror/language";
import { EditorView, keymap, lineNumbers } from "@codemirror/view";
import { tagHighlighter, tags } from "@lezer/highlight";

export interface Editor {
  element: HTMLElement;
  text: string; // Setting it is one step, which can be undone.
  goTo(line: number): void;
}

const AS_IN_LISTINGS = tagHighlighter([
  { tag: [tags.keyword, tags.standard(tags.typeName)], class: "cl-token-k" },
  { tag: tags.number, class: "cl-token-m" },
  { tag: tags.string, class: "cl-token-s" },
  { tag: tags.function(tags.definition(tags.variableName)), class: "cl-token-f" },
  { tag: [tags.operator, tags.meta], class: "cl-token-o" },
  { tag: tags.comment, class: "cl-token-c" },
]);

export function createEditor(text: string, language: string, run: () => void, onChange: () => void): Editor {
  const view = new EditorView({
    doc: text,
    extensions: [
      keymap.of(["Shift-Enter", "Mod-Enter"].map((key) => ({ key, run: () => (run(), true) }))),
      keymap.of([...defaultKeymap, ...historyKeymap, indentWithTab]),
      language === "cpp" ? cppLanguage : pythonLanguage,
      [history(), lineNumbers(), bracketMatching(), indentOnInput(), indentUnit.of("    ")],
      syntaxHighlighting(AS_IN_LISTINGS),
      EditorView.contentAttributes.of({ "aria-label": "Kernel source" }),
      EditorView.updateListener.of((update) => update.docChanged && onChange()),
    ],
  });
  return {
    element: view.dom,
    get text() {
      return view.state.doc.toString();
    },
    set text(insert: string) {
      view.dispatch({
        changes: { from: 0, to: view.state.doc.length, insert },
        annotations: isolateHistory.of("full"),
      });
    },
    goTo(line) {
      const { from } = view.state.doc.line(Math.min(Math.max(line, 1), view.state.doc.lines));
      const effects = EditorView.scrollIntoView(from, { y: "nearest", yMargin: 54 });
      view.dispatch({ selection: { anchor: from }, effects });
      view.focus();
    },
  };
}
