//! Sends the user stack to user space, for a sample that the kernel could not unwind.

use aya_ebpf::bindings::{BPF_RB_AVAIL_DATA, BPF_RB_NO_WAKEUP};
use aya_ebpf::helpers::generated::{bpf_probe_read_user, bpf_ringbuf_query};
use profiler_common::PAGE_SIZE;
use profiler_common::ring::{Head, StackPage, kind};

use crate::maps::{Ring, setting};
use crate::task::Task;
use crate::verifier::{Flow, repeat};

const PAGE: u64 = PAGE_SIZE as u64;
/// Leaf functions may keep data this far below the stack pointer.
const RED_ZONE: u64 = 128;
const MAX_BYTES: u64 = 8 << 20;
/// For a stack that is not the thread's own, such as a coroutine's.
const BYTES_WITHOUT_TOP: u64 = 128 << 10;

struct Copy<'a> {
    ring: &'a Ring,
    head: &'a Head,
    start: u64,
}

/// Whether a copy may take room in the ring: a quarter is kept for samples.
#[inline(always)]
pub fn has_room(ring: &Ring) -> bool {
    // SAFETY: `ring` is a ring buffer map.
    let used =
        unsafe { bpf_ringbuf_query(core::ptr::from_ref(ring).cast_mut().cast(), BPF_RB_AVAIL_DATA.into()) };
    used < u64::from(setting!(ring_bytes)) / 4 * 3
}

#[inline(always)]
pub fn send_stack(ring: &Ring, head: &Head, task: Task, sp: u64) {
    let [first, second] = task.stack_tops();
    let nearest = first.wrapping_sub(sp).min(second.wrapping_sub(sp));
    let bytes = if nearest <= MAX_BYTES { nearest } else { BYTES_WITHOUT_TOP };
    let start = sp.wrapping_sub(RED_ZONE) & !(PAGE - 1);
    let pages = sp.wrapping_add(bytes).wrapping_sub(start) / PAGE + 1;
    repeat(pages as u32, send_page, &mut Copy { ring, head, start });
}

#[inline(never)]
extern "C" fn send_page(number: u32, copy: &mut Copy) -> Flow {
    if !has_room(copy.ring) {
        return Flow::Break;
    }
    let Some(mut entry) = copy.ring.reserve_untyped::<StackPage>(0) else { return Flow::Break };
    let address = copy.start.wrapping_add(u64::from(number) * PAGE);
    let page = entry.as_mut_ptr();
    // SAFETY: `page` is reserved ring memory of that type, and the helper checks the source.
    let failed = unsafe {
        (*page).head = Head { kind: kind::STACK_PAGE, ..*copy.head };
        (*page).address = address;
        bpf_probe_read_user((&raw mut (*page).bytes).cast(), PAGE as u32, address as _)
    };
    // A large frame has pages that were never touched, with more stack above them.
    if failed == 0 {
        entry.submit(BPF_RB_NO_WAKEUP.into());
    } else {
        entry.discard(BPF_RB_NO_WAKEUP.into());
    }
    Flow::Continue
}
