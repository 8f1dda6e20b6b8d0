// The tree that is drawn. A box finds its children when it is first wide enough to show them, so the
// cost of a picture follows its size, and not that of the profile.

/** @import { Profile } from "./profile.js" */
/** @import { Weights } from "./weights.js" */
/** @typedef {{profile: Profile, shown: Weights, compared: Weights[], isInverted: boolean}} Source */

export class Box {
  /** @type {Box[] | undefined} */
  #children;

  /** @param {Source} source @param {Box | null} parent @param {number} frame */
  constructor(source, parent, frame) {
    this.source = source;
    this.parent = parent;
    this.frame = frame;
    /** @type {number} */
    this.depth = parent ? parent.depth + 1 : 0;
    this.weight = this.samples = 0;
    /** Before and after, in a differential graph. */
    this.compared = source.compared.map(() => 0);
    /** Its path. Inverted: in pairs, where each of its stacks ends and the path that is next outward. @type {number[]} */
    this.paths = [];
  }

  /** @param {Source} source */
  static root(source) {
    const root = new Box(source, null, source.profile.paths.frame[0]);
    root.#add(0, "total", "samples");
    if (!source.isInverted) root.paths.push(0);
    const isEnd = (/** @type {number} */ path) =>
      source.shown.own[path] > 0 || source.compared.some(({ own }) => own[path] > 0);
    for (let path = 1; source.isInverted && path < source.profile.paths.count; path++) {
      if (isEnd(path)) root.paths.push(path, path);
    }
    return root;
  }

  /** @param {number} path @param {"own" | "total"} weight @param {"ownSamples" | "samples"} samples */
  #add(path, weight, samples) {
    const { shown, compared } = this.source;
    this.weight += shown[weight][path];
    this.samples += shown[samples][path];
    for (let side = 0; side < compared.length; side++) this.compared[side] += compared[side][weight][path];
  }

  #callees() {
    const { frame, end } = this.source.profile.paths;
    const boxes = [];
    for (let path = this.paths[0] + 1; path < end[this.paths[0]]; path = end[path]) {
      const box = new Box(this.source, this, frame[path]);
      box.#add(path, "total", "samples");
      box.paths.push(path);
      boxes.push(box);
    }
    return boxes;
  }

  #callers() {
    const { frame, caller } = this.source.profile.paths;
    /** @type {Map<number, Box>} */
    const boxes = new Map();
    for (let i = 0; i < this.paths.length; i += 2) {
      const path = this.paths[i + 1];
      let box = boxes.get(frame[path]);
      if (!box) boxes.set(frame[path], (box = new Box(this.source, this, frame[path])));
      box.#add(this.paths[i], "own", "ownSamples");
      if (caller[path] !== 0) box.paths.push(this.paths[i], caller[path]);
    }
    this.paths = [];
    return [...boxes.values()];
  }

  /** By name, which keeps two graphs alike. Inverted, the heaviest is first. */
  get children() {
    if (!this.#children) {
      const { isInverted, profile } = this.source;
      const name = (/** @type {Box} */ box) => profile.frames[box.frame].name;
      this.#children = (isInverted ? this.#callers() : this.#callees()).filter((box) => box.weight > 0);
      this.#children.sort((a, b) => (isInverted ? b.weight - a.weight : name(a) < name(b) ? -1 : 1));
    }
    return this.#children;
  }

  /** From the root to this one. */
  get lineage() {
    /** @type {Box[]} */
    const boxes = [this];
    for (let box = this.parent; box; box = box.parent) boxes.push(box);
    return boxes.reverse();
  }

  /** As the URL has it. */
  get address() {
    return this.lineage.slice(1).map((box) => box.frame).join(".");
  }

  /** The box at an address, or the last one on the way that exists. @param {string} address */
  find(address) {
    let box = /** @type {Box} */ (this);
    for (const frame of address.split(".")) {
      const next = box.children.find((child) => String(child.frame) === frame);
      if (!next) break;
      box = next;
    }
    return box;
  }
}
