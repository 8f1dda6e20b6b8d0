//! /proc/TID/status, whose first line need not be UTF-8.

pub struct Status(String);

impl Status {
    pub fn of(tid: u32) -> Option<Self> {
        Some(Self(String::from_utf8_lossy(&std::fs::read(format!("/proc/{tid}/status")).ok()?).into_owned()))
    }

    pub fn words(&self, field: &str) -> impl Iterator<Item = &str> {
        let line = self.0.lines().find_map(|line| line.strip_prefix(field)?.strip_prefix(':'));
        line.unwrap_or_default().split_whitespace()
    }

    pub fn numbers(&self, field: &str) -> Vec<u32> {
        self.words(field).flat_map(str::parse).collect()
    }

    /// How often the thread has left a CPU.
    pub fn switches(&self) -> u64 {
        let counts = ["voluntary_ctxt_switches", "nonvoluntary_ctxt_switches"].map(|field| self.words(field));
        counts.into_iter().flatten().flat_map(str::parse::<u64>).sum()
    }
}
