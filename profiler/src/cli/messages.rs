//! All messages go to standard error, through the `log` crate.

use std::io::Write;

use log::{Level, LevelFilter, Log, Metadata, Record};

use crate::progress;

struct Messages;

pub fn init(verbose: u8, quiet: bool) {
    log::set_logger(&Messages).expect("this is the only logger");
    log::set_max_level(match verbose {
        _ if quiet => LevelFilter::Error,
        0 => LevelFilter::Warn,
        1 => LevelFilter::Info,
        _ => LevelFilter::Debug,
    });
    if quiet {
        progress::hide();
    }
}

impl Log for Messages {
    /// Libraries speak only at the highest level.
    fn enabled(&self, metadata: &Metadata) -> bool {
        metadata.target().starts_with("profiler") || log::max_level() >= Level::Debug
    }

    fn log(&self, record: &Record) {
        if self.enabled(record.metadata()) {
            // One write, so that the command's own output does not land inside it. There is nowhere
            // to report a failure.
            let _ = std::io::stderr().write_all(format!("prof: {}\n", record.args()).as_bytes());
        }
    }

    fn flush(&self) {}
}
