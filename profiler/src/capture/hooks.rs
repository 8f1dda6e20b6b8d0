//! Lays out the instructions of all sites for BPF, and puts breakpoints and programs where they are to run.

use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;

use anyhow::{Context, Result, ensure};
use hashbrown::HashMap;
use profiler_common::PAGE_SIZE;
use profiler_common::fetch::{Instruction, SYSCALL_SLOTS, site};

use super::event::{CallGraph, EventSpec};
use super::kernel;
use super::perf_event::{PerfEvent, Scope};
use super::refusal::explain;
use super::tracefs::{KERNEL_PROBES, RunEvents, USER_PROBES};
use crate::fetch::{Place, ProbedFile};
use crate::perfdata::attr::{Attr, flag};
use crate::perfdata::sys::{PERF_SAMPLE_READ, PERF_SAMPLE_TID, PERF_TYPE_TRACEPOINT};

const USER_PROGRAM: &str = "user_probe";
const RAW_PROGRAMS: [(&str, &str); 2] = [("syscall_exit", "sys_exit"), ("syscall_enter", "sys_enter")];

/// An event in tracefs, and what its program is to run.
pub struct Trigger {
    /// The first of the run's events that has a site here.
    pub event: usize,
    pub id: u64,
    program: &'static str,
    /// The position of its table.
    table: usize,
    places: Vec<Place>,
}

/// The fields are dropped in the order that the kernel needs.
pub struct Hooks {
    pub code: Vec<Instruction>,
    /// The event of each site, by the position of its instructions.
    pub events: HashMap<u32, usize>,
    pub has_stacks: bool,
    has_syscalls: bool,
    pub triggers: Vec<Trigger>,
    links: Vec<OwnedFd>,
    /// For each trigger, one that is on ourselves, and then those on the targets.
    opened: Vec<PerfEvent>,
    own: Option<RunEvents>,
}

impl Hooks {
    /// `None` if no event has hooks. With `only_counts`, no trigger is shared between events.
    pub fn new(specs: &[EventSpec], only_counts: bool) -> Result<Option<Self>> {
        let mut hooks = Self {
            code: vec![Instruction::default(); 2 * SYSCALL_SLOTS as usize],
            events: HashMap::new(),
            has_stacks: false,
            has_syscalls: false,
            triggers: Vec::new(),
            links: Vec::new(),
            opened: Vec::new(),
            own: None,
        };
        for (event, spec) in specs.iter().enumerate() {
            let has_stack = spec.call_graph != CallGraph::None && !spec.hooks().is_empty();
            hooks.has_stacks |= has_stack;
            let flags = if only_counts {
                site::SILENT
            } else if has_stack {
                site::STACK
            } else {
                0
            };
            for hook in spec.hooks() {
                let (slot, position) =
                    (hooks.slot_for(&hook.place, event, only_counts), hooks.code.len() as u32);
                hooks.code[slot] = Instruction {
                    op: flags,
                    size: 0,
                    offset: hook.program.fixed_bytes,
                    value: position.cast_signed(),
                };
                hooks.code.extend(hook.program.code.iter().copied().chain([Instruction::default()]));
                hooks.events.insert(position, event);
            }
        }
        for index in 0..hooks.triggers.len() {
            hooks
                .define(index)
                .with_context(|| format!("cannot set up {}", specs[hooks.triggers[index].event].name))?;
        }
        Ok(Some(hooks).filter(|hooks| !hooks.events.is_empty()))
    }

    /// The kernel takes long to close each event, so sites share one where their addresses tell them apart.
    fn slot_for(&mut self, place: &Place, event: usize, only_counts: bool) -> usize {
        let (program, low_bits) = match *place {
            Place::Syscall(slot) => {
                self.has_syscalls = true;
                return slot as usize;
            }
            Place::User { offset, on_return, .. } => {
                (USER_PROGRAM, (!on_return).then_some(offset as usize % PAGE_SIZE))
            }
            Place::Kernel { .. } => ("kernel_probe", None),
            Place::Tracepoint(_) => ("tracepoint_hit", None),
        };
        let has_room = |trigger: &Trigger| {
            trigger.is_shared()
                && (!only_counts || trigger.event == event)
                && low_bits.is_some_and(|bits| self.code[trigger.table + bits].value == 0)
        };
        let index = self.triggers.iter().position(has_room).unwrap_or_else(|| {
            self.triggers.push(Trigger { event, id: 0, program, table: self.code.len(), places: Vec::new() });
            self.code.resize(self.code.len() + low_bits.map_or(1, |_| PAGE_SIZE), Instruction::default());
            self.triggers.len() - 1
        });
        self.triggers[index].places.push(place.clone());
        self.triggers[index].table + low_bits.unwrap_or(0)
    }

    fn define(&mut self, index: usize) -> Result<()> {
        let trigger = &mut self.triggers[index];
        let (file, kind) = match trigger.places[0] {
            Place::User { on_return, .. } => (USER_PROBES, if on_return { "r" } else { "p" }),
            // The number is of the calls that may be under way at once.
            Place::Kernel { on_return, .. } => (KERNEL_PROBES, if on_return { "r4096" } else { "p" }),
            Place::Tracepoint(id) => {
                trigger.id = id;
                return self.hold(index);
            }
            Place::Syscall(_) => unreachable!("they have tables, and no triggers"),
        };
        let own = match &mut self.own {
            Some(own) => own,
            none => none.insert(RunEvents::new()?),
        };
        trigger.id =
            own.define(file, kind, &trigger.places.iter().map(place_text).collect::<Result<Vec<_>>>()?)?;
        self.hold(index)
    }

