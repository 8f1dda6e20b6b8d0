//! Lays out prof's files under a prefix: for `cargo xtask install`, the tarball and the .deb.

use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use xshell::{Shell, cmd};

use crate::{dist, root};

pub struct Layout {
    /// Goes before each path that is written to, and into no file.
    pub destdir: PathBuf,
    pub prefix: PathBuf,
    pub sysconfdir: PathBuf,
}

/// The programs to install and to run here, which differ for another CPU.
pub struct Programs {
    pub installed: PathBuf,
    pub own: PathBuf,
}

/// As with make, each variable is a word such as `prefix=/usr`, or else in the environment.
pub fn run(sh: &Shell, words: &[String]) -> Result<()> {
    let mut values =
        ["DESTDIR", "prefix", "sysconfdir"].map(|name| (name, std::env::var_os(name).map(PathBuf::from)));
    for word in words {
        let (name, value) = word.trim_start_matches("--").split_once('=').unwrap_or_default();
        let Some(own) = values.iter_mut().find(|(own, _)| own.eq_ignore_ascii_case(name)) else {
            bail!("expected DESTDIR=DIR, prefix=DIR or sysconfdir=DIR, and not {word}");
        };
        own.1 = Some(value.into());
    }
    let [destdir, prefix, sysconfdir] =
        values.map(|(_, value)| value.filter(|value| !value.as_os_str().is_empty()));
    let prefix = prefix.unwrap_or("/usr/local".into());
    ensure!(prefix.is_absolute(), "prefix must be an absolute path, and not {}", prefix.display());
    let is_system = prefix == Path::new("/usr") || prefix == Path::new("/usr/local");
    let sysconfdir = prefix.join(sysconfdir.unwrap_or(if is_system { "/etc" } else { "etc" }.into()));
    let layout = Layout { destdir: std::path::absolute(destdir.unwrap_or("/".into()))?, prefix, sysconfdir };
    let program = dist::given_or_built(sh)?;
    layout.add_files(sh, &Programs { installed: program.clone(), own: program })?;
    layout.add_settings(sh)?;
    println!("{}", layout.staged(&layout.prefix.join("bin/prof")).display());
    Ok(())
}

impl Layout {
    /// All that goes under the prefix.
    pub fn add_files(&self, sh: &Shell, Programs { installed, own }: &Programs) -> Result<()> {
        let add = |name: &str, content: &[u8]| self.write(&self.prefix.join(name), content, 0o644);
        self.write(&self.prefix.join("bin/prof"), &sh.read_binary_file(installed)?, 0o755)?;

        let unit = sh
            .read_file("packaging/prof-agent.service")?
            .replace("/usr/local/bin/prof", &unit_word(&self.prefix.join("bin/prof")))
            .replace("/etc/prof/agent.toml", &unit_word(&self.settings()));
        add("lib/systemd/system/prof-agent.service", unit.as_bytes())?;

        let zsh = if self.prefix == Path::new("/usr") { "vendor-completions" } else { "site-functions" };
        for (shell, name) in [
            ("bash", "share/bash-completion/completions/prof"),
            ("zsh", &format!("share/zsh/{zsh}/_prof")),
            ("fish", "share/fish/vendor_completions.d/prof.fish"),
        ] {
            add(name, &cmd!(sh, "{own} generate {shell}").quiet().output()?.stdout)?;
        }

        let pages = tempfile::tempdir()?;
        cmd!(sh, "{own} generate man").arg(pages.path()).quiet().run()?;
        let texts = ["README.md", "CHANGELOG.md", "LICENSE-APACHE", "LICENSE-MIT", "packaging/agent.toml"];
        for (folder, files) in [
            ("share/man/man1", sh.read_dir(pages.path())?),
            ("share/doc/prof", texts.map(|name| root().join(name)).into()),
            ("share/doc/prof/docs", sh.read_dir("docs")?),
        ] {
            for file in files {
                let name = file.file_name().context("a file has a name")?.display();
                add(&format!("{folder}/{name}"), &sh.read_binary_file(&file)?)?;
            }
        }
        Ok(())
    }

    /// The agent's, unless the user has some.
    pub fn add_settings(&self, sh: &Shell) -> Result<()> {
        if self.staged(&self.settings()).exists() {
            return Ok(());
        }
        self.write(&self.settings(), &sh.read_binary_file("packaging/agent.toml")?, 0o644)
    }

    pub fn settings(&self) -> PathBuf {
        self.sysconfdir.join("prof/agent.toml")
    }

    pub fn staged(&self, path: &Path) -> PathBuf {
        self.destdir.join(path.strip_prefix("/").unwrap_or(path))
    }

    /// By renaming, so that a prof that is running can be replaced.
    pub fn write(&self, path: &Path, content: &[u8], mode: u32) -> Result<()> {
        let path = self.staged(path);
        let write = || {
            // All users may read what is installed, whatever the installer's own mask.
            rustix::process::umask(0o022.into());
            let folder = path.parent().context("a file has a folder")?;
            std::fs::create_dir_all(folder)?;
            let file = tempfile::NamedTempFile::new_in(folder)?;
            std::fs::write(&file, content)?;
            std::fs::set_permissions(&file, PermissionsExt::from_mode(mode))?;
            anyhow::Ok(file.persist(&path).map(drop)?)
        };
        write().with_context(|| format!("cannot write {}", path.display()))
    }
}

/// A path as systemd reads it in a command line.
fn unit_word(path: &Path) -> String {
    let word = path.display().to_string().replace('%', "%%");
    if word.contains(' ') { format!("\"{word}\"") } else { word }
}
