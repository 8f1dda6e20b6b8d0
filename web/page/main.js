// Ties the page together: controls change the state, and the state decides all that is shown.

import { Box } from "./boxes.js";
import { CHANGE_TINTS, MATCH_TINT, TINTS, changeColour, frameColour, kindOf, paint } from "./format.js";
import { amount, counted, create, element, percent, points, swatch, themeValue } from "./format.js";
import { Graph } from "./graph.js";
import { unpack } from "./profile.js";
import { parseRange, readState, writeState } from "./state.js";
import { showTable } from "./table.js";
import { Timeline } from "./timeline.js";
import { changeJudge, chooseThreads, matchedWeight, weigh, weighSteps, weighThreads } from "./weights.js";

/** @import { State } from "./state.js" */

/** Of each group in the thread picker. A longer list would freeze the browser. */
const MAX_OPTIONS = 1000;

const profile = await unpack(element("data").textContent);
const eventPicker = /** @type {HTMLSelectElement} */ (element("event"));
const threadPicker = /** @type {HTMLSelectElement} */ (element("thread"));
const searchField = /** @type {HTMLInputElement} */ (element("search"));
const prefersDark = matchMedia("(prefers-color-scheme: dark)");
const graph = new Graph((box) => change({ zoom: box.address }), describe);
const timeline = new Timeline(profile.stepNanoseconds, (range) => change({ range }));
let state = readState();

/**
 * Computes again only when one of the inputs has changed.
 * @template T @param {() => unknown[]} inputs @param {() => T} compute @returns {() => T}
 */
function cached(inputs, compute) {
  /** @type {{inputs: unknown[], value: T} | undefined} */
  let last;
  return () => {
    const now = inputs();
    if (!last?.inputs.every((input, index) => input === now[index])) last = { inputs: now, value: compute() };
    return last.value;
  };
}

const choice = () => profile.choices[parseInt(state.event)] ?? profile.choices[profile.chosen];
const isTime = () => profile.series[choice().series].isTime;
const isDark = () => (state.theme ? state.theme === "dark" : prefersDark.matches);

const selection = cached(() => [choice(), state.thread, state.range], () => {
  const { series, compared: pair } = choice();
  const threads = chooseThreads(profile, state.thread);
  const weightsOf = (/** @type {number} */ index) => weigh(profile, index, threads, parseRange(state.range));
  const compared = pair?.map(weightsOf) ?? [];
  return {
    shown: pair ? compared[pair.indexOf(series)] : weightsOf(series),
    compared,
    judge: pair && changeJudge(profile, pair, compared),
    steps: weighSteps(profile, series, threads),
  };
});

const root = cached(() => [selection(), state.inverted], () =>
  Box.root({ profile, ...selection(), isInverted: Boolean(state.inverted) }),
);
const zoomed = () => root().find(state.zoom);

/** By frame. Null without a search, or with a broken one. Only a pattern with capitals minds case. */
const matches = cached(() => [state.search], () => {
  try {
    const pattern = new RegExp(state.search, /\p{Lu}/u.test(state.search) ? "" : "i");
    return state.search ? profile.frames.map(({ name }, frame) => frame !== profile.paths.frame[0] && pattern.test(name)) : null;
  } catch {
    return null;
  }
});

const fillThreadPicker = cached(() => [choice()], () => {
  const weights = weighThreads(profile, choice().series);
  const whole = weights.reduce((sum, weight) => sum + weight, 0) || 1;
  /** @param {string} label @param {(thread: typeof profile.threads[0], index: number) => string[]} valueAndText */
  const group = (label, valueAndText) => {
    /** @type {Map<string, {text: string, weight: number}>} */
    const options = new Map();
    profile.threads.forEach((thread, index) => {
      const [value, text] = valueAndText(thread, index);
      const known = options.get(value);
      const weight = (known?.weight ?? 0) + weights[index];
      if (weights[index] > 0) options.set(value, { text: known && thread.tid !== thread.pid ? known.text : text, weight });
    });
    const heaviest = [...options].sort((a, b) => b[1].weight - a[1].weight).slice(0, MAX_OPTIONS);
    const nodes = heaviest.map(([value, { text, weight }]) => new Option(`${text} (${percent(weight / whole)})`, value));
    const extent = options.size > MAX_OPTIONS ? ` (the heaviest ${MAX_OPTIONS} of ${options.size})` : "";
    return Object.assign(create("optgroup", ...nodes), { label: label + extent });
  };
  threadPicker.replaceChildren(new Option("All threads", ""), group("By name", ({ name }) => [`n${name}`, name]));
  // Ids mean nothing across recordings.
  if (choice().compared) return;
  threadPicker.append(
    group("Processes", ({ name, pid }) => [`p${pid}`, `${name} ${pid}`]),
    group("Threads", ({ name, pid, tid }, index) => [`t${index}`, `${name} ${pid}/${tid}`]),
  );
});

/** The line under the graph: about the box under the pointer, or else the zoomed one. @param {Box} [box] */
function describe(box = zoomed()) {
  const [frame, { judge }] = [profile.frames[box.frame], selection()];
  const figures = [percent(box.weight / (root().weight || 1)), amount(box.weight, isTime()), counted(box.samples, "sample")];
  if (judge) {
    const change = judge(box.compared);
    figures[0] = `${percent(change.before)} → ${percent(change.after)} (${points(change)})`;
  }
  const kinds = [box.parent && frame.kind !== "user" && frame.kind, frame.isInlined && "inlined", frame.file];
  element("detail-name").textContent = frame.name;
  element("detail-figures").textContent = [...figures, ...kinds.filter(Boolean)].join(" · ");
}

