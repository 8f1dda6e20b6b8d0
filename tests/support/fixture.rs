//! Makes up recordings, for addresses and machines that no program here would give.

pub const KERNEL: u32 = u32::MAX;
const PID: u32 = 100;

/// A perf.data in the pipe layout, with one event whose samples have an address, a thread and a chain.
pub struct Fixture {
    pub bytes: Vec<u8>,
    big_endian: bool,
}

/// A number and its size in bytes.
type Field = (u64, usize);

impl Fixture {
    pub fn new(big_endian: bool) -> Self {
        Self::with_flags(big_endian, 0)
    }

    /// It can hold only samples and their deferred chains.
    pub fn with_deferred_chains() -> Self {
        const SAMPLE_ID_ALL_AND_DEFER_CALLCHAIN: u64 = 1 << 18 | 1 << 38;
        Self::with_flags(false, SAMPLE_ID_ALL_AND_DEFER_CALLCHAIN)
    }

    pub fn deferred_chain(&mut self, cookie: u64, frames: &[u64]) -> &mut Self {
        let words = [cookie, frames.len() as u64].into_iter().chain(frames.iter().copied());
        let fields: Vec<_> = words.map(|word| (word, 8)).chain([(PID.into(), 4); 2]).collect();
        self.record(22, 2, &fields, b"")
    }

    fn with_flags(big_endian: bool, flags: u64) -> Self {
        const IP_TID_CALLCHAIN: u64 = 0x23;
        let mut fixture = Self { bytes: Vec::new(), big_endian };
        fixture.put(&[(u64::from_le_bytes(*b"PERFILE2"), 8), (16, 8)]);
        fixture.record(
            64,
            0,
            &[(1, 4), (64, 4), (0, 8), (1, 8), (IP_TID_CALLCHAIN, 8), (0, 8), (flags, 8), (0, 8), (0, 8)],
            b"",
        );
        fixture
    }

    fn put(&mut self, fields: &[Field]) {
        for &(number, size) in fields {
            let (big, little) = (number.to_be_bytes(), number.to_le_bytes());
            self.bytes.extend(if self.big_endian { &big[8 - size..] } else { &little[..size] });
        }
    }

    fn record(&mut self, kind: u64, misc: u64, fields: &[Field], tail: &[u8]) -> &mut Self {
        let start = self.bytes.len();
        let size = (8 + fields.iter().map(|(_, size)| size).sum::<usize>() + tail.len()).next_multiple_of(8);
        self.put(&[(kind, 4), (misc, 2), (size as u64, 2)]);
        self.put(fields);
        self.bytes.extend(tail);
        self.bytes.resize(start + size, 0);
        self
    }

    pub fn kernel_map(&mut self, path: &str, start: u64, length: u64, offset: u64) -> &mut Self {
        self.record(
            1,
            1,
            &[(KERNEL.into(), 4), (0, 4), (start, 8), (length, 8), (offset, 8)],
            format!("{path}\0").as_bytes(),
        )
    }

    /// Maps the whole file, so that `start` is its offset zero.
    pub fn map(&mut self, path: &str, start: u64) -> &mut Self {
        self.record(
            1,
            2,
            &[(PID.into(), 4), (PID.into(), 4), (start, 8), (1 << 30, 8), (0, 8)],
            format!("{path}\0").as_bytes(),
        )
    }

    pub fn kernel_build_id(&mut self, path: &str, id: &str) -> &mut Self {
        let mut tail = hex::decode(id.trim()).unwrap();
        tail.resize(24, 0);
        tail.extend(format!("{path}\0").bytes());
        self.record(67, 1, &[(KERNEL.into(), 4)], &tail)
    }

    /// Leaf first. Those after it are return addresses.
    pub fn sample(&mut self, frames: &[u64]) -> &mut Self {
        let (misc, context) = if frames[0] >= 1 << 63 { (1, -128i64) } else { (2, -512) };
        let mut fields = vec![
            (frames[0], 8),
            (PID.into(), 4),
            (PID.into(), 4),
            (frames.len() as u64 + 1, 8),
            (context.cast_unsigned(), 8),
        ];
        fields.extend(frames.iter().map(|&frame| (frame, 8)));
        self.record(9, misc, &fields, b"")
    }
}
