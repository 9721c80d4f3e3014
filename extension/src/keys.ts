/** Which keys stay in the explorer. A notebook has a command for nearly all: `x` cuts a cell, and Ctrl+Z undoes one. */

export function isForText({ target }: KeyboardEvent): boolean {
  return target instanceof HTMLElement && (target.isContentEditable || target.matches("input, select, textarea"));
}

/** Saving and the palette work everywhere. Shift+Enter and other chords do too, except where text is being edited. */
function isForNotebook(event: KeyboardEvent): boolean {
  const [key, command] = [event.key.toLowerCase(), event.ctrlKey || event.metaKey];
  if (command && (key === "s" || (key === "c" && event.shiftKey))) return true;
  if (isForText(event) || (command && ["z", "y"].includes(key))) return false;
  return command || event.altKey || (event.shiftKey && key === "enter");
}

export function keepKeys(viewer: HTMLElement): void {
  viewer.addEventListener("keydown", (event) => isForNotebook(event) || event.stopPropagation());
  window.addEventListener("keydown", warnJupyterLab, { capture: true }); // The same listener is added only once.
}

/** JupyterLab takes keys at the document, on their way down. Only this attribute stops it. */
function warnJupyterLab(event: KeyboardEvent): void {
  const viewer = event.target instanceof Element ? event.target.closest(".cl-viewer") : null;
  viewer?.toggleAttribute("data-lm-suppress-shortcuts", !isForNotebook(event));
}
