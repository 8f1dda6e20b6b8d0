//! Puts records from several rings, or from a file, in order of time.

/// Records with their times. Each has a `source`, which means something only to the caller.
#[derive(Default)]
pub struct Batch {
    bytes: Vec<u8>,
    entries: Vec<Entry>,
}

#[derive(Clone, Copy)]
struct Entry {
    time: u64,
    start: usize,
    length: u32,
    source: u32,
}

impl Batch {
    #[inline]
    pub fn push(&mut self, time: u64, source: u32, record: &[u8]) {
        self.entries.push(Entry { time, start: self.bytes.len(), length: record.len() as u32, source });
        self.bytes.extend_from_slice(record);
    }

    pub fn byte_count(&self) -> usize {
        self.bytes.len() + size_of_val(&*self.entries)
    }

    /// Each record and its source.
    pub fn iter(&self) -> impl Iterator<Item = (u32, &[u8])> + Clone {
        self.entries.iter().map(|entry| (entry.source, self.record(entry)))
    }

    pub fn edit_each(&mut self, mut edit: impl FnMut(&mut [u8])) {
        self.entries.iter().for_each(|entry| edit(&mut self.bytes[entry.start..][..entry.length as usize]));
    }

    /// A time that half of the records have reached.
    pub fn median_time(&self) -> u64 {
        let mut times: Vec<u64> = self.entries.iter().map(|entry| entry.time).collect();
        if times.is_empty() { 0 } else { *times.select_nth_unstable(self.entries.len() / 2).1 }
    }

    /// Takes out the records up to `horizon`, in order of time and then of arrival. The others move
    /// into the memory of `spare`, a batch that has been used up.
    pub fn take_until(&mut self, horizon: u64, mut spare: Self) -> Self {
        spare.bytes.clear();
        spare.entries.clear();
        let mut ready = std::mem::replace(self, spare);
        // This sort merges the runs that each ring gave.
        ready.entries.sort_by_key(|entry| entry.time);
        let count = ready.entries.partition_point(|entry| entry.time <= horizon);
        for entry in &ready.entries[count..] {
            self.push(entry.time, entry.source, ready.record(entry));
        }
        ready.entries.truncate(count);
        ready
    }

    fn record(&self, entry: &Entry) -> &[u8] {
        &self.bytes[entry.start..][..entry.length as usize]
    }
}
