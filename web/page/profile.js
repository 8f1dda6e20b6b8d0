// Unpacks the profile. profiler/src/view/page/pack.rs describes its layout.

/**
 * @typedef {{name: string, kind: string, isInlined: boolean, file: string}} Frame
 * @typedef {{label: string, series: number, compared: [number, number] | null}} Choice
 * @typedef {object} Head
 * @property {string} title
 * @property {Choice[]} choices
 * @property {number} chosen
 * @property {string[]} notes
 * @property {{isTime: boolean, efficiency: number}[]} series `efficiency` turns samples into effective ones.
 * @property {{name: string, pid: number, tid: number}[]} threads
 * @property {[string, string, boolean, string][]} frames
 * @property {number} steps
 * @property {number} stepNanoseconds
 * @property {number} standardErrors
 * @typedef {Awaited<ReturnType<typeof unpack>>} Profile
 */

/** @param {string} part */
async function inflate(part) {
  const text = atob(part);
  const bytes = new Uint8Array(text.length);
  for (let i = 0; i < text.length; i++) bytes[i] = text.charCodeAt(i);
  const stream = new Blob([bytes]).stream().pipeThrough(new DecompressionStream("deflate-raw"));
  return new Uint8Array(await new Response(stream).arrayBuffer());
}

/** @param {Uint8Array} bytes */
function decodeNumbers(bytes) {
  const numbers = new Float64Array(bytes.length);
  let count = 0;
  for (let i = 0, scale = 1; i < bytes.length; i++) {
    numbers[count] += (bytes[i] & 127) * scale;
    scale = bytes[i] < 128 ? 1 : scale * 128;
    if (bytes[i] < 128) count++;
  }
  return numbers.subarray(0, count);
}

/**
 * Path 0 is empty. A path's callees follow it, up to its `end`.
 * @param {Float64Array} frames @param {Float64Array} climbs @param {number} rootFrame
 */
function buildPaths(frames, climbs, rootFrame) {
  const count = frames.length + 1;
  const [frame, caller, end] = [0, 1, 2].map(() => new Int32Array(count));
  frame[0] = rootFrame;
  frame.set(frames, 1);
  end.fill(count);
  for (let path = 1; path < count; path++) {
    let open = path - 1;
    for (let climb = climbs[path - 1]; climb > 0; climb--, open = caller[open]) end[open] = path;
    caller[path] = open;
  }
  return { count, frame, caller, end };
}

/** @param {Float64Array[]} columns @param {{least: number}[]} slots */
function buildCells([cellCounts, distances, samples, weight], slots) {
  const [path, slot] = [0, 1].map(() => new Int32Array(samples.length));
  for (let index = 0, cell = 0; index < cellCounts.length; index++) {
    for (let left = cellCounts[index], current = 0; left > 0; left--, cell++) {
      current += distances[cell];
      path[cell] = index;
      slot[cell] = current;
      weight[cell] += samples[cell] * slots[current].least;
    }
  }
  return { path, slot, samples, weight };
}

/** @param {string} text */
export async function unpack(text) {
  const [json, ...columns] = await Promise.all(text.split("\n").map(inflate));
  const head = /** @type {Head} */ (JSON.parse(new TextDecoder().decode(json)));
  const [pathFrames, climbs, slotColumn, ...cellColumns] = columns.map(decodeNumbers);

  /** @type {Frame[]} */
  const frames = head.frames.map(([name, kind, isInlined, file]) => ({ name, kind, isInlined, file }));
  const paths = buildPaths(pathFrames, climbs, frames.length);
  frames.push({ name: "all", kind: "thread", isInlined: false, file: "" });
  const slots = Array.from({ length: slotColumn.length / 4 }, (_, index) => {
    const [series, thread, step, least] = slotColumn.subarray(4 * index, 4 * index + 4);
    return { series, thread, step, least, weight: 0 };
  });
  const cells = buildCells(cellColumns, slots);
  cells.slot.forEach((slot, cell) => (slots[slot].weight += cells.weight[cell]));
  return { ...head, frames, paths, slots, cells };
}
