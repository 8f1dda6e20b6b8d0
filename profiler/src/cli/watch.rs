//! Shows a recording while it is made.

use std::os::fd::OwnedFd;

use anyhow::Result;

use crate::record::{self, Output, Settings};
use crate::replay::Input;

/// Records through a pipe into `show`, which ends it by leaving.
/// Gives the recorder's exit status, and what `show` gives.
pub fn watch<T: Send>(
    settings: Settings,
    name: &str,
    show: impl FnOnce(Input) -> T + Send,
) -> Result<(u8, T)> {
    let (reader, writer) = std::io::pipe()?;
    let input = Input { file: OwnedFd::from(reader).into(), name: name.to_owned() };
    std::thread::scope(|scope| {
        let (viewer, mut notes) = (scope.spawn(|| show(input)), Vec::new());
        let status = record::record(settings, &mut Output::stream(OwnedFd::from(writer).into()), |account| {
            notes = account.notes()
        });
        let shown = viewer.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic));
        notes.iter().for_each(|note| log::warn!("{note}"));
        Ok((status?, shown))
    })
}
