// Sums the chosen samples: by path, by function, by thread and by time.

/** @import { Profile } from "./profile.js" */
/**
 * @typedef {{own: Float64Array, total: Float64Array, ownSamples: Float64Array, samples: Float64Array}} Weights By path.
 * @typedef {{before: number, after: number, isNoise: boolean}} Change Of a share.
 */

/** By thread: whether the picker's value includes it. @param {Profile} profile @param {string} value */
export const chooseThreads = (profile, value) =>
  profile.threads.map(({ name, pid }, index) => ["", `t${index}`, `p${pid}`, `n${name}`].includes(value));

/**
 * @param {Profile} profile @param {number} series @param {boolean[]} threads @param {[number, number]} range
 * @returns {Weights}
 */
export function weigh({ paths, slots, cells }, series, threads, [first, last]) {
  const isChosen = Uint8Array.from(slots, (slot) =>
    Number(slot.series === series && threads[slot.thread] && slot.step >= first && slot.step <= last),
  );
  const [own, ownSamples] = [0, 1].map(() => new Float64Array(paths.count));
  for (let cell = 0; cell < cells.slot.length; cell++) {
    if (!isChosen[cells.slot[cell]]) continue;
    own[cells.path[cell]] += cells.weight[cell];
    ownSamples[cells.path[cell]] += cells.samples[cell];
  }
  const [total, samples] = [own.slice(), ownSamples.slice()];
  for (let path = paths.count - 1; path > 0; path--) {
    total[paths.caller[path]] += total[path];
    samples[paths.caller[path]] += samples[path];
  }
  return { own, total, ownSamples, samples };
}

/** The weight of the stacks that have a matching frame, each once. @param {Profile} profile @param {Weights} weights @param {boolean[]} matches */
export function matchedWeight({ paths }, { total }, matches) {
  let sum = 0;
  for (let path = 1; path < paths.count; ) {
    const isMatch = matches[paths.frame[path]];
    if (isMatch) sum += total[path];
    path = isMatch ? paths.end[path] : path + 1;
  }
  return sum;
}

/** By frame. A recursive call counts once. @param {Profile} profile @param {Weights} weights */
export function weighFunctions({ paths, frames }, weights) {
  const [own, total, openUntil] = [0, 1, 2].map(() => new Float64Array(frames.length));
  for (let path = 1; path < paths.count; path++) {
    const frame = paths.frame[path];
    own[frame] += weights.own[path];
    if (path < openUntil[frame]) continue;
    total[frame] += weights.total[path];
    openUntil[frame] = paths.end[path];
  }
  return { own, total };
}

/**
 * Gives a function from a frame's weights before and after to its change. Its test for noise is that of
 * `prof diff`'s table, in profiler/src/analysis/comparison.rs.
 * @param {Profile} profile @param {[number, number]} series @param {Weights[]} sides
 */
export function changeJudge(profile, series, sides) {
  const [m, n] = sides.map(({ samples }, side) => samples[0] * profile.series[series[side]].efficiency);
  return /** @type {(weights: number[]) => Change} */ (weights) => {
    const [before, after] = sides.map(({ total }, side) => weights[side] / (total[0] || 1));
    const pooled = (before * m + after * n) / (m + n);
    const noise = profile.standardErrors * Math.sqrt(pooled * (1 - pooled) * (1 / m + 1 / n));
    return { before, after, isNoise: !(Math.abs(after - before) > noise) };
  };
}

/** By step of time. @param {Profile} profile @param {number} series @param {boolean[]} threads */
export function weighSteps({ slots, steps }, series, threads) {
  const weights = new Float64Array(steps);
  for (const slot of slots) if (slot.series === series && threads[slot.thread]) weights[slot.step] += slot.weight;
  return weights;
}

/** By thread. @param {Profile} profile @param {number} series */
export function weighThreads({ slots, threads }, series) {
  const weights = new Float64Array(threads.length);
  for (const slot of slots) if (slot.series === series) weights[slot.thread] += slot.weight;
  return weights;
}
