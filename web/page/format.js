// Numbers as text, frames as colours, and the few things that all parts of the page do with the document.

/** @import { Frame } from "./profile.js" */
/** @import { Change } from "./weights.js" */

/** The hue and saturation of each kind of frame. @type {Record<string, [number, number]>} */
export const TINTS = {
  user: [44, 85],
  kernel: [12, 85],
  inlined: [200, 65],
  jit: [125, 45],
  cut: [262, 60],
  merged: [170, 15],
  thread: [220, 6],
};
/** @type {Record<string, [number, number]>} */
export const CHANGE_TINTS = { grew: [4, 90], shrank: [215, 90], "within noise": [220, 4] };
/** @type {[number, number]} */
export const MATCH_TINT = [312, 90];

/** @param {Frame} frame */
export const kindOf = (frame) => (frame.isInlined ? "inlined" : frame.kind);

/** @param {[number, number]} tint @param {number} lightness */
export const paint = ([hue, saturation], lightness) => `hsl(${hue} ${saturation}% ${lightness}%)`;

/** Neighbours differ a little, and a name always has the same shade. @param {Frame} frame @param {number} lightness */
export function frameColour(frame, lightness) {
  let hash = 0;
  for (const character of frame.name.slice(-24)) hash = (hash * 31 + character.charCodeAt(0)) % 9973;
  const [hue, saturation] = TINTS[kindOf(frame)];
  return paint([hue + (hash % 11) - 5, saturation], lightness + (hash % 9) - 4);
}

/** The larger the change is for the frame, the stronger. @param {Change} change @param {number} lightness */
export function changeColour({ before, after, isNoise }, lightness) {
  if (isNoise) return paint(CHANGE_TINTS["within noise"], lightness + (lightness > 50 ? 12 : -6));
  const strength = Math.abs(after - before) / Math.max(after, before);
  const [hue, saturation] = CHANGE_TINTS[after > before ? "grew" : "shrank"];
  return paint([hue, saturation * (0.5 + strength / 2)], lightness + (lightness > 50 ? 9 - 18 * strength : 12 * strength));
}

/** @param {number} share */
export const percent = (share) => (share > 0 && share < 0.00005 ? "<0.01%" : `${(100 * share).toFixed(2)}%`);

/** @param {number} number @param {string} noun */
export const counted = (number, noun) => `${number.toLocaleString("en")} ${noun}${number === 1 ? "" : "s"}`;

/** @param {number} nanoseconds */
export function duration(nanoseconds) {
  const unit = Math.min(3, Math.floor(Math.log10(Math.max(1, nanoseconds)) / 3));
  return `${(nanoseconds / 1000 ** unit).toFixed(unit ? 2 : 0)} ${["ns", "µs", "ms", "s"][unit]}`;
}

/** @param {number} weight @param {boolean} isTime */
export const amount = (weight, isTime) => (isTime ? duration(weight) : counted(weight, "event"));

/** With `~` if it is within noise. @param {Change} change */
export const points = ({ before, after, isNoise }) =>
  `${isNoise ? "~ " : ""}${after < before ? "" : "+"}${(100 * (after - before)).toFixed(2)}%`;

/** @param {string} id */
export const element = (id) => /** @type {HTMLElement} */ (document.getElementById(id));

/** @param {string} name */
export const themeValue = (name) => getComputedStyle(document.documentElement).getPropertyValue(`--${name}`);

/** Strings become text, never markup. @param {string} tag @param {(string | Node)[]} children */
export function create(tag, ...children) {
  const node = document.createElement(tag);
  node.append(...children);
  return node;
}

/** @param {string} colour */
export function swatch(colour) {
  const node = create("i");
  node.style.background = colour;
  return node;
}

/** A blank canvas, as sharp as the screen. @param {HTMLElement} node @param {number} width @param {number} height */
export function clearCanvas(node, width, height) {
  const canvas = /** @type {HTMLCanvasElement} */ (node);
  [canvas.width, canvas.height] = [width * devicePixelRatio, height * devicePixelRatio];
  const pen = /** @type {CanvasRenderingContext2D} */ (canvas.getContext("2d"));
  pen.scale(devicePixelRatio, devicePixelRatio);
  pen.font = "12px system-ui, sans-serif";
  pen.textBaseline = "middle";
  return pen;
}
