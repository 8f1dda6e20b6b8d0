//! The names of events that the kernel has no names for.

/// What `stat` measures by itself. Their attributes have this type, and their position as config.
pub const TOOL_EVENTS: [&str; 3] = ["duration_time", "user_time", "system_time"];

/// Names such as `L1-dcache-load-misses`, with their config.
pub(super) fn cache_events() -> impl Iterator<Item = (String, u64)> {
    const CACHES: [&str; 7] = ["L1-dcache", "L1-icache", "LLC", "dTLB", "iTLB", "branch", "node"];
    const OPERATIONS: [[&str; 2]; 3] = [["loads", "load"], ["stores", "store"], ["prefetches", "prefetch"]];
    (0..).zip(CACHES).flat_map(|(cache, name)| {
        (0..).zip(OPERATIONS).flat_map(move |(operation, [all, one])| {
            let config = cache | operation << 8;
            [(format!("{name}-{all}"), config), (format!("{name}-{one}-misses"), config | 1 << 16)]
        })
    })
}
