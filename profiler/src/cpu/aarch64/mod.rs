//! arm64. yaxpeax-arm gives its instructions' text, and `decode` the little that prof must know of their effects.

mod decode;
pub mod frames;
#[cfg_attr(
    not(target_arch = "aarch64"),
    expect(dead_code, unused_imports, reason = "it is checked on all CPUs")
)]
pub mod host;
pub mod text;

pub const PERF_REGISTERS: &str = "x0 x1 x2 x3 x4 x5 x6 x7 x8 x9 x10 x11 x12 x13 x14 x15 x16 x17 x18 x19 x20 x21 x22 x23 \
    x24 x25 x26 x27 x28 x29 lr sp pc";

/// A signature takes the bits that addresses do not use, and their number is the kernel's choice.
#[cfg(target_arch = "aarch64")]
pub fn address_mask() -> u64 {
    let mut address: u64 = (1 << 55) - 1;
    // SAFETY: `xpaclri` strips the signature from this register. Without the feature it does nothing.
    unsafe {
        std::arch::asm!("hint #7", inout("x30") address, options(pure, nomem, nostack, preserves_flags))
    };
    // A process must ask for addresses above these.
    address & USUAL_ADDRESSES
}

#[cfg(not(target_arch = "aarch64"))]
pub fn address_mask() -> u64 {
    USUAL_ADDRESSES
}

const USUAL_ADDRESSES: u64 = (1 << 48) - 1;
