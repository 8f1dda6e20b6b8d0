//! What a recording kept, cut and lost.

use std::time::Duration;

use indicatif::DecimalBytes;

use super::python::Lacks;
use crate::quality::Quality;
use crate::symbols::Unnamed;
use crate::text::{count, share};

#[derive(Clone, Default)]
pub struct Account {
    pub events: Vec<String>,
    pub quality: Quality,
    /// How many stacks were unwound in the kernel, and in user space.
    pub unwound: [u64; 2],
    pub file_bytes: u64,
    /// Of the first event: what its samples stand for, its last period, and what it counted in all.
    pub sampled: u64,
    pub period: u64,
    pub counted: Option<u64>,
    pub bpf_time: Option<Duration>,
    /// Why kernel frames have no names.
    pub kernel_problem: Option<Unnamed>,
    /// Events that came while the same program was running on their CPU.
    pub missed: u64,
    /// Waits on a futex whose stack was too short to tell a lock from idling.
    pub unexplained_waits: u64,
    /// Waits that were open when events were lost, and the time that they had taken by then.
    pub dropped_waits: u64,
    pub dropped_time: Duration,
    pub python: Lacks,
    /// Why generated code has no names, and what would help.
    pub jit_notes: Vec<String>,
}

impl Account {
    /// `place` is where the recording went, if it is kept.
    pub fn summary(&self, place: Option<&str>) -> Vec<String> {
        let Self { quality, .. } = self;
        let place =
            place.map(|place| format!(" in {place} ({})", DecimalBytes(self.file_bytes))).unwrap_or_default();
        let mut lines = vec![format!(
            "{} of {}{place}, {} lost; prof used {} of CPU{}",
            count(quality.samples, "sample"),
            self.events.join(", "),
            quality.lost,
            milliseconds(own_cpu_time()),
            self.bpf_time
                .map(|time| format!(", and its BPF program {}", milliseconds(time)))
                .unwrap_or_default(),
        )];
        let (whole, unwound) = quality.whole_and_unwound();
        if unwound > 0 {
            let mut line = format!(
                "{} of {} are whole, and {} were unwound in the kernel",
                share(whole, unwound),
                count(unwound, "user stack"),
                share(self.unwound[0], self.unwound[0] + self.unwound[1]),
            );
            if let others @ 1.. = quality.without_user_stack() {
                line += &format!(
                    "; {} had none (execve, exit, interrupts, kernel threads)",
                    count(others, "sample")
                );
            }
            lines.push(line);
        }
        lines
    }

    pub fn problems(&self) -> Vec<String> {
        [self.quality.problems(), self.notes()].concat()
    }

    /// What reading the file would not tell.
    pub fn notes(&self) -> Vec<String> {
        // Each new thread starts with a whole period to go, and may take its parent's place in that.
        let missing = self.counted.map_or(0, |counted| counted.saturating_sub(self.sampled));
        let is_notable = missing > self.sampled / 9 && missing > self.period.saturating_mul(20);
        let unsampled = (is_notable && self.quality.lost == 0 && self.quality.throttled == 0).then(|| {
            let cause = if missing <= self.period.saturating_mul(2 * self.quality.exits) {
                "threads ended before their first: raise -F, or record their cgroup with -G"
            } else {
                "the machine could not take them so fast: record with a lower -F"
            };
            format!(
                "{} of {} has no samples, as {cause}",
                share(missing, missing + self.sampled),
                self.events[0]
            )
        });
        let others = [
            self.kernel_problem.map(|cause| format!("kernel frames have no names: {}", cause.advice())),
            (self.missed > 0).then(|| {
                format!("missed {} that came while the same program was running", count(self.missed, "event"))
            }),
            (self.dropped_waits > 0).then(|| {
                format!(
                    "left out {} of at least {} in all, whose ends may be among the lost events",
                    count(self.dropped_waits, "wait"),
                    milliseconds(self.dropped_time)
                )
            }),
            (self.unexplained_waits > 0).then(|| {
                format!(
                    "{} on futexes are left out, as their stacks were cut too short to tell a lock",
                    count(self.unexplained_waits, "wait")
                )
            }),
        ];
        unsampled
            .into_iter()
            .chain(others.into_iter().flatten())
            .chain(self.python.notes())
            .chain(self.jit_notes.clone())
            .collect()
    }
}

pub fn own_cpu_time() -> Duration {
    rustix::time::clock_gettime(rustix::time::ClockId::ProcessCPUTime).try_into().unwrap_or_default()
}

fn milliseconds(time: Duration) -> String {
    format!("{:.1} ms", time.as_secs_f64() * 1e3)
}
