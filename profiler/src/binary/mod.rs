//! Finds and opens the right ELF file and its debug data. All of these files are untrusted.

pub mod archive;
pub mod build_id_cache;
pub mod debug_sections;
mod debuginfod;
mod elf;
pub mod frame_info;
pub mod go;
mod kernel_files;
mod locate;
pub mod plt;
mod root;
pub mod source;

pub use self::elf::{Elf, is_code, stamp};
pub use self::locate::{Locator, Unavailable, open_in_process, own_vdso, vdso_in_process};
pub use self::root::Root;
