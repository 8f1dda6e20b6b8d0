//! Asks a JVM for its map, as `jcmd PID Compiler.perfmap` does.
//!
//! It opens its socket when it gets SIGQUIT while a certain file exists. That signal kills any other
//! process, and makes a JVM that will not listen print all its stacks, so each doubt is a reason not to send it.

use std::io::{ErrorKind, Read, Write};
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::fs::FileTypeExt;
use std::os::unix::net::UnixStream;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, bail, ensure};
use rustix::process::{Gid, Pid, PidfdFlags, Signal, Uid, geteuid, pidfd_open, pidfd_send_signal};
use rustix::thread::{set_thread_groups, set_thread_res_gid, set_thread_res_uid};
use socket2::{Domain, SockAddr, Socket, Type};

use super::FIRST_WITH_MAPS;
use super::flags::{Exports, Flags};
use crate::binary::Elf;
use crate::capture::Status;
use crate::jit::code_map::CodeMap;
use crate::jit::home::{Home, path_of};
use crate::jit::perf_map::PerfMap;
use crate::machine::{ImageId, Machine};

const TIMEOUT: Duration = Duration::from_secs(4);
/// The protocol's version, the command, and three arguments.
const REQUEST: &[u8] = b"1\0jcmd\0Compiler.perfmap\0\0\0";
/// Once it has both, its start is over. The kernel cuts their names.
const LAST_THREADS: [&[u8]; 2] = [b"Signal Dispatch\n", b"Service Thread\n"];

/// It will never answer.
#[derive(Debug)]
pub struct Refusal(String);

impl std::fmt::Display for Refusal {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        f.write_str(&self.0)
    }
}

fn refusal(cause: impl Into<String>) -> anyhow::Error {
    anyhow!(Refusal(cause.into()))
}

pub struct Jvm {
    pid: u32,
    /// Unlike the pid, this never comes to mean another process.
    pidfd: OwnedFd,
    exports: Exports,
    may_ask: bool,
    may_signal: bool,
    pub flags: Option<Flags>,
}

