//! Gets the stack out of a BPF record or a perf sample: checks what the kernel unwound, and unwinds copies.

use hashbrown::HashMap;
use profiler_common::cpu::native;
use profiler_common::ring::{self, Copied, StackPage};
use profiler_common::rule::Rule;
use profiler_common::step::End;

use super::stack::Stack;
use super::stream::Stream;
use crate::capture::CallGraph;
use crate::machine::Mapping;
use crate::perfdata::framing::Origin;
use crate::perfdata::sample::{Sample, context};
use crate::unwind::{StackCopy, rule_in};

#[derive(Default)]
pub struct Unwinder {
    /// The last one.
    pub stack: Stack,
    /// The mappings that unwinding it went through, if it was a copy.
    mappings: Vec<Mapping>,
    /// By CPU, the pages of the copy whose record is still to come.
    pages: HashMap<u32, Vec<StackPage>>,
}

impl Unwinder {
    pub fn add_page(&mut self, cpu: u32, page: StackPage) {
        self.pages.entry(cpu).or_default().push(page);
    }

    /// `words` are the record's kernel frames and what follows them.
    pub fn take_bpf_record(
        &mut self,
        stream: &mut Stream,
        origin: &Origin,
        record: &ring::Sample,
        words: &[u8],
    ) {
        let (kernel, rest) = words.as_chunks().0.split_at(record.kernel_frames.into());
        let fill = |frames: &mut Vec<u64>, words: &[[u8; 8]]| {
            frames.clear();
            frames.extend(words.iter().map(|&word| u64::from_ne_bytes(word)));
        };
        // A precise event's frames are those of perf's own chain, which begins with a marker.
        let marker = context::KERNEL.to_ne_bytes();
        fill(&mut self.stack.kernel, kernel.strip_prefix(&[marker]).unwrap_or(kernel));
        self.stack.end = if record.head.kind == ring::kind::COPIED {
            self.finish_copy(
                stream,
                origin,
                record.identity,
                &bytemuck::pod_read_unaligned(rest.as_flattened()),
            )
        } else {
            fill(&mut self.stack.user, rest);
            self.check_unwound(
                stream,
                origin.pid,
                record.salt,
                End::from_number(record.end).unwrap_or(End::Unchecked),
            )
        };
        if record.event == ring::event::ASLEEP {
            stream.pythons.add_sleeper(origin, record.period);
        }
        stream.pythons.complete(origin, &mut self.stack, true, &mut stream.account.python);
    }

    pub fn take_perf_sample(
        &mut self,
        stream: &mut Stream,
        origin: &Origin,
        sample: &Sample,
        call_graph: CallGraph,
    ) {
        let Stack { kernel, user, end, .. } = &mut self.stack;
        user.clear();
        sample.split_chain(kernel, user);
        // The kernel's walk gives return addresses, and our files hold call sites.
        user.iter_mut().skip(1).for_each(|address| *address = address.wrapping_sub(1));
        *end = End::Unchecked;
        match call_graph {
            CallGraph::Unwind { .. } => {
                self.stack.end = match StackCopy::of_sample(sample, Some(native::CPU)) {
                    Ok(copy)
                        if stream
                            .machine
                            .space(origin.pid)
                            .is_some_and(|space| copy.is_of_previous_program(sample.in_kernel, space)) =>
                    {
                        End::NoUserStack
                    }
                    Ok(copy) => self.unwind(stream, origin, &copy),
                    Err(end) => end,
                };
            }
            CallGraph::Lbr => user.extend(sample.branch_call_stack()),
            CallGraph::FramePointers { .. } | CallGraph::None => {}
        }
        if !sample.in_kernel && !stream.is_mapped(origin.pid, sample.ip) {
            stream.reread(origin);
        }
        stream.pythons.complete(origin, &mut self.stack, false, &mut stream.account.python);
    }

    fn check_unwound(&mut self, stream: &mut Stream, pid: u32, salt: u64, mut end: End) -> End {
        if let (Some(uploads), Some(space)) = (&stream.uploads, stream.machine.space(pid))
            && let Some(stale) = uploads.first_stale_frame(pid, salt, &self.stack.user, space)
        {
            self.stack.user.truncate(stale + 1);
            end = End::MappingReplaced;
        }
        stream.account.unwound[0] += u64::from(end == End::Root || end.is_cut());
        end
    }

    fn finish_copy(
        &mut self,
        stream: &mut Stream,
        origin: &Origin,
        identity: u64,
        Copied { registers, stopped_at }: &Copied,
    ) -> End {
        let cpu = origin.cpu.unwrap_or(0);
        let mut pages = self.pages.remove(&cpu).unwrap_or_default();
        // Pages whose record was lost stay behind.
        let own = pages.iter().filter(|page| (page.head.time, page.head.tid) == (origin.time, origin.tid));
        let copy = StackCopy::of_pages(registers, own.map(|page| (page.address, &page.bytes[..])).collect());
        // The side band would have told of an `execve`, so this is a process that it does not cover.
        if identity != 0
            && stream.uploads.as_ref().is_some_and(|uploads| uploads.knows_another(origin.pid, identity))
        {
            stream.reread(origin);
        }
        let end = self.unwind(stream, origin, &copy);
        // A copy holds one stack. The kernel can go on to another, such as a goroutine's, and lack code there.
        if end == End::CopyEnded
            && let Some(mapping) = stream.machine.space(origin.pid).and_then(|space| space.find(*stopped_at))
            && !self.mappings.contains(mapping)
        {
            self.mappings.push(*mapping);
        }
        if let Some(uploads) = stream.uploads.as_mut().filter(|_| identity != 0) {
            uploads.provide(origin.pid, identity, &self.mappings, &stream.machine.images, &stream.files);
        }
        pages.clear();
        self.pages.insert(cpu, pages);
        end
    }

    fn unwind(&mut self, stream: &mut Stream, origin: &Origin, copy: &StackCopy) -> End {
        self.stack.user.clear();
        self.mappings.clear();
        if !stream.is_mapped(origin.pid, copy.ip()) {
            stream.reread(origin);
        }
        stream.account.unwound[1] += 1;
        let space = stream.machine.space(origin.pid);
        let mut rule_at = |address| {
            let Some(mapping) = space.and_then(|space| space.find(address)) else { return Rule::NO_MAPPING };
            if !self.mappings.contains(mapping) {
                self.mappings.push(*mapping);
            }
            let table = stream.files.get(mapping.image).and_then(|file| file.table());
            rule_in(&stream.machine.images[mapping.image], table, mapping.offset_of(address))
        };
        stream.pythons.stack_pointers.clear();
        copy.walk(&mut rule_at, |address, sp| {
            self.stack.user.push(address);
            stream.pythons.stack_pointers.push(sp as u32);
        })
    }
}
