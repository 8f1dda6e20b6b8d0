// What the user has chosen. It lives in the URL, so a link, a reload and the Back button all keep it.

/** An empty string is the default. */
const DEFAULTS = {
  /** The index of a choice. */
  event: "",
  /** `t` and the index of a thread, `p` and a process id, or `n` and a name. */
  thread: "",
  /** The first and the last step of time, with a dash. */
  range: "",
  /** Frames from the root, with dots. */
  zoom: "",
  search: "",
  inverted: "",
  /** `table` for the functions. */
  view: "",
  /** A column's title, after a dash for the reverse order. */
  sort: "",
  /** `light` or `dark`. */
  theme: "",
};

/** @typedef {typeof DEFAULTS} State */

/** @returns {State} */
export const readState = () => ({ ...DEFAULTS, ...Object.fromEntries(new URLSearchParams(location.hash.slice(1))) });

/** @param {State} state @param {boolean} isNewEntry Whether Back should undo it. */
export function writeState(state, isNewEntry) {
  const hash = `#${new URLSearchParams(Object.entries(state).filter(([, value]) => value))}`;
  if (hash !== (location.hash || "#")) history[isNewEntry ? "pushState" : "replaceState"](null, "", hash);
}

/** @param {string} text @returns {[number, number]} */
export function parseRange(text) {
  const found = /^(\d+)-(\d+)$/.exec(text);
  return found ? [Number(found[1]), Number(found[2])] : [0, Infinity];
}
