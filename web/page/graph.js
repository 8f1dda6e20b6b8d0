// Draws boxes on a canvas, and tells which one the pointer is on. The canvas is as large as the window,
// and an empty element scrolls above it, since a stack may be taller than a canvas can be.

import { clearCanvas, element, themeValue } from "./format.js";

/** @import { Box } from "./boxes.js" */
/** @typedef {{box: Box | null, x: number, width: number}} Placed Without a box, a run of those too narrow to draw. */

const ROW_PIXELS = 18;
const MIN_BOX_PIXELS = 0.5;
const MIN_LABEL_PIXELS = 26;

export class Graph {
  #scroller = element("scroller");
  /** By depth. @type {Placed[][]} */
  #rows = [];
  /** @type {Box | undefined} */
  #zoomed;
  /** @type {(box: Box) => string} */
  #colourOf = () => "";

  /** @param {(box: Box) => void} onClick @param {(box: Box | undefined) => void} onHover */
  constructor(onClick, onHover) {
    this.#scroller.addEventListener("scroll", () => this.#draw());
    this.#scroller.addEventListener("pointerleave", () => onHover(undefined));
    this.#scroller.addEventListener("pointermove", (event) => {
      const box = this.#boxAt(event);
      this.#scroller.style.cursor = box ? "pointer" : "";
      this.#scroller.title = box ? box.source.profile.frames[box.frame].name : "";
      onHover(box);
    });
    this.#scroller.addEventListener("click", (event) => {
      const box = this.#boxAt(event);
      if (box) onClick(box);
    });
  }

  /** @param {Box} zoomed @param {(box: Box) => string} colourOf */
  show(zoomed, colourOf) {
    const { clientWidth, clientHeight } = this.#scroller;
    const [scrolled, hasMoved] = [this.#scrolled(), zoomed !== this.#zoomed];
    [this.#zoomed, this.#colourOf] = [zoomed, colourOf];
    this.#place(zoomed, clientWidth);
    element("spacer").style.height = `${this.#rows.length * ROW_PIXELS}px`;

    // Rows stay where they are, unless that leaves little room for what the zoomed box calls.
    const [start, best] = [zoomed.depth * ROW_PIXELS, this.#pastTrunk(clientWidth, clientHeight)];
    const wanted = hasMoved && (scrolled < best || scrolled > start) ? best : scrolled;
    this.#scroller.scrollTop = this.#hangs() ? wanted : this.#scroller.scrollHeight - clientHeight - wanted;
    this.#draw();
  }

  /** How far to scroll, so that the trunk hides no labelled box that could be in view. @param {number} width @param {number} height */
  #pastTrunk(width, height) {
    const lastRowWith = (/** @type {number} */ least) =>
      this.#rows.findLastIndex((row) => row.some((placed) => placed.box && placed.width >= least));
    const [trunk, top] = [lastRowWith(0.9 * width), lastRowWith(MIN_LABEL_PIXELS)];
    return Math.max(0, Math.min((trunk - 3) * ROW_PIXELS, (top + 2) * ROW_PIXELS - height));
  }

  /** An inverted graph hangs from the top. */
  #hangs() {
    return this.#zoomed?.source.isInverted ?? true;
  }

  /** How far the root is out of view. */
  #scrolled() {
    const { scrollTop, scrollHeight, clientHeight } = this.#scroller;
    return this.#hangs() ? scrollTop : scrollHeight - clientHeight - scrollTop;
  }

  /** @param {Box} zoomed @param {number} fullWidth */
  #place(zoomed, fullWidth) {
    this.#rows = zoomed.lineage.map((box) => [{ box, x: 0, width: fullWidth }]);
    for (let row = this.#rows[zoomed.depth]; row.length > 0; this.#rows.push(row)) {
      row = row.flatMap(({ box: parent, x: start }) => {
        /** @type {Placed[]} */
        const placed = [];
        for (const box of parent?.children ?? []) {
          const width = (box.weight / zoomed.weight) * fullWidth;
          const last = placed.at(-1);
          if (width < MIN_BOX_PIXELS && last?.box === null) last.width += width;
          else placed.push({ box: width < MIN_BOX_PIXELS ? null : box, x: start, width });
          start += width;
        }
        return placed;
      });
    }
  }

  /** @param {MouseEvent} event */
  #boxAt({ clientX, clientY }) {
    const { left, top } = this.#scroller.getBoundingClientRect();
    const fromRoot = this.#hangs() ? clientY - top : top + this.#scroller.clientHeight - clientY;
    const row = this.#rows[Math.floor((fromRoot + this.#scrolled()) / ROW_PIXELS)];
    return row?.find(({ x, width }) => clientX - left >= x && clientX - left < x + width)?.box ?? undefined;
  }

  #draw() {
    const { clientWidth, clientHeight } = this.#scroller;
    const [canvas, scrolled] = [element("flames"), this.#scrolled()];
    const [ink, filler] = [themeValue("text"), themeValue("line")];
    Object.assign(canvas.style, { width: `${clientWidth}px`, height: `${clientHeight}px` });
    const pen = clearCanvas(canvas, clientWidth, clientHeight);
    this.#rows.forEach((row, depth) => {
      const fromRoot = depth * ROW_PIXELS - scrolled;
      if (fromRoot < -ROW_PIXELS || fromRoot > clientHeight) return;
      const y = this.#hangs() ? fromRoot : clientHeight - fromRoot - ROW_PIXELS;
      pen.globalAlpha = depth < (this.#zoomed?.depth ?? 0) ? 0.55 : 1;
      for (const { box, x, width } of row) {
        pen.fillStyle = box ? this.#colourOf(box) : filler;
        pen.fillRect(x, y, width > 2 ? width - 1 : width, ROW_PIXELS - 1);
        if (!box || width < MIN_LABEL_PIXELS) continue;
        pen.fillStyle = ink;
        pen.fillText(fitted(pen, box.source.profile.frames[box.frame].name, width - 7), x + 3, y + ROW_PIXELS / 2);
      }
    });
  }
}

/**
 * A name that is too long first loses its packages or namespaces, and then its end.
 * @param {CanvasRenderingContext2D} pen @param {string} fullName @param {number} room
 */
function fitted(pen, fullName, room) {
  // No letter is narrower than this, so the rest of a huge name need not be measured.
  const narrowest = 3;
  if (fullName.length * narrowest <= room && pen.measureText(fullName).width <= room) return fullName;
  const name = fullName.replace(/^([\w.-]+\/)+(?=\w+\.)|^(\w+::)+(?=\w+::|\w+<)/, "");
  let [text, length] = [name, name.length];
  if (length * narrowest > room) length = Math.floor(room / narrowest);
  for (;;) {
    if (length < name.length) text = `${name.slice(0, length).replace(/[\ud800-\udbff]$/, "")}…`;
    const { width } = pen.measureText(text);
    if (width <= room || length <= 1) return text;
    length = Math.min(length - 1, Math.floor((length * room) / width));
  }
}
