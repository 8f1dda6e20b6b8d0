//! The recordings that one server has yet to get. Each that it has got is marked by an empty file.

use std::collections::BTreeSet;
use std::fs::{self, DirBuilder, File};
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};

use crate::perfdata::folder::Name;

pub struct Queue {
    marks: PathBuf,
    waiting: BTreeSet<Name>,
    /// Those whose marks a full disk has had no room for.
    unmarked: BTreeSet<Name>,
}

impl Queue {
    /// `names` are the recordings that `folder` has now.
    pub fn open(folder: &Path, server: &str, names: &[Name]) -> Self {
        let marks = folder.join(".sent-v1").join(server.to_lowercase());
        let mut waiting: BTreeSet<_> = names.iter().copied().filter(|name| name.span.is_some()).collect();
        for mark in fs::read_dir(&marks).into_iter().flatten().flatten() {
            if mark.file_name().to_str().and_then(Name::parse).is_some_and(|name| !waiting.remove(&name)) {
                // Its recording is gone. If it stays, it costs only an inode.
                let _ = fs::remove_file(mark.path());
            }
        }
        Self { marks, waiting, unmarked: BTreeSet::new() }
    }

    pub fn len(&self) -> usize {
        self.waiting.len()
    }

    pub fn oldest(&self) -> Option<Name> {
        self.waiting.first().copied()
    }

    pub fn add(&mut self, name: Name) {
        self.waiting.insert(name);
    }

    /// Takes it out of the queue without a mark, and says whether it was in it.
    pub fn take(&mut self, name: Name) -> bool {
        self.waiting.remove(&name)
    }

    /// Keeps the next run of the agent from sending it.
    pub fn mark(&mut self, name: Name) {
        self.unmarked.insert(name);
        let _ = DirBuilder::new().recursive(true).mode(0o700).create(&self.marks);
        self.unmarked.retain(|name| File::create_new(self.marks.join(name.to_string())).is_err());
    }

    pub fn unmark(&mut self, name: Name) {
        self.unmarked.remove(&name);
        // There may be none.
        let _ = fs::remove_file(self.marks.join(name.to_string()));
    }
}
