// main calls outer, which calls heavy and light. They spin in leaf, in the ratio 3:1.
// It runs for as many seconds of CPU time as its argument says.

function leaf(turns) {
  let sum = 1;
  for (let turn = 0; turn < turns; turn++) sum = (Math.imul(sum, 31) + turn) ^ (sum >>> 7);
  return sum;
}

function heavy(turns) {
  return leaf(3 * turns) + 1;
}

function light(turns) {
  return leaf(turns) + 1;
}

function outer(turns) {
  return heavy(turns) ^ light(turns);
}

function main(seconds) {
  let sum = 0;
  console.log("ready");
  // Uneven turns keep the calls out of step with the samples.
  while (process.cpuUsage().user < seconds * 1e6) sum ^= outer(500000 + Math.floor(Math.random() * 500000));
  return sum;
}

main(Number(process.argv[2]));
