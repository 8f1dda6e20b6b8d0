//! How fast perf's own files are read, copied and handed to scripts.

use anyhow::Result;

use super::measure::{number_before, run};
use super::reading::{LARGE_FILE, compare, make_large_file, make_scaled_file};
use super::{Bench, Goal, PERF, print_row, workload};

const SCRIPT: &str = "
import collections
counts = collections.Counter()
def process_event(event): counts[event['comm'], event.get('symbol')] += 1
def trace_end(): print(counts.most_common(10))
";

pub fn files(bench: &Bench) -> Result<()> {
    let compile = bench.record(PERF, 4000).args(["g++", "-O2", "-std=c++17", "-c"]).arg(workload("big.cc"));
    let thousands = number_before(&run(compile, false)?.stderr, " samples")? / 1e3;
    let what = format!("`report` of {thousands:.0},000 samples of `perf record --call-graph dwarf`");
    compare(bench, &what, &["report", "--stdio", "--no-inline"], ["perf.data"; 2], 10.0)?;

    let what = format!("`inject -b` of {:.0},000 samples", make_large_file(bench)? / 1e3);
    compare(bench, &what, &["inject", "-b", "-o", "/dev/null"], [LARGE_FILE; 2], 2.0)?;

    let (small, large) = ("flat-small.data", "flat-large.data");
    let few = make_scaled_file(bench, small, 5e5, &[])?;
    let many = make_scaled_file(bench, large, 5e6, &[])?;
    bench.sh.write_file("count.py", SCRIPT)?;
    let what = format!("A `process_event` script on {:.1} million samples without stacks", few / 1e6);
    compare(bench, &what, &["script", "-s", "count.py"], [small; 2], 2.0)?;
    let [_, short] = compare(bench, "`report` of the same", &["report", "--stdio"], [small; 2], 3.0)?;
    let [_, long] =
        compare(bench, &format!("… of {:.1} million", many / 1e6), &["report", "--stdio"], [large; 2], 3.0)?;
    let growth = (long.seconds / many) / (short.seconds / few);
    print_row(
        "… time per sample, as a share of that in the small file",
        "%",
        [None, Some(growth * 100.0)],
        Goal::AtMost(110.0),
    );
    Ok(())
}
