// Uses a page in Chromium as a person would, and prints what it then shows: drive.js PAGE STEP...
// A step is a verb and its words, with tabs between them. It fails if the page throws, opens a dialog,
// or asks for anything but files.

import { execFileSync } from "node:child_process";
import { pathToFileURL } from "node:url";
import { chromium } from "playwright-core";

const ROW_PIXELS = 18;

const [file, ...steps] = process.argv.slice(2);
const browser = await chromium.launch({
  executablePath: process.env.CHROMIUM ?? execFileSync("which", ["chromium"], { encoding: "utf8" }).trim(),
  chromiumSandbox: process.getuid?.() !== 0,
  args: ["--disable-gpu", "--disable-quic"],
});
const page = await browser.newPage({ viewport: { width: 1200, height: 700 }, offline: true });
/** @type {string[]} */
const problems = [];
page.on("pageerror", (error) => problems.push(String(error.stack)));
page.on("dialog", (dialog) => {
  problems.push(`a dialog: ${dialog.message()}`);
  dialog.dismiss();
});
page.on("request", (request) => /^(file|blob|data):/.test(request.url()) || problems.push(`a request: ${request.url()}`));

/** A place in an element, in parts of its width. @param {string} selector @param {string} part */
async function across(selector, part) {
  const box = await page.locator(selector).boundingBox();
  if (!box) throw new Error(`${selector} is hidden`);
  return { ...box, x: box.x + Number(part) * box.width };
}

/** Rows count from the root. @param {string} part @param {string} row */
async function pointAt(part, row) {
  const { x, y, height } = await across("#flames", part);
  const fromRoot = (Number(row) + 0.5) * ROW_PIXELS;
  const hangs = (await page.getAttribute("#invert", "aria-pressed")) === "true";
  await page.mouse.move(x, hangs ? y + fromRoot : y + height - fromRoot);
}

/** The longest that the page takes over one of these keys, until it is painted. @param {string[]} keys */
async function slowestKey(keys) {
  let slowest = 0;
  for (const key of keys) {
    const start = performance.now();
    dispatchEvent(new KeyboardEvent("keydown", { key }));
    // Reading a pixel makes the canvas draw now.
    /** @type {HTMLCanvasElement} */ (document.getElementById("flames")).getContext("2d")?.getImageData(0, 0, 1, 1);
    slowest = Math.max(slowest, performance.now() - start);
    await new Promise(requestAnimationFrame);
  }
  return slowest;
}

/** @param {string} selector */
const text = async (selector) => (await page.locator(selector).allInnerTexts()).join("|").replace(/\s+/g, " ");

/** @type {Record<string, (...words: string[]) => Promise<unknown>>} */
const ACTIONS = {
  wait: (selector) => page.waitForSelector(selector, { state: "attached" }),
  click: (selector) => page.click(selector),
  fill: (selector, value) => page.fill(selector, value),
  press: (key) => page.keyboard.press(key),
  upload: (selector, path) => page.setInputFiles(selector, path),
  point: pointAt,
  back: () => page.goBack(),
  reload: () => page.reload().then(() => page.waitForSelector("[data-ready]")),
  async zoom(part, row) {
    await pointAt(part, row);
    await page.mouse.down();
    await page.mouse.up();
  },
  async select(selector, label) {
    const index = (await page.locator(`${selector} option`).allTextContents()).findIndex((text) => text.includes(label));
    await page.selectOption(selector, { index });
  },
  async drag(from, to) {
    const [start, end] = [await across("#timeline", from), await across("#timeline", to)];
    await page.mouse.move(start.x, start.y + 30);
    await page.mouse.down();
    await page.mouse.move(end.x, end.y + 30, { steps: 3 });
    await page.mouse.up();
  },
};

/** Each prints a line. @type {Record<string, (...words: string[]) => Promise<unknown>>} */
const QUESTIONS = {
  text,
  background: () => page.evaluate(() => getComputedStyle(document.body).backgroundColor),
  slowest: (...keys) => page.evaluate(slowestKey, keys),
  /** The red, green and blue of the canvas, in a graph that stands. */
  colour: (part, row) =>
    page.evaluate(([part, fromRoot]) => {
      const canvas = /** @type {HTMLCanvasElement} */ (document.getElementById("flames"));
      return canvas.getContext("2d")?.getImageData(part * canvas.width, canvas.height - fromRoot, 1, 1).data.slice(0, 3).join(" ");
    }, [Number(part), Number(row) * ROW_PIXELS + 2]),
};

try {
  await page.goto(pathToFileURL(file).href);
  for (const [verb, ...words] of steps.map((step) => step.split("\t"))) {
    if (verb in QUESTIONS) console.log(await QUESTIONS[verb](...words));
    else await ACTIONS[verb](...words);
  }
} finally {
  await browser.close();
  problems.forEach((problem) => console.error(problem));
}
process.exitCode = problems.length > 0 ? 1 : 0;
