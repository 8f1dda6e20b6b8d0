//! A folder to work in, a shell to run prof from, and ways to read what it prints.

pub mod cgroup;
pub mod fixture;
pub mod portable;
pub mod samples;
pub mod terminal;
pub mod web;

use std::io::Write;
use std::os::unix::fs::{PermissionsExt, symlink};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use tempfile::TempDir;

use self::samples::Samples;

pub const CFLAGS: &str = "-O2 -g -fomit-frame-pointer -fno-optimize-sibling-calls -fno-inline -fno-ipa-icf";
const SECONDS_A_SCRIPT: &str = "300";

/// Leaves the test unless all of these are there: `"root"`, `$VARIABLES`, commands, or absolute paths.
macro_rules! needs {
    ($($need:expr),+) => {
        if !$crate::support::has_all(&[$($need),+]) {
            return;
        }
    };
}

pub fn has_all(needs: &[&str]) -> bool {
    let in_path =
        |command: &str| std::env::split_paths(&search_path()).any(|folder| folder.join(command).exists());
    let is_there = |need: &&str| match *need {
        "root" => rustix::process::geteuid().is_root(),
        "sampling" => Command::new(prof())
            .args(["test", "own programs"])
            .output()
            .is_ok_and(|output| output.status.success()),
        variable if let Some(name) = variable.strip_prefix('$') => std::env::var_os(name).is_some(),
        path if path.starts_with('/') => Path::new(path).exists(),
        command => in_path(command),
    };
    let Some(missing) = needs.iter().find(|need| !is_there(need)) else { return true };
    assert!(std::env::var_os("CI").is_none(), "this test needs {missing}");
    // Past the harness, which shows only the output of failed tests.
    std::io::stderr().write_all(format!("SKIPPED, as it needs {missing}: ").as_bytes()).unwrap();
    false
}

/// The file under test: the static one, when `cargo xtask test` has built it.
pub fn prof() -> PathBuf {
    std::env::var_os("PROF").map_or(env!("CARGO_BIN_EXE_prof").into(), PathBuf::from)
}

pub fn tests_folder() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../tests")
}

fn search_path() -> String {
    format!("{}:/usr/sbin:/sbin:/usr/lib/llvm-22/bin", std::env::var("PATH").unwrap())
}

pub struct Output {
    pub status: i32,
    pub stdout: String,
    pub stderr: String,
}

impl Output {
    /// The number that stands just before `words` in the messages.
    pub fn number_before(&self, words: &str) -> f64 {
        let number = self
            .stderr
            .split_once(words)
            .and_then(|(before, _)| before.rsplit([' ', '(']).next()?.parse().ok());
        number.unwrap_or_else(|| panic!("no number before '{words}' in:\n{}", self.stderr))
    }

    /// Standard output, with an object on each line.
    pub fn json_lines(&self) -> Vec<serde_json::Value> {
        self.stdout.lines().map(|line| serde_json::from_str(line).expect(line)).collect()
    }
}

/// Has a home of its own. The processes that its scripts leave behind end with it.
pub struct Sandbox {
    folder: TempDir,
    process_groups: std::cell::RefCell<Vec<std::process::Child>>,
}

impl Sandbox {
    pub fn new() -> Self {
        let folder = tempfile::Builder::new().prefix("prof-test").tempdir().unwrap();
        std::fs::set_permissions(folder.path(), PermissionsExt::from_mode(0o755)).unwrap();
        for name in ["work", "home", "bin"] {
            std::fs::create_dir(folder.path().join(name)).unwrap();
        }
        symlink(prof(), folder.path().join("bin/prof")).unwrap();
        Self { folder, process_groups: Default::default() }
    }

    /// With `./chain`, built from tests/programs/chain.c.
    pub fn with_chain() -> Self {
        let sandbox = Self::new();
        sandbox.ok("cp $PROGRAMS/chain.c . && gcc $CFLAGS -pthread chain.c -o chain");
        sandbox
    }

    /// With `./app`, built from that file of tests/programs by this command.
    pub fn with_app(compiler: &str, source: &str) -> Self {
        let sandbox = Self::new();
        sandbox.ok(&format!("cp $PROGRAMS/{source} . && {compiler} -o app {source}"));
        sandbox
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.folder.path().join("work").join(name)
    }

