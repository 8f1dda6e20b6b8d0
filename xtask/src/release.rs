//! Packs the static program with its files, as a tarball and a .deb.

use std::path::{Path, PathBuf};

use anyhow::Result;
use xshell::{Shell, cmd};

use crate::install::{Layout, Programs};
use crate::{dist, target_folder};

const VERSION: &str = env!("CARGO_PKG_VERSION");

/// Gives the program, the tarball and the .deb.
pub fn build(sh: &Shell, cpu: &str) -> Result<[PathBuf; 3]> {
    let own = dist::given_or_built(sh)?;
    let installed = if cpu == dist::OWN_CPU { own.clone() } else { dist::build_for(sh, cpu)? };
    let (programs, folder) = (Programs { installed, own }, sh.create_dir(target_folder()?.join("dist"))?);
    Ok([programs.installed.clone(), tarball(sh, cpu, &programs, &folder)?, deb(sh, cpu, &programs, &folder)?])
}

/// To be unpacked in /usr/local.
fn tarball(sh: &Shell, cpu: &str, programs: &Programs, folder: &Path) -> Result<PathBuf> {
    let (stage, name) = (tempfile::tempdir()?, format!("prof-{VERSION}-{cpu}-linux"));
    let layout =
        Layout { destdir: stage.path().into(), prefix: "/usr/local".into(), sysconfdir: "/etc".into() };
    layout.add_files(sh, programs)?;
    let (parent, file) = (layout.staged("/usr".as_ref()), folder.join(format!("{name}.tar.gz")));
    std::fs::rename(parent.join("local"), parent.join(&name))?;
    cmd!(sh, "tar --owner=0 --group=0 --sort=name -czf {file} -C {parent} {name}").run()?;
    Ok(file)
}

fn deb(sh: &Shell, cpu: &str, programs: &Programs, folder: &Path) -> Result<PathBuf> {
    let stage = tempfile::tempdir()?;
    let tree = stage.path().join("prof");
    let layout = Layout { destdir: tree.clone(), prefix: "/usr".into(), sysconfdir: "/etc".into() };
    layout.add_files(sh, programs)?;
    layout.add_settings(sh)?;
    cmd!(sh, "gzip -9nr {tree}/usr/share/man").run()?;

    let architecture = dist::debian_name(cpu);
    let size = cmd!(sh, "du -sk --apparent-size {tree}").read()?;
    let size = size.split('\t').next().unwrap_or_default();
    let control = sh.read_file("packaging/deb/control")?
        + &format!("Version: {VERSION}\nArchitecture: {architecture}\nInstalled-Size: {size}\n");
    let add = |name, content: &[u8], mode| layout.write(&Path::new("DEBIAN").join(name), content, mode);
    add("control", control.as_bytes(), 0o644)?;
    add("conffiles", format!("{}\n", layout.settings().display()).as_bytes(), 0o644)?;
    for script in ["postinst", "prerm"] {
        add(script, &sh.read_binary_file(format!("packaging/deb/{script}.sh"))?, 0o755)?;
    }
    let file = folder.join(format!("prof_{VERSION}_{architecture}.deb"));
    cmd!(sh, "dpkg-deb --root-owner-group -Zgzip --build {tree} {file}").ignore_stdout().run()?;
    Ok(file)
}
