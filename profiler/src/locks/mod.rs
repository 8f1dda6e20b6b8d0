//! What recording and reporting both know about locks: which functions wait for them, and their types.

use std::collections::BTreeSet;
use std::sync::LazyLock;

use profiler_common::ring::contention::{MUTEX, PERCPU, READ, RT, SPIN, WRITE};

/// The events of a lock recording. Both weigh a stack by time spent waiting.
pub const WAIT_EVENT: &str = "lock-wait";
pub const HOLD_EVENT: &str = "lock-hold";
/// The type of CPython's global lock.
pub const GIL: &str = "gil";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    WaitIn,
    Lock,
    Idle,
    Release,
    Inside,
}

/// A line of known.txt.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Known {
    pub role: Role,
    pub value: &'static str,
    pattern: &'static str,
}

static KNOWN: LazyLock<Vec<Known>> = LazyLock::new(|| {
    let lines = include_str!("known.txt").lines().filter(|line| !line.is_empty() && !line.starts_with('#'));
    let parse = |line: &'static str| {
        let (role, rest) = line.split_once(' ')?;
        let (value, pattern) = rest.trim_start().split_once(' ')?;
        let roles = [
            ("wait-in", Role::WaitIn),
            ("lock", Role::Lock),
            ("idle", Role::Idle),
            ("release", Role::Release),
            ("inside", Role::Inside),
        ];
        Some(Known {
            role: roles.into_iter().find(|&(name, _)| name == role)?.1,
            value,
            pattern: pattern.trim_start(),
        })
    };
    lines.map(|line| parse(line).expect("known.txt is well formed")).collect()
});

/// The first line for this function.
pub fn known(function: &str, in_kernel: bool) -> Option<Known> {
    // Rust's newer symbols write `<Type>::method`.
    let plain = function
        .strip_prefix('<')
        .and_then(|rest| rest.split_once(">::"))
        .map(|(path, method)| format!("{path}::{method}"));
    let names = [Some(function), plain.as_deref()];
    let applies = |known: &Known| (known.value == "kernel") == in_kernel;
    KNOWN
        .iter()
        .copied()
        .filter(applies)
        .find(|known| names.iter().flatten().any(|name| is_like(name, known.pattern)))
}

/// `*` in the pattern is any text. A compiler's suffix, such as `.part.0`, is no part of the name.
pub fn is_like(name: &str, pattern: &str) -> bool {
    let name = name.split(" [clone").next().unwrap_or(name);
    let name = &name[..crate::clones::without_suffixes(name.as_bytes()).len()];
    wildmatch::WildMatchPattern::<'*', '\0'>::new(pattern).matches(name)
}

const KERNEL_TYPES: [(u32, &str); 13] = [
    (0, "semaphore"),
    (SPIN, "spinlock"),
    (SPIN | READ, "rwlock:R"),
    (SPIN | WRITE, "rwlock:W"),
    (READ, "rwsem:R"),
    (WRITE, "rwsem:W"),
    (RT, "rt-mutex"),
    (RT | READ, "rwlock-rt:R"),
    (RT | WRITE, "rwlock-rt:W"),
    (PERCPU | READ, "pcpu-sem:R"),
    (PERCPU | WRITE, "pcpu-sem:W"),
    (MUTEX, "mutex"),
    (MUTEX | SPIN, "mutex"),
];

/// Each type that a lock may have.
pub fn types() -> BTreeSet<&'static str> {
    let kernel = KERNEL_TYPES.iter().flat_map(|&(_, name)| [name, name.split(':').next().unwrap_or(name)]);
    let known = KNOWN.iter().filter(|known| known.role != Role::Inside).map(|known| known.value);
    kernel.chain(known).chain(["futex", "pi-mutex", "flock", "fcntl", "function", GIL, "unknown"]).collect()
}

/// perf's name for a kind of kernel lock, by the flags of `lock:contention_begin`.
pub fn kernel_type(flags: u32) -> &'static str {
    KERNEL_TYPES.iter().find(|&&(known, _)| known == flags).map_or("unknown", |&(_, name)| name)
}

/// Durations within a sixteenth of each other share a bucket, and are summed together.
pub fn bucket(nanoseconds: u64) -> u16 {
    let octave = (nanoseconds | 16).ilog2() - 4;
    (u64::from(octave) * 16 + (nanoseconds >> octave)) as u16
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn functions_have_their_roles() {
        for (function, role) in [
            ("pthread_mutex_timedlock", Some(Role::Lock)),
            ("pthread_cond_clockwait", Some(Role::Idle)),
            ("<std::sys::sync::mutex::futex::Mutex>::lock_contended", Some(Role::Lock)),
            ("std::sys::sync::condvar::futex::Condvar::wait", Some(Role::Idle)),
            ("ProcSleep.cold", Some(Role::WaitIn)),
            ("std::lock_guard<std::mutex>::~lock_guard", Some(Role::Inside)),
            ("update_cache", None),
            ("down", None),
        ] {
            assert_eq!(known(function, false).map(|known| known.role), role, "{function}");
        }
    }

    #[test]
    fn buckets_rise_with_durations_and_stay_narrow() {
        for shift in 0..60 {
            let durations = (1..40u64).map(|number| number << shift >> 2).collect::<Vec<_>>();
            for (a, b) in
                durations.iter().flat_map(|&a| durations.iter().map(move |&b| (a, b))).filter(|(a, b)| a < b)
            {
                assert!(bucket(a) < bucket(b) || (bucket(a) == bucket(b) && b - a <= a / 16), "{a} and {b}");
            }
        }
    }
}
