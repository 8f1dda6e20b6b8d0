//! Prepares the arm64 guest, which `xtask/guest/arm64.sh` boots: Debian's kernel, busybox, libc and prof.

use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use xshell::{Shell, cmd};

use crate::guest::{Kernel, unpack_modules};
use crate::{dist, packages, target_folder, tool_cache};

const PACKAGES: &[&str] = &["qemu-system-arm", "cpio", "kmod", "xz-utils"];
const INIT: &str = include_str!("../guest/arm64-init.sh");
const LIBRARIES: &str = "/usr/aarch64-linux-gnu/lib";

/// Sets `ARM64_GUEST` for that script.
pub fn prepare(sh: &Shell, version: &str) -> Result<()> {
    packages::install(sh, PACKAGES)?;
    let (kernel, prof) = (fetch(sh, version)?, dist::compile(sh, "aarch64", "emulated")?);
    let guest = target_folder()?.join("arm64-guest");
    sh.remove_path(&guest)?;
    let _inside = sh.push_dir(sh.create_dir(guest.join("root"))?);
    sh.copy_file(kernel.folder.join(format!("boot/vmlinuz-{}", kernel.release)), "../kernel")?;
    let (programs, libraries) = (sh.create_dir("bin")?, sh.create_dir("lib")?);
    sh.copy_file(prof, &programs)?;
    sh.copy_file(kernel.folder.join("bin/busybox"), &programs)?;
    for name in ["ld-linux-aarch64.so.1", "libc.so.6"] {
        sh.copy_file(Path::new(LIBRARIES).join(name), &libraries)?;
    }
    sh.write_file("init", INIT)?;
    std::fs::set_permissions(sh.current_dir().join("init"), PermissionsExt::from_mode(0o755))?;
    unpack_modules(sh, &kernel, &["virtio_mmio", "virtio_blk"])?;
    cmd!(sh, "cpio --quiet -o -H newc -O ../root.cpio").stdin(cmd!(sh, "find .").read()?).quiet().run()?;
    sh.set_var("ARM64_GUEST", guest);
    Ok(())
}

/// The guest sees none of this machine's files.
pub fn run(sh: &Shell, command: &str) -> Result<()> {
    let folder = sh.create_temp_dir()?;
    let folder = folder.path();
    sh.write_file(folder.join("run.sh"), command)?;
    Ok(cmd!(sh, "bash xtask/guest/arm64.sh {folder}").quiet().run()?)
}

/// With busybox beside it. apt gets a state of its own, so that this machine's knows nothing of arm64.
fn fetch(sh: &Shell, version: &str) -> Result<Kernel> {
    let folder = tool_cache()?.join("kernels").join(format!("{version}-arm64"));
    if !sh.path_exists(folder.join("release")) {
        sh.remove_path(&folder)?;
        let _inside = sh.push_dir(sh.create_dir(&folder)?);
        let state = sh.create_temp_dir()?;
        let options = apt_options(sh, state.path())?;
        let (options, meta) = (&options, Kernel::meta_package(version, "arm64"));
        cmd!(sh, "apt-get -qq {options...} update").quiet().run()?;
        let release = Kernel::release_in(&cmd!(sh, "apt-cache {options...} depends {meta}").read()?)
            .with_context(|| format!("apt knows no package {meta}"))?;
        cmd!(sh, "apt-get -qq {options...} download linux-image-{release} busybox-static").quiet().run()?;
        for archive in sh.read_dir(".")? {
            cmd!(sh, "dpkg -x {archive} .").quiet().run()?;
            sh.remove_path(archive)?;
        }
        ensure!(sh.path_exists("bin/busybox"), "busybox-static has no bin/busybox");
        cmd!(sh, "depmod -b . {release}").run()?;
        sh.write_file("release", release)?;
    }
    Ok(Kernel { release: sh.read_file(folder.join("release"))?, folder })
}

fn apt_options(sh: &Shell, state: &Path) -> Result<[String; 6]> {
    sh.create_dir(state.join("lists/partial"))?;
    sh.write_file(state.join("status"), "")?;
    let state = state.display();
    Ok([
        "-oAPT::Architecture=arm64".to_owned(),
        "-oAPT::Architectures=arm64".to_owned(),
        "-oAPT::Sandbox::User=root".to_owned(),
        format!("-oDir::State={state}"),
        format!("-oDir::State::status={state}/status"),
        format!("-oDir::Cache={state}"),
    ])
}
