//! Gives Python's functions and lines addresses that no process has, so that stacks can hold them as
//! they hold native frames. Each source file is an image.

use foldhash::fast::RandomState;
use hashbrown::HashMap;
use indexmap::IndexSet;

use super::{ImageId, Mapping};
use crate::perfdata::python::PythonFrame;

const FIRST_ADDRESS: u64 = 1 << 62;
const LINES: u64 = PythonFrame::LINES;

/// A function has an offset for each line number.
#[derive(Default)]
pub struct PythonFunctions {
    list: IndexSet<(ImageId, Box<[u8]>), RandomState>,
    /// The recording's numbers, which may be given anew, and their places in `list`.
    places: HashMap<u32, u64>,
}

impl PythonFunctions {
    pub(super) fn add(&mut self, number: u32, image: ImageId, name: &[u8]) {
        self.places.insert(number, self.list.insert_full((image, name.into())).0 as u64);
    }

    pub fn mapping(&self, address: u64) -> Option<Mapping> {
        let offset = address.checked_sub(FIRST_ADDRESS)?;
        let ((image, _), start) = (self.list.get_index((offset / LINES) as usize)?, address - offset % LINES);
        Some(Mapping { start, end: start + LINES, file_offset: start - FIRST_ADDRESS, image: *image })
    }

    /// The name and the start of the function at an offset of its image, and the line.
    pub fn at(&self, offset: u64) -> (&[u8], u64, Option<u32>) {
        let line = offset % LINES;
        (&self.list[(offset / LINES) as usize].1, offset - line, (line != 0).then_some(line as u32))
    }

    /// Puts frames, innermost first, in place of the evaluator's. Those beyond a cut follow the last frame.
    pub fn splice(&self, frames: impl Iterator<Item = PythonFrame>, stack: &mut Vec<u64>) {
        let (native, mut next) = (stack.len(), 0);
        for frame in frames {
            stack.extend_from_within(next.min(native)..frame.depth().clamp(next.min(native), native));
            let place = self.places.get(&frame.function());
            stack.push(place.map_or(0, |place| FIRST_ADDRESS + place * LINES + frame.line()));
            next = next.max(frame.depth() + 1);
        }
        stack.extend_from_within(next.min(native)..native);
        stack.drain(..native);
    }
}

#[test]
fn frames_replace_the_evaluator_and_follow_a_cut() {
    let (mut functions, mut stack) = (PythonFunctions::default(), vec![100, 101, 102, 103, 104]);
    functions.add(2, ImageId(0), b"work");
    let frames = [(1, 7), (1, 8), (3, 9), (5, 10)].map(|(depth, line)| PythonFrame::new(depth, 2, line));
    functions.splice(frames.into_iter(), &mut stack);
    assert_eq!(stack.iter().map(|address| address % LINES).collect::<Vec<_>>(), [100, 7, 8, 102, 9, 104, 10]);
}
