//! Follows a path by descriptors, so that what was checked is what is opened.
//!
//! For root, another user's link may lead only to that user's own files, and their FIFOs and devices stay shut.

use std::ffi::{OsStr, OsString};
use std::fs::File;
use std::io::{self, Read};
use std::os::fd::OwnedFd;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use rustix::fs::{CWD, FileType, Mode, OFlags, PROC_SUPER_MAGIC, Stat};
use rustix::io::Errno;

use crate::text::printable_path;

const MAX_LINKS: u32 = 40;
const HANDLE: OFlags = OFlags::PATH.union(OFlags::CLOEXEC);

/// A name in a folder, with all links on the way resolved.
pub struct Place {
    pub(super) folder: OwnedFd,
    /// It holds no links, but for those of /proc.
    pub(super) folder_path: PathBuf,
    pub(super) entry: Entry,
}

pub(super) struct Entry {
    pub name: OsString,
    pub found: Option<(OwnedFd, Stat)>,
    /// It is a link of /proc's to an open file, such as standard output, which only the kernel can follow.
    pub is_handed_over: bool,
    /// Another user's link stands in its place.
    pub is_lure: bool,
}

struct Walk {
    /// From where it began down to where it is.
    folders: Vec<(OwnedFd, PathBuf)>,
    /// Whether the first of them is a root that nothing leads out of.
    is_confined: bool,
    links: u32,
}

/// A file or folder that the user has named.
pub fn open(path: &Path) -> io::Result<File> {
    Place::of(path)?.open(OFlags::RDONLY)
}

/// A regular file of that folder, and not a link to one.
pub fn open_in(folder: &File, name: &str, access: OFlags) -> io::Result<File> {
    let handle = rustix::fs::openat(folder, name, HANDLE | OFlags::NOFOLLOW, Mode::empty())?;
    let found = rustix::fs::fstat(&handle).map(|about| Some((handle, about)))?;
    let entry = Entry { name: name.into(), found, is_handed_over: false, is_lure: false };
    Place { folder: folder.try_clone()?.into(), folder_path: PathBuf::new(), entry }.open_regular(access)
}

pub fn create(path: &Path, appends: bool) -> io::Result<File> {
    Place::of(path)?.create(appends)
}

pub fn read_at_most(path: &Path, max_bytes: u64) -> io::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    open(path)?.take(max_bytes + 1).read_to_end(&mut bytes)?;
    if bytes.len() as u64 > max_bytes {
        let limit = indicatif::BinaryBytes(max_bytes);
        return Err(io::Error::other(format!("it is larger than {limit}, the most for such a file")));
    }
    Ok(bytes)
}

/// Only root needs protecting, and not from the user who ran sudo.
fn is_trusted(user: u32) -> bool {
    let is_caller = || std::env::var("SUDO_UID").is_ok_and(|caller| caller.parse() == Ok(user));
    is_superior(user) || !rustix::process::geteuid().is_root() || is_caller()
}

/// Root or, in a user namespace, whoever is outside it: the machine's root then shows as nobody.
pub(super) fn is_superior(user: u32) -> bool {
    const NOBODY: u32 = 65534;
    let is_in_namespace =
        || std::fs::read_to_string("/proc/self/uid_map").is_ok_and(|map| !map.contains("4294967295"));
    user == 0 || (user == NOBODY && is_in_namespace())
}

fn refusal(why: String) -> io::Error {
    io::Error::new(io::ErrorKind::PermissionDenied, why)
}

impl Place {
    pub fn of(path: &Path) -> io::Result<Self> {
        let start = Path::new(if path.is_absolute() { "/" } else { "." });
        let folder = rustix::fs::openat(CWD, start, HANDLE | OFlags::DIRECTORY, Mode::empty())?;
        Self::from((folder, start.to_owned()), false, path)
    }

    /// As a process would find it whose root is this folder.
    pub fn within(root: &Path, path: &Path) -> io::Result<Self> {
        let folder = Self::of(root)?.open(HANDLE | OFlags::DIRECTORY)?;
        Self::from((folder.into(), root.to_owned()), true, path)
    }

    fn from(start: (OwnedFd, PathBuf), is_confined: bool, path: &Path) -> io::Result<Self> {
        let mut walk = Walk { folders: vec![start], is_confined, links: 0 };
        let entry = walk.follow(path)?;
        let (folder, folder_path) = walk.folders.pop().expect("the first always stays");
        Ok(Self { folder, folder_path, entry })
    }

    /// `None` if nothing is there yet.
    pub fn kind(&self) -> Option<FileType> {
        self.entry.found.as_ref().map(|(_, about)| FileType::from_raw_mode(about.st_mode))
    }

