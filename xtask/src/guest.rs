//! Runs a command as root in a QEMU guest with one of Debian's kernels.
//!
//! The guest sees this machine's files read-only at the same paths, and has no network. Its /tmp and
//! /boot are its own.

use std::io::Write;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::Child;

use anyhow::{Context, Result, bail};
use xshell::{Shell, cmd};

use crate::{packages, tool_cache};

pub const KERNELS: [&str; 2] = ["6.1", "6.12"];
pub const PACKAGES: &[&str] = &["qemu-system-x86", "busybox-static", "cpio", "kmod", "xz-utils"];
const INIT: &str = include_str!("../guest/init.sh");
const MEMORY: &str = "3072M";
const TIME_LIMIT: &str = "1200";

pub struct Kernel {
    pub release: String,
    /// Where its packages are unpacked.
    pub folder: PathBuf,
}

/// Ends a helper process when the guest is done.
struct Helper(Child);

impl Drop for Helper {
    fn drop(&mut self) {
        // It usually exits with the guest.
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}

impl Kernel {
    /// The cloud flavour is small, and so is its debug package.
    pub fn meta_package(version: &str, architecture: &str) -> String {
        if version == KERNELS[0] {
            format!("linux-image-cloud-{architecture}")
        } else {
            format!("linux-image-{version}-cloud-{architecture}")
        }
    }

    /// In what `apt-cache depends` says of that package.
    pub fn release_in(depends: &str) -> Option<String> {
        depends.lines().find_map(|line| Some(line.trim().strip_prefix("Depends: linux-image-")?.to_owned()))
    }

    pub fn fetch(sh: &Shell, version: &str, with_debug_files: bool) -> Result<Self> {
        let meta = Self::meta_package(version, "amd64");
        let find_release =
            || Self::release_in(&cmd!(sh, "apt-cache depends {meta}").ignore_stderr().read().ok()?);
        let cached = find_release()
            .filter(|release| tool_cache().is_ok_and(|cache| cache.join("kernels").join(release).exists()));
        let release = match cached {
            Some(release) => release,
            None => packages::update_lists(sh)
                .and_then(|()| find_release().with_context(|| format!("apt knows no package {meta}")))?,
        };
        let folder = sh.create_dir(tool_cache()?.join("kernels").join(&release))?;
        let _inside = sh.push_dir(&folder);
        for suffix in ["", "-dbg"].into_iter().take(1 + usize::from(with_debug_files)) {
            let package = format!("linux-image-{release}{suffix}");
            if !sh.path_exists(&package) {
                cmd!(sh, "apt-get -qq -o APT::Sandbox::User=root download {package}").run()?;
                let archive = sh
                    .read_dir(".")?
                    .into_iter()
                    .find(|path| path.extension().is_some_and(|end| end == "deb"))
                    .context("apt left no file")?;
                cmd!(sh, "dpkg -x {archive} .").run()?;
                sh.remove_path(archive)?;
                cmd!(sh, "depmod -b . {release}").run()?;
                sh.write_file(package, "")?;
            }
        }
        Ok(Self { release, folder })
    }

