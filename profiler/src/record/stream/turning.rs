//! An agent's stream has no end: it turns from one recording to the next, and forgets what it can.

use super::{Closed, Stream};
use crate::capture::snapshot;
use crate::machine::{ImageKind, Mapping};
use crate::perfdata::framing::Origin;
use crate::perfdata::record::{Record, Task};
use crate::perfdata::writer::Writer;
use crate::record::sparse::Told;

impl Stream {
    /// Begins one of an agent's recordings. The kernel's mapping comes before its names, for which a reader
    /// of several boots needs it.
    pub fn begin_sparse(&mut self) {
        if self.machine.images.kernel().is_none() {
            self.kernel.describe(0, false, |record| self.machine.apply(0, &record));
        }
        let is_core =
            |mapping: &&Mapping| matches!(self.machine.images[mapping.image].kind, ImageKind::Kernel { .. });
        let starts: Vec<_> =
            self.machine.kernel.mappings().iter().filter(is_core).map(|core| core.start).collect();
        let mut first = Vec::new();
        self.told.insert(Told::default()).tell_kernel(&self.machine, &starts, &Origin::default(), &mut first);
        self.writer.add(&first).expect("records can be packed");
    }

    /// Ends one of an agent's recordings, and begins the next.
    pub fn turn_to(&mut self, writer: Writer, time: u64) -> Closed {
        let flushed = self.release_all().and_then(|()| self.flush());
        let closed = self.close(writer, None);
        // A thread that has left the chosen cgroups, or whose records were lost, exits unseen.
        let gone: Vec<_> =
            self.machine.running_threads().filter(|&(_, tid)| !snapshot::exists(tid)).collect();
        for (pid, tid) in gone {
            let task = Task { pid, tid, parent_pid: 0, parent_tid: 0 };
            self.add_record(&Origin { pid, tid, time, ..Origin::default() }, &Record::Exit(task));
        }
        let used = self.machine.forget_unused(time);

        // Each field is named here, so that none is overlooked: what a recording is told only once starts
        // anew, and what is kept about images and processes must go with them.
        let Self {
            machine,
            files,
            uploads,
            cgroups,
            account,
            written,
            names,
            told,
            late,
            kernel,
            pythons,
            jit: _,
            held: _,
            reread: _,
            chain: _,
            records: _,
            writer: _,
        } = self;
        kernel.tick();
        pythons.prune();
        files.retain(&used);
        uploads.iter_mut().for_each(|uploads| uploads.retain_tables(&used));
        cgroups.retain(|pid| machine.process(pid).is_some());
        written.clone_from(account);
        (*names, *told, *late) = Default::default();
        self.begin_sparse();
        Closed { result: flushed.and(closed.result), ..closed }
    }

    pub fn evict(&mut self, spares_sampled: bool) -> u64 {
        self.files.evict(self.names.sampled_images().filter(|_| spares_sampled))
    }
}
