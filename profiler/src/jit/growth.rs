//! Notes when files grow. The lines of a map have no times, and are read long after they were written.

use std::collections::VecDeque;
use std::fs::File;
use std::io;
use std::mem::MaybeUninit;
use std::os::fd::OwnedFd;
use std::sync::{Arc, Mutex, OnceLock};
use std::time::Duration;

use hashbrown::HashMap;
use rustix::fs::inotify::{self, CreateFlags, WatchFlags};

use super::home::path_of;
use crate::capture::kernel;

/// The least time between two looks, and so the error of the times.
const PAUSE: Duration = Duration::from_millis(5);
/// For a file that nobody reads, the oldest marks are dropped.
const MAX_MARKS: usize = 4096;

/// The bytes before this size were there at about this time.
#[derive(Clone, Copy)]
pub struct Mark {
    pub size: u64,
    pub time: u64,
}

/// One for all files. Its thread sleeps while none grows.
struct Watcher {
    inotify: OwnedFd,
    files: Mutex<HashMap<i32, (File, VecDeque<Mark>)>>,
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
        let first = Mark { size: file.metadata().ok()?.len(), time: 0 };
        files.try_insert(watch, (file, [first].into())).ok()?;
        drop(files);
        Some(Self { watcher, watch })
    }

    /// Those since the last call, in order.
    pub fn take_marks(&self) -> VecDeque<Mark> {
        let take =
            |files: &mut HashMap<_, (File, _)>| Some(std::mem::take(&mut files.get_mut(&self.watch)?.1));
        self.watcher.files.lock().ok().and_then(|mut files| take(&mut files)).unwrap_or_default()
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
        loop {
            match events.next() {
                Ok(event) => _ = self.mark(event.wd()),
                Err(rustix::io::Errno::INTR) => continue,
                Err(_) => return,
            }
            if events.is_buffer_empty() {
                std::thread::sleep(PAUSE);
            }
        }
    }

    fn mark(&self, watch: i32) -> Option<()> {
        let mut files = self.files.lock().ok()?;
        let (file, marks) = files.get_mut(&watch)?;
        let about = file.metadata().ok()?;
        if marks.back().is_none_or(|last| last.size != about.len()) {
            // On a busy machine we come late, and the file knows better.
            let age = about.modified().ok()?.elapsed().unwrap_or_default().max(PAUSE);
            marks.drain(..marks.len().saturating_sub(MAX_MARKS));
            marks.push_back(Mark {
                size: about.len(),
                time: kernel::now().saturating_sub(age.as_nanos() as u64),
            });
        }
        Some(())
    }
}
