//! Counts what a record stream lost or cut, and says why. Recording and reading tell it the same way.

use profiler_common::MAX_USER_FRAMES;
use profiler_common::step::End;

use crate::perfdata::extension::Extension;
use crate::perfdata::record::Record;
use crate::text::{count, share};

#[derive(Clone, Default)]
pub struct Quality {
    pub samples: u64,
    /// By [`End`].
    ends: [u64; End::ALL.len()],
    pub lost: u64,
    /// perf's closing count of the same losses, or the hardware's own.
    lost_by_summary: u64,
    pub lost_side_band: u64,
    pub throttled: u64,
    pub exits: u64,
}

impl Quality {
    #[inline]
    pub fn add_sample(&mut self, end: End) {
        self.add_samples(end, 1);
    }

    #[inline]
    pub fn add_samples(&mut self, end: End, samples: u64) {
        self.samples += samples;
        self.ends[end as usize] += samples;
    }

    /// Takes note of a record that is not a sample.
    pub fn add_record(&mut self, record: &Record) {
        let (total, more) = match *record {
            Record::Lost(lost) => (&mut self.lost, lost),
            Record::LostSamples(lost) => (&mut self.lost_by_summary, lost),
            Record::Extension(Extension::LostSideBand(lost)) => (&mut self.lost_side_band, lost),
            Record::Exit(_) => (&mut self.exits, 1),
            Record::Throttle => (&mut self.throttled, 1),
            _ => return,
        };
        *total = total.saturating_add(more);
    }

    pub fn lost_samples(&self) -> u64 {
        self.lost.max(self.lost_by_summary)
    }

    /// How many stacks reach their root, of those that our unwinder walked.
    pub fn whole_and_unwound(&self) -> (u64, u64) {
        let whole = self.ends[End::Root as usize];
        (whole, whole + self.cuts().map(|(_, stacks)| stacks).sum::<u64>())
    }

    pub fn without_user_stack(&self) -> u64 {
        self.ends[End::NoUserStack as usize]
    }

    /// For when the user has asked for that depth.
    pub fn accept_depth_limit(&mut self) {
        self.ends[End::Root as usize] += std::mem::take(&mut self.ends[End::TooDeep as usize]);
    }

    fn cuts(&self) -> impl Iterator<Item = (End, u64)> {
        End::ALL.into_iter().zip(self.ends).filter(|&(end, stacks)| end.is_cut() && stacks > 0)
    }

    /// A line for each kind of problem.
    pub fn problems(&self) -> Vec<String> {
        let mut lines = Vec::new();
        let (whole, unwound) = self.whole_and_unwound();
        if whole < unwound {
            let mut cuts: Vec<_> = self.cuts().collect();
            cuts.sort_by_key(|&(_, stacks)| std::cmp::Reverse(stacks));
            let causes: Vec<_> =
                cuts.iter().map(|&(end, stacks)| format!("{stacks} {}", cause(end))).collect();
            lines.push(format!(
                "{} cut ({}): {}",
                count(unwound - whole, "stack"),
                share(unwound - whole, unwound),
                causes.join(", ")
            ));
        }
        if let lost @ 1.. = self.lost_samples() {
            let part = share(lost, lost.saturating_add(self.samples));
            lines.push(format!(
                "{} lost ({part}) to a full ring: record with a larger -m or a lower -F",
                count(lost, "sample")
            ));
        }
        if self.lost_side_band > 0 {
            let lost = count(self.lost_side_band, "record");
            lines.push(format!("{lost} about threads and mappings lost to a full ring: processes that ended meanwhile lack names"));
        }
        if self.throttled > 0 {
            lines.push(format!(
                "the kernel paused sampling {}, as it took too long: record with a lower -F",
                count(self.throttled, "time")
            ));
        }
        lines
    }
}

fn cause(end: End) -> String {
    match end {
        End::TooDeep => {
            return format!("at the limit of depth ({MAX_USER_FRAMES} frames, or the event's max-stack)");
        }
        End::NoRule => "in code without unwind information",
        End::NoMapping => "at an address outside all known code",
        End::NoFile => "in a file that could not be read",
        End::Unreadable => "at stack memory that could not be read",
        End::CopyEnded => "at the end of the stack's copy",
        End::MappingReplaced => "in code that had just been replaced",
        End::RingFull => "with no room in the ring for the stack's copy",
        End::UnsupportedAbi => "in code of a CPU that prof cannot unwind",
        End::Root | End::NoUserStack | End::Unchecked => "not cut",
    }
    .to_owned()
}
