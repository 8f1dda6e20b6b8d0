// The sortable table of functions.

import { amount, counted, create, element, frameColour, percent, points, swatch, themeValue } from "./format.js";
import { weighFunctions } from "./weights.js";

/** @import { Source } from "./boxes.js" */
/** @import { Change } from "./weights.js" */
/**
 * @typedef {{title: string, key: (frame: number) => number | string, text: (frame: number) => string}} Column
 * @typedef {object} TableView
 * @property {Source} source
 * @property {boolean} isTime
 * @property {((weights: number[]) => Change) | null} judge
 * @property {boolean[] | null} matches
 * @property {string} sort
 */

const MAX_ROWS = 500;

/** The columns of numbers, and a test for whether a frame has any. @param {TableView} view */
function numberColumns({ source: { profile, shown, compared }, isTime, judge }) {
  const [sums, ...sides] = [shown, ...compared].map((weights) => weighFunctions(profile, weights));
  const columns = /** @type {const} */ ([["Self", "own"], ["Total", "total"]]).flatMap(([title, part]) => {
    const key = (/** @type {number} */ frame) => sums[part][frame];
    /** @type {Column} */
    const share = { title, key, text: (frame) => percent(key(frame) / (shown.total[0] || 1)) };
    /** @type {Column} */
    const size = { title: `${title} ${isTime ? "time" : "count"}`, key, text: (frame) => amount(key(frame), isTime) };
    if (!judge) return [share, size];
    const change = (/** @type {number} */ frame) => judge(sides.map((side) => side[part][frame]));
    const growth = (/** @type {number} */ frame) => change(frame).after - change(frame).before;
    return [share, { ...size, title: `${title} change`, key: growth, text: (/** @type {number} */ frame) => points(change(frame)) }];
  });
  return { columns, isUsed: (/** @type {number} */ frame) => [sums, ...sides].some(({ total }) => total[frame] > 0) };
}

/** @param {TableView} view @param {(sort: string) => void} onSort @param {(name: string) => void} onChoose */
export function showTable(view, onSort, onChoose) {
  const { frames } = view.source.profile;
  const { columns: numbers, isUsed } = numberColumns(view);
  const names = /** @type {const} */ ([["Function", "name"], ["File", "file"]]).map(([title, field]) => {
    const text = (/** @type {number} */ frame) => frames[frame][field];
    return { title, key: text, text };
  });
  const columns = [...numbers, ...names];
  const sorted = columns.find(({ title }) => title === view.sort.replace(/^-/, "")) ?? columns[0];
  const isReversed = view.sort.startsWith("-");
  const descends = numbers.includes(sorted) !== isReversed;

  const isListed = (/** @type {number} */ frame) =>
    frames[frame].kind !== "thread" && isUsed(frame) && (view.matches?.[frame] ?? true);
  const rows = [...frames.keys()].filter(isListed).map((frame) => ({ frame, key: sorted.key(frame) }));
  rows.sort((a, b) => (Number(a.key > b.key) - Number(a.key < b.key)) * (descends ? -1 : 1));

  const cell = (/** @type {string} */ tag, /** @type {Column} */ column, /** @type {string | Node} */ content) =>
    Object.assign(create(tag, content), { className: numbers.includes(column) ? "number" : "" });
  const heading = (/** @type {Column} */ column) => {
    const node = cell("th", column, create("button", column.title));
    if (column === sorted) node.ariaSort = descends ? "descending" : "ascending";
    node.onclick = () => onSort(column === sorted && !isReversed ? `-${column.title}` : column.title);
    return node;
  };
  const lightness = Number(themeValue("lightness"));
  const row = (/** @type {{frame: number}} */ { frame }) => {
    const cells = columns.map((column) => cell("td", column, column.text(frame)));
    cells[numbers.length].prepend(swatch(frameColour(frames[frame], lightness)));
    cells[numbers.length].title = frames[frame].name;
    if (frames[frame].isInlined) cells[numbers.length].append(" (inlined)");
    return Object.assign(create("tr", ...cells), { onclick: () => onChoose(frames[frame].name) });
  };
  element("columns").replaceChildren(...columns.map(heading));
  element("rows").replaceChildren(...rows.slice(0, MAX_ROWS).map(row));
  element("more").textContent =
    rows.length > MAX_ROWS ? `${counted(rows.length - MAX_ROWS, "more function")}: search, or sort, to see them.` : "";
}
