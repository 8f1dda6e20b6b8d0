//! `struct perf_event_attr`, which describes an event both to the kernel and in a file.

use bytemuck::{Pod, Zeroable};

use super::sys;
use crate::cursor::Cursor;

/// The bits of [`Attr::flags`].
pub mod flag {
    pub const DISABLED: u64 = 1 << 0;
    pub const INHERIT: u64 = 1 << 1;
    pub const PINNED: u64 = 1 << 2;
    pub const EXCLUSIVE: u64 = 1 << 3;
    pub const EXCLUDE_USER: u64 = 1 << 4;
    pub const EXCLUDE_KERNEL: u64 = 1 << 5;
    pub const EXCLUDE_HV: u64 = 1 << 6;
    pub const EXCLUDE_IDLE: u64 = 1 << 7;
    pub const MMAP: u64 = 1 << 8;
    pub const COMM: u64 = 1 << 9;
    pub const FREQ: u64 = 1 << 10;
    pub const ENABLE_ON_EXEC: u64 = 1 << 12;
    pub const TASK: u64 = 1 << 13;
    pub const WATERMARK: u64 = 1 << 14;
    pub const PRECISE_SHIFT: u32 = 15;
    pub const PRECISE_IP: u64 = 3 << PRECISE_SHIFT;
    pub const SAMPLE_ID_ALL: u64 = 1 << 18;
    pub const EXCLUDE_HOST: u64 = 1 << 19;
    pub const EXCLUDE_GUEST: u64 = 1 << 20;
    pub const EXCLUDE_CALLCHAIN_KERNEL: u64 = 1 << 21;
    pub const EXCLUDE_CALLCHAIN_USER: u64 = 1 << 22;
    pub const MMAP2: u64 = 1 << 23;
    pub const COMM_EXEC: u64 = 1 << 24;
    pub const USE_CLOCKID: u64 = 1 << 25;
    pub const KSYMBOL: u64 = 1 << 29;
    pub const BUILD_ID: u64 = 1 << 34;
    pub const DEFER_CALLCHAIN: u64 = 1 << 38;
}

/// The 128-byte layout of Linux 5.13.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Pod, Zeroable)]
#[repr(C)]
pub struct Attr {
    pub kind: u32,
    pub size: u32,
    pub config: u64,
    /// Or the frequency, with [`flag::FREQ`].
    pub sample_period: u64,
    pub sample_type: u64,
    pub read_format: u64,
    pub flags: u64,
    pub wakeup_watermark: u32,
    pub bp_type: u32,
    /// Or a breakpoint's address.
    pub config1: u64,
    /// Or a breakpoint's length.
    pub config2: u64,
    pub branch_sample_type: u64,
    pub sample_regs_user: u64,
    pub sample_stack_user: u32,
    pub clockid: i32,
    pub sample_regs_intr: u64,
    pub aux_watermark: u32,
    pub sample_max_stack: u16,
    pub reserved2: u16,
    pub aux_sample_size: u32,
    pub reserved3: u32,
    pub sig_data: u64,
}

impl Attr {
    /// The size in our files: the oldest that holds the clock, since perf refuses sizes after its own.
    pub const STORED_BYTES: usize = sys::PERF_ATTR_SIZE_VER3 as usize;

    /// Reads an attribute of any size. Fields that it is too old for are zero.
    pub fn parse(stored: Cursor) -> Option<Self> {
        let mut size = stored;
        size.u32()?;
        let size = size.u32()?.max(sys::PERF_ATTR_SIZE_VER0);
        let known = stored.rest.get(..(size as usize).min(size_of::<Self>()))?;
        let mut attr = Self::zeroed();
        bytemuck::bytes_of_mut(&mut attr)[..known.len()].copy_from_slice(known);
        if stored.swapped {
            attr.swap_bytes();
        }
        attr.size = size;
        Some(attr)
    }

    fn swap_bytes(&mut self) {
        macro_rules! swap { ($($field:ident)*) => { $(self.$field = self.$field.swap_bytes();)* } }
        swap!(kind config sample_period sample_type read_format wakeup_watermark bp_type config1 config2);
        swap!(branch_sample_type sample_regs_user sample_stack_user clockid sample_regs_intr sample_max_stack aux_watermark);
        // Bit fields fill each byte from its other end.
        self.flags = u64::from_ne_bytes(self.flags.to_ne_bytes().map(u8::reverse_bits));
    }

    pub fn stored_bytes(&self) -> Vec<u8> {
        bytemuck::bytes_of(&Self { size: Self::STORED_BYTES as u32, ..*self })[..Self::STORED_BYTES].to_vec()
    }

    #[inline]
    pub fn has(&self, flag: u64) -> bool {
        self.flags & flag != 0
    }

    pub fn set(&mut self, flag: u64, on: bool) {
        self.flags = if on { self.flags | flag } else { self.flags & !flag };
    }

    /// Whether samples have this `PERF_SAMPLE_*` field.
    #[inline]
    pub fn samples(&self, field: u64) -> bool {
        self.sample_type & field != 0
    }

    pub fn precise_ip(&self) -> u64 {
        (self.flags & flag::PRECISE_IP) >> flag::PRECISE_SHIFT
    }

    pub fn set_precise_ip(&mut self, level: u64) {
        self.flags = self.flags & !flag::PRECISE_IP | level << flag::PRECISE_SHIFT;
    }

    /// perf's name for a generic event.
    pub fn generic_name(&self) -> Option<&'static str> {
        let config =
            if self.kind == sys::PERF_TYPE_HARDWARE { self.config & 0xffff_ffff } else { self.config };
        generic_events()
            .find(|&(kind, number, _)| (kind, number) == (self.kind, config))
            .map(|(.., names)| names[0])
    }
}

/// The type, config and names of the kernel's generic hardware and software events.
pub fn generic_events() -> impl Iterator<Item = (u32, u64, &'static [&'static str])> {
    const HARDWARE: &[&[&str]] = &[
        &["cycles", "cpu-cycles"],
        &["instructions"],
        &["cache-references"],
        &["cache-misses"],
        &["branches", "branch-instructions"],
        &["branch-misses"],
        &["bus-cycles"],
        &["stalled-cycles-frontend", "idle-cycles-frontend"],
        &["stalled-cycles-backend", "idle-cycles-backend"],
        &["ref-cycles"],
    ];
    const SOFTWARE: &[&[&str]] = &[
        &["cpu-clock"],
        &["task-clock"],
        &["page-faults", "faults"],
        &["context-switches", "cs"],
        &["cpu-migrations", "migrations"],
        &["minor-faults"],
        &["major-faults"],
        &["alignment-faults"],
        &["emulation-faults"],
        &["dummy"],
        &["bpf-output"],
        &["cgroup-switches"],
    ];
    [(sys::PERF_TYPE_HARDWARE, HARDWARE), (sys::PERF_TYPE_SOFTWARE, SOFTWARE)]
        .into_iter()
        .flat_map(|(kind, events)| (0..).zip(events).map(move |(config, &names)| (kind, config, names)))
}