    /// Gives the command's exit status. An error means that the guest itself failed.
    pub fn run(&self, sh: &Shell, cpus: u32, command: &str, output: &mut dyn Write) -> Result<i32> {
        let scratch = sh.create_temp_dir()?;
        let (scratch, Self { release, folder }) = (scratch.path(), self);
        let initrd = self.make_initrd(sh, scratch)?;
        let (control, view) = (sh.create_dir(scratch.join("control"))?, sh.create_dir(scratch.join("view"))?);
        let environment =
            format!("export PATH='{}' HOME=/tmp GUEST_KERNEL='{}'", sh.var("PATH")?, folder.display());
        sh.write_file(
            control.join("command"),
            format!("{environment}\ncd '{}'\n{command}\n", sh.current_dir().display()),
        )?;

        // This virtiofsd cannot export read-only, so it gets a read-only mount in a namespace of its own.
        let serve = "mount --bind / $1 && mount -o remount,bind,ro $1 && exec /usr/lib/qemu/virtiofsd --socket-path=$1.socket -o source=$1,cache=always";
        let servers = [
            cmd!(sh, "unshare -m sh -c {serve} - {view}"),
            cmd!(sh, "/usr/lib/qemu/virtiofsd --socket-path={control}.socket -o source={control}"),
        ];
        let log = std::fs::File::create(scratch.join("servers"))?;
        let start =
            |server| Ok(Helper(std::process::Command::from(server).stderr(log.try_clone()?).spawn()?));
        let _servers = servers.into_iter().map(start).collect::<Result<Vec<_>>>()?;

        let cpus = cpus.to_string();
        // With a thread for each CPU, QEMU 7 may run kernel code that has just been patched as it was
        // before, and so panics the guest when tracepoints are switched.
        let mut qemu = cmd!(sh, "timeout {TIME_LIMIT} qemu-system-x86_64 -accel tcg,thread=single -cpu max,la57=off -smp {cpus} -m {MEMORY}")
            .args("-nodefaults -nic none -display none -no-reboot -machine memory-backend=memory -object".split(' '))
            .arg(format!("memory-backend-memfd,id=memory,size={MEMORY},share=on"))
            .args(["-serial", &format!("file:{}/console", scratch.display()), "-serial", "file:/dev/stdout"])
            .args(["-kernel", &format!("{}/boot/vmlinuz-{release}", folder.display()), "-initrd"])
            .arg(initrd)
            .args(["-append", &format!("console=ttyS0 quiet panic=-1 cryptomgr.notests no_timer_check kernel_folder={}", folder.display())]);
        for share in ["view", "control"] {
            let socket = scratch.join(format!("{share}.socket"));
            (0..500)
                .take_while(|_| !socket.exists())
                .for_each(|_| std::thread::sleep(std::time::Duration::from_millis(10)));
            qemu = qemu.args(["-chardev", &format!("socket,id={share},path={}", socket.display())]);
            qemu = qemu.args(["-device", &format!("vhost-user-fs-pci,chardev={share},tag={share}")]);
        }
        // QEMU would truncate a file that our own output goes to.
        let mut qemu =
            Helper(std::process::Command::from(qemu).stdout(std::process::Stdio::piped()).spawn()?);
        std::io::copy(&mut qemu.0.stdout.take().context("QEMU has no output")?, output)?;
        let ended = qemu.0.wait()?;
        match sh.read_file(control.join("status")) {
            Ok(status) => Ok(status.trim().parse()?),
            Err(_) => bail!(
                "the guest with Linux {release} failed ({ended}):\n{}",
                String::from_utf8_lossy(&sh.read_binary_file(scratch.join("console"))?)
            ),
        }
    }

    fn make_initrd(&self, sh: &Shell, scratch: &Path) -> Result<PathBuf> {
        let _inside = sh.push_dir(sh.create_dir(scratch.join("initrd"))?);
        sh.copy_file("/bin/busybox", "busybox")?;
        sh.write_file("init", INIT)?;
        std::fs::set_permissions(sh.current_dir().join("init"), PermissionsExt::from_mode(0o755))?;
        unpack_modules(sh, self, &["virtio_pci", "virtiofs"])?;
        cmd!(sh, "cpio --quiet -o -H newc -O ../initrd.cpio").stdin(cmd!(sh, "ls").read()?).quiet().run()?;
        Ok(scratch.join("initrd.cpio"))
    }
}

/// Unpacks modules and those that they need into the current folder, numbered in the order of loading.
pub fn unpack_modules(sh: &Shell, Kernel { release, folder }: &Kernel, names: &[&str]) -> Result<()> {
    let needed = cmd!(sh, "modprobe -d {folder} -S {release} -a --show-depends {names...}").read()?;
    let mut modules = Vec::new();
    for path in needed.lines().filter_map(|line| line.strip_prefix("insmod ")).map(str::trim) {
        if !modules.contains(&path) {
            sh.write_file(format!("{:02}.ko", modules.len()), cmd!(sh, "xz -dcf {path}").output()?.stdout)?;
            modules.push(path);
        }
    }
    Ok(())
}
