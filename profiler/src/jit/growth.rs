//! Notes when files grow. The lines of a map have no times, and are read long after they were written.

use std::collections::VecDeque;
use std::fs::File;
use std::io;
use std::mem::MaybeUninit;
use std::ops::RangeInclusive;
use std::os::fd::OwnedFd;
use std::os::unix::fs::FileExt;
use std::sync::{Arc, Mutex, OnceLock};
use std::time::Duration;

use hashbrown::HashMap;
use rustix::fs::inotify::{self, CreateFlags, WatchFlags};

use super::home::path_of;
use crate::capture::kernel;

/// The least time between two looks.
const PAUSE: Duration = Duration::from_millis(2);
/// A file's time can be so much before its last write.
const CLOCK_TICK_NS: u64 = 10_000_000;
/// For a file that nobody reads, the last marks are joined.
const MAX_MARKS: usize = 4096;

/// The bytes from the mark before, up to this size, were written in this span of time.
pub struct Mark {
    pub size: u64,
    pub written: RangeInclusive<u64>,
}

struct Watched {
    file: File,
    marks: VecDeque<Mark>,
    /// The time of the last look.
    seen_at: u64,
}

/// One for all files. Its thread sleeps while none grows.
struct Watcher {
    inotify: OwnedFd,
    files: Mutex<HashMap<i32, Watched>>,
}

pub struct Growth {
    watcher: Arc<Watcher>,
    watch: i32,
}

impl Growth {
    /// `None` if the file is watched already, or the system has no room for more.
    pub fn watch(file: &File) -> Option<Self> {
        static WATCHER: OnceLock<Option<Arc<Watcher>>> = OnceLock::new();
        let watcher = WATCHER.get_or_init(|| Watcher::start().ok()).clone()?;
        let (file, mut files) = (file.try_clone().ok()?, watcher.files.lock().ok()?);
        let watch = inotify::add_watch(&watcher.inotify, path_of(&file), WatchFlags::MODIFY).ok()?;
        let (seen_at, first) = (kernel::now(), Mark { size: file.metadata().ok()?.len(), written: 0..=0 });
        files.try_insert(watch, Watched { file, marks: [first].into(), seen_at }).ok()?;
        drop(files);
        Some(Self { watcher, watch })
    }

    /// Those since the last call, in order, up to the file's end.
    pub fn take_marks(&self) -> VecDeque<Mark> {
        let Ok(mut files) = self.watcher.files.lock() else { return VecDeque::new() };
        let take = |watched: &mut Watched| {
            // Of an earlier write, the thread would have heard by now.
            watched.look(kernel::now().saturating_sub(2 * CLOCK_TICK_NS));
            std::mem::take(&mut watched.marks)
        };
        files.get_mut(&self.watch).map(take).unwrap_or_default()
    }
}

impl Drop for Growth {
    fn drop(&mut self) {
        if let Ok(mut files) = self.watcher.files.lock() {
            // The watch of a deleted file may be gone.
            let _ = inotify::remove_watch(&self.watcher.inotify, self.watch);
            files.remove(&self.watch);
        }
    }
}

impl Watcher {
    fn start() -> io::Result<Arc<Self>> {
        let watcher =
            Arc::new(Self { inotify: inotify::init(CreateFlags::CLOEXEC)?, files: Mutex::default() });
        let own = watcher.clone();
        std::thread::Builder::new().spawn(move || own.run())?;
        Ok(watcher)
    }

    fn run(&self) {
        let mut buffer = [MaybeUninit::uninit(); 16 << 10];
        let mut events = inotify::Reader::new(&self.inotify, &mut buffer);
        let statistics = File::open("/proc/thread-self/schedstat").ok();
        let time_kept_waiting = || statistics.as_ref().and_then(run_delay).unwrap_or(0);
        // Between two reads, it is blind while it works, pauses, or waits for a CPU.
        let (mut read_at, mut blind_for) = (kernel::now(), 0);
        loop {
            let before = events.is_buffer_empty().then(|| {
                std::thread::sleep(PAUSE);
                (time_kept_waiting(), kernel::now() - read_at)
            });
            let event = match events.next() {
                Ok(event) => event,
                Err(rustix::io::Errno::INTR) => continue,
                Err(_) => return,
            };
            if let Some((waited, paused)) = before {
                read_at = kernel::now();
                blind_for = paused + time_kept_waiting().saturating_sub(waited);
            }
            if let Ok(mut files) = self.files.lock() {
                files
                    .entry(event.wd())
                    .and_modify(|watched| _ = watched.look(read_at.saturating_sub(blind_for)));
            }
        }
    }
}

/// How long a thread has been ready to run without running.
fn run_delay(statistics: &File) -> Option<u64> {
    let mut text = [0; 80];
    let length = statistics.read_at(&mut text, 0).ok()?;
    str::from_utf8(&text[..length]).ok()?.split(' ').nth(1)?.parse().ok()
}

impl Watched {
    /// Nothing was written between the last look and `quiet_until`, unless the file says so.
    fn look(&mut self, quiet_until: u64) -> Option<()> {
        let (before, about, now) = (kernel::now(), self.file.metadata().ok()?, kernel::now());
        // On a busy machine we come late, and the file knows better.
        let modified =
            now.saturating_sub(about.modified().ok()?.elapsed().unwrap_or_default().as_nanos() as u64);
        let mut first = modified.min(quiet_until).max(self.seen_at);
        let last = now.min(modified + CLOCK_TICK_NS).max(first);
        self.seen_at = before;
        if self.marks.len() >= MAX_MARKS {
            first = first.min(*self.marks.pop_back()?.written.start());
        }
        self.marks.push_back(Mark { size: about.len(), written: first..=last });
        Some(())
    }
}