    pub fn open(&self, flags: OFlags) -> io::Result<File> {
        let (_, about) = self.entry.found.as_ref().ok_or(Errno::NOENT)?;
        let is_plain = self.kind().is_some_and(|kind| kind.is_file() || kind.is_dir());
        if !is_plain && !self.entry.is_handed_over && !is_trusted(about.st_uid) {
            return Err(refusal("it is another user's FIFO or device, which root does not open".to_owned()));
        }
        // Its owner may put something else there meanwhile, or hold a lease on it.
        let mut flags = flags | OFlags::CLOEXEC | OFlags::NOCTTY;
        flags.set(OFlags::NONBLOCK, is_plain);
        flags.set(OFlags::NOFOLLOW, !self.entry.is_handed_over);
        let file = rustix::fs::openat(&self.folder, &self.entry.name, flags, Mode::empty())?;
        let now = rustix::fs::fstat(&file)?;
        let is_same = (now.st_dev, now.st_ino) == (about.st_dev, about.st_ino);
        if is_same { Ok(file.into()) } else { Err(io::Error::other("it was replaced while prof opened it")) }
    }

    /// Opening anything else may block, or act on a device.
    pub fn open_regular(&self, access: OFlags) -> io::Result<File> {
        if self.kind().is_some_and(|kind| !kind.is_file()) {
            return Err(io::Error::new(io::ErrorKind::InvalidInput, "not a regular file"));
        }
        self.open(access)
    }

    pub fn create(&self, appends: bool) -> io::Result<File> {
        self.refuse_lure()?;
        let flags = if appends { OFlags::WRONLY | OFlags::APPEND } else { OFlags::WRONLY };
        let Some(kind) = self.kind() else { return self.create_new(&self.entry.name, flags, 0o666) };
        let file = self.open(flags)?;
        if kind.is_file() && !appends {
            file.set_len(0)?;
        }
        Ok(file)
    }

    pub(super) fn create_new(&self, name: &OsStr, flags: OFlags, mode: u32) -> io::Result<File> {
        let flags = flags | OFlags::CREATE | OFlags::EXCL | OFlags::CLOEXEC;
        Ok(rustix::fs::openat(&self.folder, name, flags, mode.into())?.into())
    }

    pub(super) fn refuse_lure(&self) -> io::Result<()> {
        let why = "it is another user's link, through which root does not write: remove it";
        if self.entry.is_lure { Err(refusal(why.to_owned())) } else { Ok(()) }
    }
}

impl Walk {
    /// Ends in the folder of the entry that it gives.
    fn follow(&mut self, path: &Path) -> io::Result<Entry> {
        let bytes = path.as_os_str().as_bytes();
        let mut names = path.iter().chain(bytes.ends_with(b"/").then_some(OsStr::new(".")));
        let mut entry = self.look_up(names.next().ok_or(Errno::NOENT)?)?;
        for name in names {
            let (folder, _) = entry.found.ok_or(Errno::NOENT)?;
            if entry.name != "." {
                self.folders.push((folder, self.here().1.join(entry.name)));
            }
            entry = self.look_up(name)?;
        }
        Ok(entry)
    }

    fn here(&self) -> &(OwnedFd, PathBuf) {
        self.folders.last().expect("the first always stays")
    }

    fn look_up(&mut self, mut name: &OsStr) -> io::Result<Entry> {
        if self.is_confined && (name == "/" || name == "..") {
            self.folders.truncate(if name == "/" { 1 } else { self.folders.len().max(2) - 1 });
            name = OsStr::new(".");
        }
        // Only asking for a folder sets off an automount.
        let open = |flags| rustix::fs::openat(&self.here().0, name, HANDLE | flags, Mode::empty());
        let find = |flags| {
            let handle = open(flags | OFlags::DIRECTORY)
                .or_else(|error| if error == Errno::NOTDIR { open(flags) } else { Err(error) })?;
            rustix::fs::fstat(&handle).map(|about| (handle, about))
        };
        let entry = |found| Entry { name: name.to_owned(), found, is_handed_over: false, is_lure: false };
        let (link, about) = match find(OFlags::NOFOLLOW) {
            Err(Errno::NOENT) => return Ok(entry(None)),
            Ok((link, about)) if FileType::from_raw_mode(about.st_mode).is_symlink() => (link, about),
            found => return Ok(entry(Some(found?))),
        };
        if !self.is_confined && rustix::fs::fstatfs(&link)?.f_type == PROC_SUPER_MAGIC {
            return Ok(Entry { is_handed_over: true, ..entry(Some(find(OFlags::empty())?)) });
        }
        self.links += 1;
        if self.links > MAX_LINKS {
            return Err(Errno::LOOP.into());
        }
        let (path, text) = (self.here().1.join(name), rustix::fs::readlinkat(link, "", Vec::new())?);
        let target = self.follow(OsStr::from_bytes(text.as_bytes()).as_ref())?;
        if is_trusted(about.st_uid) {
            Ok(target)
        } else if target.found.as_ref().is_some_and(|(_, target)| target.st_uid == about.st_uid) {
            Ok(Entry { is_lure: true, is_handed_over: false, ..target })
        } else {
            Err(refusal(format!(
                "{} is another user's link to what is not theirs, which root does not follow",
                printable_path(&path)
            )))
        }
    }
}
