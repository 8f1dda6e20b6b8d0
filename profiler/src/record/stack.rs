//! The frames of one sample, between the unwinder and the file.

use profiler_common::step::End;

use crate::cursor::Words;
use crate::perfdata::python::PythonFrame;

/// Leaf first.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Stack {
    pub kernel: Vec<u64>,
    pub user: Vec<u64>,
    /// Those whose native frames have been cut off since do not count.
    pub python: Vec<PythonFrame>,
    pub end: End,
}

impl Default for Stack {
    fn default() -> Self {
        Self { kernel: Vec::new(), user: Vec::new(), python: Vec::new(), end: End::NoUserStack }
    }
}

impl Stack {
    pub(super) fn python_words(&self) -> Words<'_> {
        let kept =
            self.python.partition_point(|frame| !self.user.is_empty() && frame.depth() <= self.user.len());
        Words::native(bytemuck::cast_slice(&self.python[..kept]))
    }
}
