//! prof's BPF programs. `cargo xtask build-ebpf` builds them into the object that prof embeds.

#![no_std]
#![no_main]
#![feature(asm_experimental_arch, core_intrinsics)]
#![allow(internal_features, reason = "the BPF target has atomic operations only as intrinsics")]

mod contention;
mod copy;
mod fetch;
mod hit;
mod maps;
mod python;
mod record;
mod sample;
mod target;
mod task;
mod verifier;
mod wait;
mod walk;

// The helpers that read memory are only for programs with a GPL-compatible licence.
#[unsafe(link_section = "license")]
#[unsafe(no_mangle)]
static LICENSE: [u8; 13] = *b"Dual MIT/GPL\0";

#[panic_handler]
fn panic(_: &core::panic::PanicInfo) -> ! {
    // The verifier refuses a program that can get here.
    loop {}
}
