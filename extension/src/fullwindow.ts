/**
 * "Fill the window". The viewer moves out of its notebook to the end of the page, where the notebook's keys do not
 * apply and the palette and dialogs can still open above it. What it covers cannot take the focus.
 */

import { keepingPlaces } from "./dom";

export class FullWindow {
  on = false;
  private covered: HTMLElement | null = null;

  constructor(
    private frame: HTMLElement,
    private home: HTMLElement,
  ) {}

  toggle(): void {
    if (this.on) return this.leave();
    this.on = true;
    this.home.style.minHeight = `${this.home.offsetHeight}px`; // So that the notebook does not scroll.
    this.frame.classList.add("cl-full-window");
    keepingPlaces(this.frame, () => document.body.append(this.frame));
    this.covered = this.home.closest<HTMLElement>("body > *");
    if (this.covered) this.covered.inert = true;
    document.addEventListener("keydown", this.takeStrayKey);
  }

  leave(): void {
    if (!this.on) return;
    this.on = false;
    if (this.covered) this.covered.inert = false;
    document.removeEventListener("keydown", this.takeStrayKey);
    this.frame.classList.remove("cl-full-window");
    keepingPlaces(this.frame, () => this.home.append(this.frame));
    this.home.style.minHeight = "";
  }

  /** The palette and dialogs leave the focus nowhere as they close. */
  private takeStrayKey = (event: KeyboardEvent): void => {
    const explorer = this.frame.querySelector<HTMLElement>(".cl-explorer");
    if (event.target !== document.body || !explorer || event.ctrlKey || event.metaKey) return;
    explorer.focus();
    explorer.dispatchEvent(new KeyboardEvent("keydown", { key: event.key }));
  };
}
