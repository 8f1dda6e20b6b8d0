//! How a sample holds Python's frames, beside a call chain that stays as perf knows it.

/// One word. From the low bits up: the line (24, zero if there is none), the function's number (28), and
/// the depth among the user frames of the evaluator's frame that it replaces (12).
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, bytemuck::NoUninit)]
#[repr(transparent)]
pub struct PythonFrame(pub u64);

impl PythonFrame {
    pub const LINES: u64 = 1 << 24;
    pub const FUNCTIONS: u32 = 1 << 28;
    const DEPTH_SHIFT: u32 = 52;

    pub fn new(depth: usize, function: u32, line: u32) -> Self {
        let line = Some(u64::from(line)).filter(|&line| line < Self::LINES).unwrap_or(0);
        Self((depth as u64) << Self::DEPTH_SHIFT | (u64::from(function) * Self::LINES) | line)
    }

    pub fn depth(self) -> usize {
        (self.0 >> Self::DEPTH_SHIFT) as usize
    }

    pub fn function(self) -> u32 {
        (self.0 / Self::LINES) as u32 % Self::FUNCTIONS
    }

    pub fn line(self) -> u64 {
        self.0 % Self::LINES
    }
}
