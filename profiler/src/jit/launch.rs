//! Gives a `node` or `java` command the flags without which its code has no names, or no whole stacks.

use std::ffi::OsString;
use std::path::{Path, PathBuf};

use anyhow::{Result, bail};
use rustix::fs::{Access, access};

use super::hotspot::{FIRST_WITH_MAPS, FRAME_POINTER_FLAG};
use crate::binary::Root;
use crate::capture::command::Child;

pub const NODE_FLAGS: [&str; 2] = ["--perf-basic-prof", "--interpreted-frames-native-stack"];
/// The map turns V8's log on. These send it to a file without a name.
const NODE_LOG_FLAGS: [&str; 2] = ["--logfile=+", "--no-logfile-per-isolate"];
/// With the first, it needs no signal to answer. The map at its exit has the code since the last answer.
const JAVA_MAP_FLAGS: [&str; 3] =
    ["-XX:+StartAttachListener", "-XX:+UnlockDiagnosticVMOptions", "-XX:+DumpPerfMapAtExit"];
/// How many pids to pass over because they have a map already.
const MAX_FORKS: usize = 64;

/// When it is dropped, the map that only its flags caused is removed.
#[derive(Default)]
pub struct Launch {
    map: Option<PathBuf>,
}

impl Launch {
    /// Forks the command with the flags that it needs, and says which those are.
    pub fn fork(
        mut command: Vec<OsString>,
        notes: &mut Vec<String>,
        fork: impl Fn(&[OsString]) -> Result<Child>,
    ) -> Result<(Child, Self)> {
        let program = Path::new(&command[0]).to_owned();
        let name = program.file_name().and_then(|name| name.to_str()).unwrap_or_default();
        let given: Vec<String> =
            command[1..].iter().map(|word| word.to_string_lossy().into_owned()).collect();
        let flags = match name {
            "java" => java_flags(&given, java_version(&program)),
            // V8 aborts if it cannot write its map.
            name if is_node(name) && access("/tmp", Access::WRITE_OK).is_ok() => {
                node_flags(&given, &std::env::var("NODE_OPTIONS").unwrap_or_default())
            }
            _ => Vec::new(),
        };
        if flags.is_empty() {
            return Ok((fork(&command)?, Self::default()));
        }
        notes.push(format!(
            "added {} to {name}'s arguments; --no-runtime-flags turns that off",
            flags.join(" ")
        ));
        command.splice(1..1, flags.iter().map(OsString::from));
        let map_of = |child: &Child| PathBuf::from(format!("/tmp/perf-{}.map", child.pid()));
        let mut child = fork(&command)?;
        // What lies there may be another user's, or a link that the runtime would write through.
        for _ in 0..MAX_FORKS {
            if map_of(&child).symlink_metadata().is_err() {
                let is_ours = flags.contains(&NODE_FLAGS[0]) || flags.contains(&JAVA_MAP_FLAGS[2]);
                let map = is_ours.then(|| map_of(&child));
                return Ok((child, Self { map }));
            }
            child.dismiss();
            child = fork(&command)?;
        }
        bail!("/tmp is full of other processes' perf-PID.map files: remove them, or pass --no-runtime-flags")
    }
}

impl Drop for Launch {
    fn drop(&mut self) {
        // A runtime that failed to start has written none.
        let _ = self.map.as_ref().map(std::fs::remove_file);
    }
}

pub fn is_node(file_name: &str) -> bool {
    matches!(file_name, "node" | "nodejs")
}

/// What the user has said of a flag, for or against, stands.
fn node_flags(arguments: &[String], options: &str) -> Vec<&'static str> {
    let words =
        arguments.iter().map(String::as_str).take_while(|&word| word != "--").chain(options.split(' '));
    let names = words.filter_map(|word| Some(word.strip_prefix("--")?.split('=').next()?.replace('_', "-")));
    let names: Vec<String> = names.map(|name| name.strip_prefix("no-").unwrap_or(&name).to_owned()).collect();
    let is_given = |flag: &str| names.iter().any(|name| name.starts_with(&flag[2..]));
    let mut flags: Vec<_> = NODE_FLAGS.into_iter().filter(|flag| !is_given(flag)).collect();
    // A program's own `--log-level` is not among these.
    let logs = [
        "prof",
        "log",
        "log-all",
        "log-code",
        "log-deopt",
        "log-ic",
        "log-maps",
        "logfile",
        "logfile-per-isolate",
    ];
    if flags.contains(&NODE_FLAGS[0]) && !names.iter().any(|name| logs.contains(&name.as_str())) {
        flags.extend(NODE_LOG_FLAGS);
    }
    flags
}

fn java_flags(arguments: &[String], version: Option<u32>) -> Vec<&'static str> {
    let mut flags = vec![FRAME_POINTER_FLAG];
    match version {
        Some(FIRST_WITH_MAPS..) => flags.extend(JAVA_MAP_FLAGS),
        Some(_) => {}
        None => flags.extend(["-XX:+IgnoreUnrecognizedVMOptions"].into_iter().chain(JAVA_MAP_FLAGS)),
    }
    // The unlocking must come before ours, wherever the user has it.
    flags.retain(|&flag| {
        flag == JAVA_MAP_FLAGS[1] || !arguments.iter().any(|given| given.get(5..) == flag.get(5..))
    });
    if flags == [JAVA_MAP_FLAGS[1]] { Vec::new() } else { flags }
}

/// From the file `release` of its installation. An unknown flag would keep it from starting.
fn java_version(program: &Path) -> Option<u32> {
    let in_path = || {
        let folders = std::env::var_os("PATH")?;
        std::env::split_paths(&folders)
            .map(|folder| folder.join(program))
            .find(|path| access(path, Access::EXEC_OK).is_ok())
    };
    let path = if program.components().count() > 1 { program.to_owned() } else { in_path()? };
    let release = path.canonicalize().ok()?.parent()?.parent()?.join("release");
    let text = std::io::read_to_string(Root::Own.open(&release).ok()?).ok()?;
    let version = text.lines().find_map(|line| line.strip_prefix("JAVA_VERSION=\""))?;
    version.split(|character: char| !character.is_ascii_digit()).next()?.parse().ok()
}

#[test]
fn the_users_own_flags_stand() {
    let words = |text: &str| text.split(' ').map(str::to_owned).collect::<Vec<_>>();
    assert_eq!(node_flags(&words("app.js --log-level=2"), ""), [NODE_FLAGS, NODE_LOG_FLAGS].concat());
    assert_eq!(node_flags(&words("--prof app.js"), ""), NODE_FLAGS);
    assert_eq!(node_flags(&words("app.js"), "--perf_basic_prof_only_functions"), [NODE_FLAGS[1]]);
    assert_eq!(java_flags(&words("App"), Some(1)), [FRAME_POINTER_FLAG]);
    assert_eq!(java_flags(&words("-XX:-PreserveFramePointer App"), Some(17)), JAVA_MAP_FLAGS);
    assert!(java_flags(&words("App"), None).contains(&"-XX:+IgnoreUnrecognizedVMOptions"));
}