    /// Keeps a trigger ready however its targets come and go, and gives its program something to attach to.
    fn hold(&mut self, index: usize) -> Result<()> {
        let attr = Attr { flags: flag::DISABLED, ..self.triggers[index].attr() };
        self.opened.push(
            PerfEvent::open(&attr, Scope::Thread(0), None, None).map_err(|error| explain(&error, &attr))?,
        );
        Ok(())
    }

    /// The names of the BPF programs that it needs.
    pub fn programs(&self) -> Vec<&'static str> {
        let raw = RAW_PROGRAMS.iter().filter(|_| self.has_syscalls).map(|(name, _)| *name);
        let mut names: Vec<_> = self.triggers.iter().map(|trigger| trigger.program).chain(raw).collect();
        names.sort_unstable();
        names.dedup();
        names
    }

    /// Has the kernel put the breakpoints of user probes into a target, and into all that it starts.
    pub fn arm(&mut self, scope: Scope, cpu: Option<u32>) -> std::io::Result<()> {
        for trigger in self.triggers.iter().filter(|trigger| trigger.program == USER_PROGRAM) {
            let attr = Attr { flags: flag::DISABLED | flag::INHERIT, ..trigger.attr() };
            self.opened.extend(open_probe(&attr, scope, cpu, None)?);
        }
        Ok(())
    }

    /// `program` gives the loaded one with a name.
    pub fn start<'a>(&mut self, program: impl Fn(&str) -> Result<BorrowedFd<'a>>) -> Result<()> {
        for (trigger, event) in self.triggers.iter().zip(&self.opened) {
            let cookie =
                trigger.table as u64 | if trigger.is_shared() { (PAGE_SIZE as u64 - 1) << 32 } else { 0 };
            let link =
                crate::capture::bpf_calls::link_to_event(program(trigger.program)?, event.as_fd(), cookie);
            self.links.push(link.context("cannot attach prof's BPF program: is an event given twice?")?);
        }
        // No call may begin before its end can be seen.
        for (name, tracepoint) in RAW_PROGRAMS.into_iter().filter(|_| self.has_syscalls) {
            self.links.push(
                crate::capture::bpf_calls::link_to_raw_tracepoint(program(name)?, tracepoint)
                    .context("cannot trace system calls")?,
            );
        }
        Ok(())
    }

    /// Gives how many hits the kernel passed over, as when an interrupt brought one inside another.
    pub fn stop<'a>(&mut self, program: impl Fn(&str) -> Result<BorrowedFd<'a>>) -> Result<u64> {
        // Each waits for a grace period, which those that wait together share.
        std::thread::scope(|scope| {
            self.links
                .drain(..)
                .for_each(|link| _ = std::thread::Builder::new().spawn_scoped(scope, || drop(link)))
        });
        let nested =
            self.programs().into_iter().map(|name| program(name).map(crate::capture::bpf_calls::missed_runs));
        Ok(nested.sum::<Result<u64>>()? + self.own.as_ref().map_or(0, RunEvents::missed))
    }
}

impl Trigger {
    fn is_shared(&self) -> bool {
        matches!(self.places[0], Place::User { on_return: false, .. })
    }

    pub fn attr(&self) -> Attr {
        Attr { kind: PERF_TYPE_TRACEPOINT, config: self.id, ..Attr::default() }
    }
}

/// Opens an event that a process tree inherits. The first that it gives is that event.
///
/// The kernel swaps the events of related threads instead of switching them, and a uprobe then loses a
/// process when another exits. Since Linux 6.12 these sample fields prevent that. Before, an event that is
/// not inherited does, for the first generation.
pub fn open_probe(
    attr: &Attr,
    scope: Scope,
    cpu: Option<u32>,
    leader: Option<&PerfEvent>,
) -> std::io::Result<Vec<PerfEvent>> {
    let unswapped = Attr { sample_type: PERF_SAMPLE_READ | PERF_SAMPLE_TID, ..*attr };
    match PerfEvent::open(&unswapped, scope, cpu, leader) {
        Err(error) if error.raw_os_error() == Some(libc::EINVAL) => Ok(vec![
            PerfEvent::open(attr, scope, cpu, leader)?,
            PerfEvent::open(&super::perf_event::dummy(), scope, cpu, None)?,
        ]),
        opened => Ok(vec![opened?]),
    }
}

fn place_text(place: &Place) -> Result<Vec<u8>> {
    Ok(match place {
        Place::User { file, offset, semaphore, .. } => {
            let semaphore = semaphore.map(|offset| format!("({offset:#x})")).unwrap_or_default();
            [path_of(file)?, format!(":{offset:#x}{semaphore}").into_bytes()].concat()
        }
        Place::Kernel { symbol, .. } => {
            ensure!(!symbol.contains([' ', '#']), "tracefs cannot take the name {symbol}");
            symbol.clone().into_bytes()
        }
        Place::Tracepoint(_) | Place::Syscall(_) => Vec::new(),
    })
}

/// By its descriptor: the path may lead to another file by now, and may hold spaces.
fn path_of(probed: &ProbedFile) -> Result<Vec<u8>> {
    if kernel::has_proc() {
        return Ok(format!("/proc/self/fd/{}", probed.file.as_raw_fd()).into_bytes());
    }
    let path = std::path::absolute(&probed.path)?.as_os_str().as_bytes().to_vec();
    ensure!(
        !path.iter().any(|byte| byte.is_ascii_whitespace() || *byte == b'#'),
        "without /proc, the file's path must have no spaces or #: mount /proc"
    );
    Ok(path)
}
