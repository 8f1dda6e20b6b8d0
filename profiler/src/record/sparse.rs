//! An agent's recording says of a process only what its samples need, just before the first that does.
//!
//! So each recording stands alone, and the many processes that end without a sample take no room in it.

use hashbrown::HashMap;

use super::cgroups::Cgroups;
use super::stack::Stack;
use crate::labels::{MAX_VALUE_BYTES, own};
use crate::machine::{AddressSpace, CommId, ImageId, ImageKind, Images, Machine, Mapping};
use crate::perfdata::extension::Extension;
use crate::perfdata::framing::Origin;
use crate::perfdata::record::{KERNEL_PID, Mmap, Record};
use crate::text::base_name;

#[derive(Default)]
struct Space {
    version: Option<u64>,
    mappings: Vec<Mapping>,
}

#[derive(Default)]
struct Process {
    incarnation: Option<u64>,
    space: Space,
    /// What its labels are made of: its program and its cgroup.
    labelled: Option<(Option<ImageId>, u64)>,
}

/// What the current recording has been told.
#[derive(Default)]
pub struct Told {
    kernel: Space,
    processes: HashMap<u32, Process>,
    /// By tid: its pid and its name.
    threads: HashMap<u32, (u32, CommId)>,
}

impl Told {
    /// Appends the records that a sample with this stack needs.
    pub fn tell(
        &mut self,
        machine: &mut Machine,
        cgroups: &mut Cgroups,
        origin: &Origin,
        stack: &Stack,
        out: &mut Vec<u8>,
    ) {
        let (origin, pid) = (&Origin { event: 0, ..*origin }, origin.pid);
        let process = self.processes.entry(pid).or_default();
        let incarnation = machine.process(pid).map_or(0, |process| process.incarnation);
        let is_new = process.incarnation.replace(incarnation) != Some(incarnation);
        for (tid, exec) in [(pid, is_new), (origin.tid, false)] {
            let comm = machine.comm(tid);
            if self.threads.insert(tid, (pid, comm)) != Some((pid, comm)) || exec {
                // To a reader, `execve` is what voids the mappings and the generated code so far.
                Record::Comm { pid, tid, name: machine.comm_name(comm).as_bytes(), exec }.write(origin, out);
            }
        }
        if let Some(space) = machine.space(pid) {
            if process.space.version.replace(space.version) != Some(space.version) {
                process.space.mappings.clear();
            }
            process.space.tell(space, &stack.user, &machine.images, pid, origin, out);
        }
        self.tell_kernel(machine, &stack.kernel, origin, out);

        let (program, cgroup) = (machine.process(pid).and_then(|process| process.program), cgroups.of(pid));
        let process = self.processes.entry(pid).or_default();
        if process.labelled.replace((program, cgroup)) != Some((program, cgroup)) {
            let exe = program.map(|image| (own::EXE, base_name(&machine.images[image].name)));
            let of_cgroup = cgroups.labels(cgroup);
            let labels = exe.into_iter().chain(of_cgroup.iter().map(|(name, value)| (*name, &**value)));
            let labels = labels.map(|(name, value)| {
                (name.as_bytes(), &value.as_bytes()[..value.floor_char_boundary(MAX_VALUE_BYTES)])
            });
            Record::Extension(Extension::Labels { time: origin.time, pid, labels: labels.collect() })
                .write(origin, out);
        }
    }

    pub fn tell_kernel(&mut self, machine: &Machine, addresses: &[u64], origin: &Origin, out: &mut Vec<u8>) {
        if self.kernel.version.replace(machine.kernel.version) != Some(machine.kernel.version) {
            self.kernel
                .mappings
                .retain(|told| matches!(machine.images[told.image].kind, ImageKind::Kernel { .. }));
        }
        self.kernel.tell(&machine.kernel, addresses, &machine.images, KERNEL_PID, origin, out);
    }
}

impl Space {
    fn tell(
        &mut self,
        space: &AddressSpace,
        addresses: &[u64],
        images: &Images,
        pid: u32,
        origin: &Origin,
        out: &mut Vec<u8>,
    ) {
        for mapping in addresses.iter().filter_map(|&address| space.find(address)) {
            if self.mappings.contains(mapping) {
                continue;
            }
            self.mappings.push(*mapping);
            let (&Mapping { start, end, file_offset, .. }, image) = (mapping, &images[mapping.image]);
            let (path, length) = (&*image.path, end - start);
            let tid = if pid == KERNEL_PID { 0 } else { pid };
            let mmap =
                Mmap { pid, tid, start, length, file_offset, file: image.file, executable: true, path };
            let record = match image.kind {
                ImageKind::KernelGenerated => {
                    Record::Ksymbol { start, length: length as u32, name: path, removed: false }
                }
                // Its addresses are hidden from us.
                ImageKind::Kernel { anchor: None } => {
                    Record::Mmap(Mmap { start: 0, length: 0, file_offset: 0, ..mmap })
                }
                _ => Record::Mmap(mmap),
            };
            record.write(origin, out);
        }
    }
}