impl Jvm {
    /// `None` unless the process is alive and has HotSpot's library.
    pub fn find<'a>(
        machine: &Machine,
        pid: u32,
        may_ask: bool,
        file_of: impl Fn(ImageId) -> Option<&'a Elf>,
    ) -> Option<Self> {
        let mappings = machine.space(pid)?.mappings().iter();
        let mut libraries =
            mappings.filter(|mapping| machine.images[mapping.image].short_name() == "libjvm.so");
        let exports = libraries.find_map(|mapping| Exports::of(file_of(mapping.image)?, mapping))?;
        let pidfd = pidfd_open(Pid::from_raw(pid.cast_signed())?, PidfdFlags::empty()).ok()?;
        Some(Self { pid, pidfd, exports, may_ask, may_signal: true, flags: None })
    }

    /// Gives its code, and how long it took to write that down.
    pub fn ask(&mut self, home: &Home) -> Result<(CodeMap, Duration)> {
        self.flags = self.flags.or_else(|| self.exports.read_flags(self.pid));
        match self.flags {
            _ if !self.may_ask => bail!(refusal("--no-jvm-attach forbids it")),
            Some(Flags { dumps_at_exit: None, .. }) => {
                bail!(refusal(format!("that takes Java {FIRST_WITH_MAPS} or later")))
            }
            Some(Flags { disables_attach: true, .. }) => {
                bail!(refusal("restart it without -XX:+DisableAttachMechanism"))
            }
            _ => {}
        }
        let home = &Home::of_running(self.pid, self.pid).unwrap_or_else(|| home.clone());
        // It would write through whatever lies there.
        home.open_map().map_err(|error| refusal(format!("{error:#}")))?;
        let is_ours = home.handle(&home.map_name())?.is_none();
        let took = as_user(home.user, || self.request(home))?;
        let code = PerfMap::read_all(home.open_map()?.context("it wrote no map: its /tmp must be writable")?);
        // The map of its exit may be there by now.
        if is_ours && self.flags.is_some_and(|flags| flags.dumps_at_exit == Some(false)) {
            home.remove(&home.map_name());
        }
        Ok((code, took))
    }

    fn request(&mut self, home: &Home) -> Result<Duration> {
        let status = Status::of(self.pid).context("it has exited")?;
        ensure!(!status.words("State").any(|state| matches!(state, "T" | "t")), "it is stopped");
        let mut socket = match self.connect(home)? {
            Some(socket) => socket,
            None => self.wake(home, &status)?,
        };
        self.may_signal = false;
        let (start, mut answer) = (Instant::now(), Vec::new());
        socket
            .write_all(REQUEST)
            .and_then(|()| socket.take(4096).read_to_end(&mut answer))
            .context("it did not answer")?;
        ensure!(answer.starts_with(b"0\n"), "it did not write its map");
        Ok(start.elapsed())
    }

    /// `None` if nothing listens.
    fn connect(&self, home: &Home) -> Result<Option<UnixStream>> {
        let name = format!(".java_pid{}", home.own_pid);
        let Some(handle) = home.handle(&name)? else { return Ok(None) };
        if !handle.metadata()?.file_type().is_socket() || home.check_owner(&handle).is_err() {
            bail!(refusal(format!("/tmp/{name} is not its socket: remove that")));
        }
        // Unlike std's, this can have its limits of time before it connects.
        let socket = Socket::new(Domain::UNIX, Type::STREAM, None)?;
        socket.set_write_timeout(Some(TIMEOUT)).and_then(|()| socket.set_read_timeout(Some(TIMEOUT)))?;
        match socket.connect(&SockAddr::unix(path_of(&handle))?) {
            Err(error) if error.kind() == ErrorKind::ConnectionRefused => return Ok(None),
            connected => connected.context("cannot connect to it")?,
        }
        // Containers that share /tmp have the same pids.
        if peer_of(&socket) != Some(self.pid) {
            bail!(refusal(format!("/tmp/{name} is the socket of another process")));
        }
        Ok(Some(socket.into()))
    }

    fn wake(&mut self, home: &Home, status: &Status) -> Result<UnixStream> {
        let flags =
            self.flags.context("its memory cannot be read: restart it with -XX:+StartAttachListener")?;
        ensure!(self.may_signal && !flags.listens, "nothing listens at /tmp/.java_pid{}", home.own_pid);
        let caught = status.words("SigCgt").next().and_then(|mask| u64::from_str_radix(mask, 16).ok());
        let catches = caught.is_some_and(|mask| mask >> (libc::SIGQUIT - 1) & 1 != 0);
        ensure!(catches && self.has_started(), "it is still starting, or does not catch SIGQUIT");
        let trigger = format!(".attach_pid{}", home.own_pid);
        home.create(&trigger)
            .map_err(|error| refusal(format!("cannot create /tmp/{trigger} for it: {error}")))?;
        self.may_signal = false;
        let socket = self.signal(home);
        home.remove(&trigger);
        socket
    }

    fn signal(&self, home: &Home) -> Result<UnixStream> {
        pidfd_send_signal(&self.pidfd, Signal::QUIT).context("cannot signal it")?;
        let start = Instant::now();
        while start.elapsed() < TIMEOUT && self.has_started() {
            std::thread::sleep(Duration::from_millis(2) + start.elapsed() / 4);
            if let Some(socket) = self.connect(home)? {
                return Ok(socket);
            }
        }
        bail!("it did not start to listen: restart it with -XX:+StartAttachListener")
    }

    fn has_started(&self) -> bool {
        let threads = std::fs::read_dir(format!("/proc/{}/task", self.pid)).into_iter().flatten().flatten();
        let names = threads.flat_map(|thread| std::fs::read(thread.path().join("comm")));
        let mut missing = LAST_THREADS.to_vec();
        names.into_iter().any(|name| {
            missing.retain(|wanted| *wanted != name);
            missing.is_empty()
        })
    }
}

/// Runs `work` on a thread that has only the JVM's rights. In a user namespace, root is a stranger to it.
fn as_user<T: Send>(user: Option<(u32, u32)>, work: impl FnOnce() -> Result<T> + Send) -> Result<T> {
    let (uid, gid) =
        user.map(|(uid, gid)| (Uid::from_raw(uid), Gid::from_raw(gid))).context("it has exited")?;
    if uid == geteuid() {
        return work();
    }
    let change = || {
        // The saved user stays ours, so that the other one can neither signal nor trace this thread.
        set_thread_groups(&[])
            .and_then(|()| set_thread_res_gid(None, gid, None))
            .and_then(|()| set_thread_res_uid(None, uid, None))
            .map_err(|_| refusal("it is another user's: record as root"))?;
        work()
    };
    std::thread::scope(|scope| scope.spawn(change).join()).expect("asking does not panic")
}

/// The pid of the process that listens.
fn peer_of(socket: &Socket) -> Option<u32> {
    let (mut peer, mut size) =
        (libc::ucred { pid: 0, uid: 0, gid: 0 }, size_of::<libc::ucred>() as libc::socklen_t);
    let socket = socket.as_raw_fd();
    // SAFETY: the call writes at most `size` bytes, which `peer` has.
    let failed = unsafe {
        libc::getsockopt(socket, libc::SOL_SOCKET, libc::SO_PEERCRED, (&raw mut peer).cast(), &raw mut size)
    };
    (failed == 0).then_some(peer.pid.cast_unsigned())
}