function showControls() {
  const { shown } = selection();
  const found = matches();
  fillThreadPicker();
  eventPicker.selectedIndex = profile.choices.indexOf(choice());
  threadPicker.value = state.thread;
  if (searchField.value !== state.search) searchField.value = state.search;
  searchField.ariaInvalid = String(Boolean(state.search) && !found);
  element("matched").textContent = found
    ? `Matched ${percent(matchedWeight(profile, shown, found) / (shown.total[0] || 1))}`
    : state.search && "Not a regex";
  element("summary").textContent = `${counted(shown.samples[0], "sample")} · ${amount(shown.total[0], isTime())}`;
  element("theme").textContent = isDark() ? "Light" : "Dark";
  element("invert").ariaPressed = String(Boolean(state.inverted));
  element("show-graph").ariaPressed = String(!state.view);
  element("show-table").ariaPressed = String(Boolean(state.view));
  element("reset").toggleAttribute("disabled", !state.zoom && !state.range);
}

const kindsInUse = new Set(profile.frames.map(kindOf));

/** @param {number} lightness */
function showLegend(lightness) {
  const tints = selection().judge ? Object.entries(CHANGE_TINTS) : Object.entries(TINTS).filter(([kind]) => kindsInUse.has(kind));
  if (matches()) tints.push(["matched", MATCH_TINT]);
  element("legend").replaceChildren(...tints.map(([name, tint]) => create("span", swatch(paint(tint, lightness)), name)));
}

function render() {
  document.documentElement.dataset.theme = isDark() ? "dark" : "light";
  const [{ judge, steps }, found, lightness] = [selection(), matches(), Number(themeValue("lightness"))];
  showControls();
  showLegend(lightness);
  element("graph").hidden = Boolean(state.view);
  element("table").hidden = !state.view;
  if (profile.steps > 1) timeline.show(steps, parseRange(state.range));
  describe();
  if (state.view) {
    const view = { source: root().source, isTime: isTime(), judge, matches: found, sort: state.sort };
    const findInGraph = (/** @type {string} */ name) =>
      change({ view: "", zoom: "", search: `^${name.replace(/[$()*+.?[\\\]^{|}]/g, "\\$&")}$` });
    return showTable(view, (sort) => change({ sort }), findInGraph);
  }
  graph.show(zoomed(), (box) => {
    if (found?.[box.frame]) return paint(MATCH_TINT, lightness);
    return judge ? changeColour(judge(box.compared), lightness) : frameColour(profile.frames[box.frame], lightness);
  });
}

/** @param {Partial<State>} changes */
function change(changes, isNewEntry = true) {
  state = { ...state, ...changes };
  render();
  writeState(state, isNewEntry);
}

/** Zooms to the box that `next` gives for the zoomed one, if any. @param {(box: Box) => Box | null | undefined} next */
function move(next) {
  const box = next(zoomed());
  if (box) change({ zoom: box.address }, false);
}

const invert = () => change({ inverted: state.inverted ? "" : "1", zoom: "", view: "" });
const reset = () => change({ zoom: "", range: "" });
const inward = () => move((box) => box.children.toSorted((a, b) => b.weight - a.weight)[0]);
const outward = () => move((box) => box.parent);
const sideways = (/** @type {number} */ by) => move((box) => box.parent?.children[box.parent.children.indexOf(box) + by]);

/** @type {Record<string, () => void>} */
const KEYS = {
  "/": () => searchField.select(),
  i: invert,
  t: () => change({ view: state.view ? "" : "table" }),
  Escape: reset,
};
/** @type {Record<string, () => void>} */
const GRAPH_KEYS = {
  ArrowUp: () => (state.inverted ? outward() : inward()),
  ArrowDown: () => (state.inverted ? inward() : outward()),
  ArrowLeft: () => sideways(-1),
  ArrowRight: () => sideways(1),
};

addEventListener("keydown", (event) => {
  const isTyping = event.target instanceof HTMLInputElement || event.target instanceof HTMLSelectElement;
  const action = KEYS[event.key] ?? (state.view ? undefined : GRAPH_KEYS[event.key]);
  if (!action || isTyping || event.ctrlKey || event.altKey || event.metaKey) return;
  event.preventDefault();
  action();
});
addEventListener("popstate", () => {
  state = readState();
  render();
});
addEventListener("resize", render);
prefersDark.addEventListener("change", render);
eventPicker.onchange = () => change({ event: String(eventPicker.selectedIndex) });
threadPicker.onchange = () => change({ thread: threadPicker.value });
searchField.oninput = () => change({ search: searchField.value }, false);
element("invert").onclick = invert;
element("reset").onclick = reset;
element("show-graph").onclick = () => change({ view: "" });
element("show-table").onclick = () => change({ view: "table" });
element("theme").onclick = () => change({ theme: isDark() ? "light" : "dark" }, false);

document.title = element("title").textContent = profile.title;
eventPicker.append(...profile.choices.map(({ label }) => new Option(label)));
element("notes").append(...profile.notes.map((note) => create("div", `Note: ${note}`)));
element("timeline").hidden = profile.steps <= 1;
render();
document.body.dataset.ready = "true";
