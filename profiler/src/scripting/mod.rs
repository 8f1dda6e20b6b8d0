//! Runs perf's Python scripts in the user's own `python3`, which gets the samples through a pipe.
//!
//! Each distinct frame and stack is sent once, so that Python only copies dictionaries. `python/driver.py`
//! is the other end, and describes the messages.

mod message;
pub mod template;

use std::ffi::OsString;
use std::io::{BufWriter, Write};
use std::os::unix::process::ExitStatusExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};

use self::message::Messages;
use crate::analysis::Selection;
use crate::replay::Replay;
use crate::text::printable_path;

/// With `-c`, the first place to import from is the current folder, which may be anyone's.
const WITHOUT_CURRENT_FOLDER: &str = "import sys; sys.path[:] = filter(None, sys.path)";
const DRIVER: &str = include_str!("python/driver.py");
/// Where distributions put perf's own scripts.
const PERF_FOLDERS: [&str; 2] = ["/usr/lib/perf-core", "/usr/libexec/perf-core"];

fn perf_folder() -> PathBuf {
    let installed = || {
        PERF_FOLDERS
            .iter()
            .map(PathBuf::from)
            .find(|folder| folder.is_dir())
            .unwrap_or(PERF_FOLDERS[0].into())
    };
    std::env::var_os("PERF_EXEC_PATH").map_or_else(installed, PathBuf::from)
}

/// `name` is a path, or one of perf's scripts, with or without `python:` before it.
pub fn find(name: &str) -> Result<PathBuf> {
    ensure!(
        !name.ends_with(".pl") && !name.starts_with("perl:"),
        "prof runs scripts in Python, and none in Perl"
    );
    let name = name.strip_prefix("python:").or(name.strip_prefix("py:")).unwrap_or(name);
    let installed = perf_folder().join("scripts/python").join(name);
    let found = [PathBuf::from(name), installed.clone(), installed.with_added_extension("py")]
        .into_iter()
        .find(|path| path.is_file());
    found.with_context(|| {
        format!(
            "there is no script {}: `prof script -g python` writes one to start from",
            printable_path(name.as_ref())
        )
    })
}

/// Gives the script's exit status.
pub fn run(script: &Path, arguments: &[OsString], selection: &Selection, replay: &mut Replay) -> Result<u8> {
    let mut command = Command::new("python3");
    command
        .args(["-c", &format!("{WITHOUT_CURRENT_FOLDER}\nexec(sys.argv.pop(1))"), DRIVER])
        .arg(script)
        .args(arguments)
        .env("PERF_EXEC_PATH", perf_folder())
        .stdin(Stdio::piped());
    let mut python =
        command.spawn().context("cannot run python3, which scripts need: install it, or put it into PATH")?;
    let pipe = python.stdin.take().expect("it was asked for");
    // It fails past the user's limit, which costs only time.
    let _ = rustix::pipe::fcntl_setpipe_size(&pipe, 1 << 20);
    let (mut pipe, mut messages) =
        (BufWriter::with_capacity(1 << 16, pipe), Messages::new(replay, selection));
    let mut next = Some(messages.first(replay));
    // A script may end before the samples do. Its status says whether that was a failure.
    while let Some(message) =
        next.filter(|message| pipe.write_all(message).and_then(|()| pipe.flush()).is_ok())
    {
        drop(message);
        next = messages.next(replay);
    }
    drop(pipe);
    let status = python.wait()?;
    Ok(status.code().or(status.signal().map(|signal| 128 + signal)).unwrap_or(1) as u8)
}
