//! Maps files that their owners may truncate at any moment, as `cp` over a library does.

use std::fs::File;
use std::io;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, Once, Weak};

use bytes::Bytes;
use memmap2::{Mmap, UncheckedAdvice};
use rustix::param::page_size;

static SAW_TRUNCATION: AtomicBool = AtomicBool::new(false);
static MAPPINGS: Mutex<Vec<Weak<Mmap>>> = Mutex::new(Vec::new());

struct Shared(Arc<Mmap>);

impl AsRef<[u8]> for Shared {
    fn as_ref(&self) -> &[u8] {
        &self.0
    }
}

/// What is later cut off the file reads as zeros.
pub fn map(file: &File) -> io::Result<Bytes> {
    static HANDLER: Once = Once::new();
    HANDLER.call_once(|| {
        // SAFETY: a zeroed `sigaction` is valid, and the handler makes only system calls.
        unsafe {
            let mut action: libc::sigaction = std::mem::zeroed();
            action.sa_sigaction = on_bus_error as *const () as usize;
            action.sa_flags = libc::SA_SIGINFO;
            libc::sigaction(libc::SIGBUS, &action, std::ptr::null_mut());
        }
    });
    // SAFETY: the bytes may change, but they are only ever parsed with bounds checks, as untrusted.
    unsafe { Mmap::map(file) }.map(releasable)
}

/// Puts the mapping of a file among those of [`release_mapped_pages`].
pub fn releasable(mapping: Mmap) -> Bytes {
    let (mapping, mut all) = (Arc::new(mapping), MAPPINGS.lock().expect("nothing panics with the lock"));
    if all.len() == all.capacity() {
        all.retain(|mapping| mapping.strong_count() > 0);
    }
    all.push(Arc::downgrade(&mapping));
    Bytes::from_owner(Shared(mapping))
}

/// Leaves the pages of all mapped files to the page cache, from which they come back when they are read.
pub fn release_mapped_pages() {
    for mapping in MAPPINGS.lock().expect("nothing panics with the lock").iter().filter_map(Weak::upgrade) {
        // SAFETY: nothing writes to these mappings, so they lose nothing. A failure only leaves the pages.
        let _ = unsafe { mapping.unchecked_advise(UncheckedAdvice::DontNeed) };
    }
}

/// Whether any mapped file has lost bytes, so that what was read must not outlive this run.
pub fn saw_truncation() -> bool {
    SAW_TRUNCATION.load(Ordering::Relaxed)
}

extern "C" fn on_bus_error(_: libc::c_int, info: *mut libc::siginfo_t, _: *mut libc::c_void) {
    SAW_TRUNCATION.store(true, Ordering::Relaxed);
    // SAFETY: the kernel passes a valid `info`, and the page that is replaced has no content to lose.
    unsafe {
        let page = (*info).si_addr().map_addr(|address| address & !(page_size() - 1));
        let flags = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | libc::MAP_FIXED;
        if (*info).si_code != libc::BUS_ADRERR
            || libc::mmap(page, page_size(), libc::PROT_READ, flags, -1, 0) != page
        {
            libc::signal(libc::SIGBUS, libc::SIG_DFL);
        }
    }
}

#[test]
fn a_truncated_file_reads_as_zeros() {
    let mut file = tempfile::tempfile().unwrap();
    io::Write::write_all(&mut file, &vec![7; 3 * page_size()]).unwrap();
    let bytes = map(&file).unwrap();
    file.set_len(page_size() as u64).unwrap();
    assert_eq!((bytes[0], bytes[2 * page_size()]), (7, 0));
    assert!(saw_truncation());
}
