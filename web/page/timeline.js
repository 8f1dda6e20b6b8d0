// The weight over time, on which dragging selects a range.

import { clearCanvas, duration, element, themeValue } from "./format.js";

export class Timeline {
  #canvas = element("timeline");
  /** @type {Float64Array} */
  #weights = new Float64Array(1);
  #stepNanoseconds;
  /** Where the drag began. @type {number | undefined} */
  #anchor;

  /** @param {number} stepNanoseconds @param {(range: string) => void} onSelect A click selects everything. */
  constructor(stepNanoseconds, onSelect) {
    this.#stepNanoseconds = stepNanoseconds;
    this.#canvas.addEventListener("pointerdown", (event) => {
      this.#canvas.setPointerCapture(event.pointerId);
      this.#anchor = event.offsetX;
    });
    this.#canvas.addEventListener("pointermove", ({ offsetX }) => {
      if (this.#anchor !== undefined) this.show(this.#weights, this.#between(this.#anchor, offsetX));
    });
    this.#canvas.addEventListener("pointerup", ({ offsetX }) => {
      const anchor = this.#anchor;
      this.#anchor = undefined;
      if (anchor !== undefined) onSelect(Math.abs(offsetX - anchor) < 3 ? "" : this.#between(anchor, offsetX).join("-"));
    });
  }

  /** @param {number} from @param {number} to @returns {[number, number]} */
  #between(from, to) {
    const steps = this.#weights.length;
    const stepAt = (/** @type {number} */ x) =>
      Math.max(0, Math.min(steps - 1, Math.floor((x / this.#canvas.clientWidth) * steps)));
    return [stepAt(Math.min(from, to)), stepAt(Math.max(from, to))];
  }

  /** @param {Float64Array} weights By step. @param {[number, number]} range */
  show(weights, [first, last]) {
    this.#weights = weights;
    const { clientWidth: width, clientHeight: height } = this.#canvas;
    const pen = clearCanvas(this.#canvas, width, height);
    const [stepWidth, labelHeight] = [width / weights.length, 17];
    // Several steps make a bar, as one step of a short recording often has no sample.
    const stepsInBar = Math.ceil(5 / stepWidth);
    const bars = new Float64Array(Math.ceil(weights.length / stepsInBar));
    weights.forEach((weight, step) => (bars[Math.floor(step / stepsInBar)] += weight));
    const scale = (height - labelHeight) / (Math.max(...bars) || 1);
    pen.fillStyle = themeValue("accent");
    bars.forEach((weight, bar) => {
      const step = bar * stepsInBar;
      pen.globalAlpha = step + stepsInBar > first && step <= last ? 0.75 : 0.2;
      if (weight > 0) pen.fillRect(step * stepWidth, height, stepsInBar * stepWidth - 1, -Math.max(1, weight * scale));
    });

    const timeOf = (/** @type {number} */ step) => duration(step * this.#stepNanoseconds);
    pen.globalAlpha = 0.15;
    if (last !== Infinity) pen.fillRect(first * stepWidth, 0, (last + 1 - first) * stepWidth, height);
    pen.globalAlpha = 1;
    pen.fillStyle = themeValue("dim");
    pen.fillText(last === Infinity ? "Drag to select a range" : `${timeOf(first)} to ${timeOf(last + 1)}`, 6, 10);
    pen.textAlign = "right";
    pen.fillText(timeOf(weights.length), width - 6, 10);
  }
}