    pub fn write(&self, name: &str, content: impl AsRef<[u8]>) {
        std::fs::write(self.path(name), content).unwrap();
    }

    pub fn read(&self, name: &str) -> Vec<u8> {
        std::fs::read(self.path(name)).unwrap()
    }

    pub fn run(&self, script: &str) -> Output {
        let root = self.folder.path();
        let files = ["stdout", "stderr"].map(|_| tempfile::NamedTempFile::new_in(root).unwrap());
        // It leads the process group, and so keeps its id from being reused until the sandbox ends.
        let leader = Command::new("sleep")
            .arg("3600")
            .stdout(Stdio::null())
            .stderr(Stdio::null())
            .process_group(0)
            .spawn()
            .unwrap();
        let status = Command::new("timeout")
            .args(["--foreground", "-s", "KILL", SECONDS_A_SCRIPT, "bash", "-euo", "pipefail", "-c", script])
            .current_dir(self.path(""))
            .env("PATH", format!("{}/bin:{}", root.display(), search_path()))
            .env(
                "RUSTUP_HOME",
                std::env::var_os("RUSTUP_HOME")
                    .map_or(std::env::home_dir().unwrap().join(".rustup"), PathBuf::from),
            )
            .envs([
                ("HOME", root.join("home")),
                ("PROF", prof()),
                ("PROGRAMS", tests_folder().join("programs")),
            ])
            .envs([
                ("CFLAGS", CFLAGS),
                ("DEBUGINFOD_URLS", ""),
                ("PROF_RECORD_FLAGS", ""),
                ("LC_ALL", "C.UTF-8"),
            ])
            .env_remove("XDG_CACHE_HOME")
            .env_remove("XDG_STATE_HOME")
            .stdin(Stdio::null())
            .stdout(files[0].reopen().unwrap())
            .stderr(files[1].reopen().unwrap())
            .process_group(leader.id().cast_signed())
            .status()
            .unwrap();
        self.process_groups.borrow_mut().push(leader);
        let [stdout, stderr] =
            files.map(|file| String::from_utf8_lossy(&std::fs::read(file.path()).unwrap()).into_owned());
        assert!(!stderr.contains("panicked"), "{script}\n{stderr}");
        Output { status: status.code().unwrap_or(-1), stdout, stderr }
    }

    /// The script must succeed.
    #[track_caller]
    pub fn ok(&self, script: &str) -> Output {
        let output = self.run(script);
        assert_eq!(output.status, 0, "{script}\n{}{}", output.stdout, output.stderr);
        output
    }

    /// Each of these arguments of prof must fail, with one line that has its message.
    #[track_caller]
    pub fn expect_refusals(&self, mistakes: &[(&str, &str)]) {
        for (arguments, message) in mistakes {
            let Output { status, stderr, .. } = self.run(&format!("prof {arguments}"));
            assert!(status > 0 && stderr.lines().count() == 1, "{arguments}: {stderr}");
            assert_has(&stderr, message);
        }
    }

    /// The first column of `prof stat -x,` with these arguments.
    #[track_caller]
    pub fn counts(&self, arguments: &str) -> Vec<u64> {
        let rows = self.ok(&format!("prof stat -x, {arguments}")).stderr;
        rows.lines().map(|row| row.split(',').next().unwrap().parse().expect(&rows)).collect()
    }

    /// What `prof script` shows with these flags.
    #[track_caller]
    pub fn samples(&self, flags: &str) -> Samples {
        Samples::parse(self.ok(&format!("prof script -F {} {flags}", samples::FIELDS)))
    }
}

impl Drop for Sandbox {
    fn drop(&mut self) {
        for mut leader in self.process_groups.take() {
            let _ = rustix::process::kill_process_group(
                rustix::process::Pid::from_child(&leader),
                rustix::process::Signal::KILL,
            );
            let _ = leader.wait();
        }
    }
}

#[track_caller]
pub fn assert_has(text: &str, part: &str) {
    assert!(text.contains(part), "'{part}' is not in:\n{}", text.chars().take(3000).collect::<String>());
}
