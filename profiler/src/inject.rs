//! Copies a recording, and on the way adds build-ids or a JIT's names, drops unused mappings or unwinds copies of stacks.

use anyhow::{Context, Result, ensure};
use hashbrown::HashMap;

use crate::binary::{Elf, Locator};
use crate::capture::kernel;
use crate::cursor::Cursor;
use crate::jit;
use crate::machine::{Image, ImageId, ImageKind, Machine, Mapping};
use crate::perfdata::edit::{unwound_attr, write_unwound};
use crate::perfdata::events::Events;
use crate::perfdata::extension::Extension;
use crate::perfdata::features::{self, Features, Stored};
use crate::perfdata::file_id::{BuildId, FileId};
use crate::perfdata::framing::{Header, Origin, kind};
use crate::perfdata::reader::Metadata;
use crate::perfdata::record::{BuildIdEntry, KERNEL_PID, Mmap, Record};
use crate::perfdata::sample::{Sample, context};
use crate::perfdata::sys::PERF_SAMPLE_ADDR;
use crate::perfdata::writer::{Writer, end_round};
use crate::quality::Quality;
use crate::record::Output;
use crate::replay::copies::{Copies, has_copies};
use crate::replay::{Input, problems_of_file};
use crate::symbols::RecordedKernel;

#[derive(Clone, Copy, PartialEq)]
pub enum BuildIds {
    Keep,
    /// In the table: of the files that have samples, or of all.
    Sampled,
    All,
    /// In the mappings' own records.
    InAllMappings,
    InSampledMappings,
}

pub struct Options {
    pub build_ids: BuildIds,
    pub unwinds: bool,
    pub names_generated_code: bool,
    /// `None` is to compress a file that was compressed or is unwound. Zero is never.
    pub zstd_level: Option<i32>,
    pub locator: Locator,
}

struct Injector {
    options: Options,
    metadata: Metadata,
    /// As they are written.
    events: Events,
    machine: Machine,
    /// What a reader will know, when mappings are left out.
    told: Machine,
    /// Of the images that have been looked at.
    ids: HashMap<ImageId, Option<BuildId>>,
    entries: Vec<BuildIdEntry>,
    is_pipe: bool,
    copies: Copies,
    jit: Option<jit::Recorded>,
    quality: Quality,
    damaged_records: u64,
    out: Vec<u8>,
}

pub fn inject(input: Input, output: &mut Output, mut options: Options) -> Result<()> {
    let name = input.name.clone();
    let mut reader = input.open()?;
    let (metadata, mut stored) = (reader.metadata.clone(), std::mem::take(&mut reader.stored));
    ensure!(
        !metadata.events.swapped,
        "{name} is in the other byte order: prof reads it, but can copy it only on its own kind of machine"
    );
    ensure!(
        !options.unwinds || metadata.events.iter().any(|event| has_copies(&event.attr)),
        "{name} has no copies of stacks to unwind: those come from `perf record --call-graph dwarf`"
    );
    (options.locator.same_kernel, options.locator.recorded_at) =
        (RecordedKernel::new(Default::default(), &metadata.features).looks_like_running, metadata.modified);
    let is_packed = !output.is_pipe() && (options.unwinds || metadata.features.zstd_level.is_some());
    let zstd_level = options.zstd_level.unwrap_or(is_packed.into());
    let events = describe(&metadata, options.unwinds, &mut stored);

    let cannot_write = format!("cannot write to {output}");
    let mut writer =
        Writer::create(output.file()?, output.is_pipe(), stored, Some(zstd_level).filter(|&level| level > 0))
            .context(cannot_write.clone())?;
    let mut machine = Machine::default();
    metadata.features.build_ids.iter().for_each(|entry| machine.images.add_build_id(entry));
    let mut injector = Injector {
        entries: metadata.features.build_ids.clone(),
        jit: options.names_generated_code.then(|| jit::Recorded::new(&metadata, &options.locator)),
        options,
        metadata,
        events,
        machine,
        told: Machine::default(),
        ids: HashMap::new(),
        is_pipe: output.is_pipe(),
        copies: Copies::default(),
        quality: Quality::default(),
        damaged_records: 0,
        out: Vec::new(),
    };
    let mut batches = reader.spawn();
    let mut copy_all = || {
        while let Some(batch) = batches.next() {
            let mut records = batch.iter().map(|(_, bytes)| bytes);
            while let (rest, Some(bytes)) = (records.clone(), records.next()) {
                injector.add(bytes, rest);
            }
            drop(records);
            end_round(&mut injector.out);
            writer.add(&injector.out).and_then(|()| writer.flush())?;
            injector.out.clear();
            batches.give_back(batch);
        }
        Ok(())
    };
    let written = copy_all()
        .and_then(|()| writer.finish(&Features { build_ids: injector.entries, ..Features::default() }));
    match written {
        Err(error) if error.kind() == std::io::ErrorKind::BrokenPipe => return Ok(()),
        written => written.context(cannot_write)?,
    };
    output.publish()?;
    problems_of_file(&name, &batches.finish(), injector.damaged_records)
        .into_iter()
        .chain(injector.quality.problems())
        .chain(injector.jit.iter().flat_map(jit::Recorded::problems))
        .for_each(|problem| log::warn!("{problem}"));
    Ok(())
}

/// Makes `stored` that of the copy, and gives the copy's events.
fn describe(metadata: &Metadata, unwinds: bool, stored: &mut Stored) -> Events {
    let mut events = metadata.events.to_vec();
    for (event, (bytes, _)) in
        events.iter_mut().zip(&mut stored.attrs).filter(|(event, _)| unwinds && has_copies(&event.attr))
    {
        event.attr = unwound_attr(&event.attr);
        let known = bytes.len().min(size_of_val(&event.attr));
        bytes[..known].copy_from_slice(&bytemuck::bytes_of(&event.attr)[..known]);
    }
    if unwinds {
        stored.sections.insert(features::EVENT_DESC, features::describe_events(&events));
    }
    stored.sections.retain(|feature, _| ![features::AUXTRACE, features::DIR_FORMAT].contains(feature));
    let (mut rest, mut prologue) = (Cursor::new(&stored.prologue, false), Vec::new());
    while let Some((header, record)) =
        Header::parse(rest.rest, false).and_then(|header| Some((header, rest.bytes(header.size)?)))
    {
        prologue.extend_from_slice(if header.kind == kind::AUXTRACE_INFO { &[] } else { record });
    }
    stored.prologue = prologue;
    Events::new(events, false).expect("it has as many as the input")
}

impl Injector {
    /// `rest` is this record and those after it.
    fn add<'a>(&mut self, bytes: &[u8], rest: impl Iterator<Item = &'a [u8]>) {
        let Some((origin, record)) = self.metadata.events.parse(bytes) else {
            return self.damaged_records += 1;
        };
        if let Record::Sample(sample) = &record {
            return self.add_sample(bytes, &origin, sample, rest);
        }
        self.machine.apply(origin.time, &record);
        self.jit.iter_mut().for_each(|jit| jit.add_record(&self.machine, &record));
        match (&record, self.options.build_ids) {
            // Hardware traces have lost their payloads.
            _ if matches!(
                Header::parse(bytes, false),
                Some(Header { kind: kind::AUXTRACE | kind::AUXTRACE_INFO, .. })
            ) =>
            {
                return;
            }
            (Record::BuildId(entry), _) => return self.add_entry(entry.clone()),
            (Record::Mmap(mmap), BuildIds::InSampledMappings)
                if mmap.pid != KERNEL_PID || mmap.path.starts_with(b"[kernel") =>
            {
                // Only the kernel's own mapping, and those of data that samples point to, are needed unseen.
                let is_data = !mmap.executable
                    && self.events.iter().any(|event| event.attr.samples(PERF_SAMPLE_ADDR))
                    && !self.options.unwinds;
                if mmap.pid == KERNEL_PID {
                    return self.add_mapping(&origin, *mmap);
                } else if !is_data {
                    return;
                }
            }
            (Record::Mmap(_), BuildIds::InSampledMappings) => return,
            (Record::Mmap(mmap), BuildIds::InAllMappings)
                if self.image_of(mmap).and_then(|image| self.build_id(image)).is_some() =>
            {
                return self.add_mapping(&origin, *mmap);
            }
            (Record::Mmap(mmap), BuildIds::All) => _ = self.image_of(mmap).map(|image| self.build_id(image)),
            (_, BuildIds::InSampledMappings) => self.told.apply(origin.time, &record),
            _ => {}
        }
        self.out.extend_from_slice(bytes);
    }

    fn add_sample<'a>(
        &mut self,
        bytes: &[u8],
        origin: &Origin,
        sample: &Sample,
        rest: impl Iterator<Item = &'a [u8]>,
    ) {
        let marks = matches!(self.options.build_ids, BuildIds::Sampled | BuildIds::InSampledMappings);
        let unwound = ((marks || self.options.unwinds || self.jit.is_some())
            && has_copies(&self.metadata.events[origin.event].attr))
        .then(|| self.copies.next(rest, &self.metadata, &self.machine, &self.options.locator));
        if marks {
            let chain = sample.chain.unwrap_or_default();
            let branches = sample.branch_list().flat_map(|branch| [branch.from, branch.to]);
            let all = chain.iter().filter(|&word| word < context::FIRST).chain([sample.ip]).chain(branches);
            // Most frames are in the mapping of the one before.
            let mut last = None::<Mapping>;
            for address in all.chain(unwound.iter().flat_map(|(frames, _)| frames.iter().copied())) {
                if !last.is_some_and(|mapping| mapping.contains(address)) {
                    last = self.mark(origin, address).or(last);
                }
            }
        }
        if let Some(jit) = self.jit.as_mut().filter(|jit| jit.is_needed()) {
            let (mut kernel, mut user) = (Vec::new(), Vec::new());
            sample.split_chain(&mut kernel, &mut user);
            let copied = unwound.iter().flat_map(|(frames, _)| frames.iter().copied());
            let calls =
                jit::call_sites(user.into_iter(), sample.end.is_none()).chain(copied).chain([sample.ip]);
            jit.name(&mut self.machine, origin, calls, |_, code| {
                Record::Extension(Extension::Code(code)).write(origin, &mut self.out)
            });
        }
        match unwound.filter(|_| self.options.unwinds) {
            Some((frames, end)) => {
                self.quality.add_sample(end);
                write_unwound(bytes, sample, &frames, end, &mut self.out);
            }
            None => self.out.extend_from_slice(bytes),
        }
    }

    /// Sees to it that a reader knows the file at a sampled address.
    fn mark(&mut self, origin: &Origin, address: u64) -> Option<Mapping> {
        let in_process = self.machine.space(origin.pid).and_then(|space| space.find(address));
        let (mapping, pid) = in_process
            .map(|mapping| (*mapping, origin.pid))
            .or_else(|| Some((*self.machine.kernel.find(address)?, KERNEL_PID)))?;
        let build_id = self.build_id(mapping.image);
        if self.options.build_ids == BuildIds::InSampledMappings {
            let image = &self.machine.images[mapping.image];
            let file = build_id.map_or(image.file, FileId::Build);
            let told = if pid == KERNEL_PID { Some(&self.told.kernel) } else { self.told.space(pid) }
                .and_then(|space| space.find(address));
            let is_same = |told: &Mapping| {
                let own = &self.told.images[told.image];
                (told.start, told.end, told.file_offset, own.file, &own.path)
                    == (mapping.start, mapping.end, mapping.file_offset, file, &image.path)
            };
            if !told.is_some_and(is_same)
                && matches!(
                    image.kind,
                    ImageKind::File
                        | ImageKind::Vdso
                        | ImageKind::Anonymous
                        | ImageKind::Special
                        | ImageKind::Module { .. }
                )
            {
                let (path, Mapping { start, end, file_offset, .. }) = (image.path.clone(), mapping);
                self.write_mapping(
                    origin,
                    Mmap {
                        pid,
                        tid: if pid == KERNEL_PID { 0 } else { origin.tid },
                        start,
                        length: end - start,
                        file_offset,
                        file,
                        executable: true,
                        path: &path,
                    },
                );
            }
        }
        Some(mapping)
    }

    /// Of a mapping that has just been applied.
    fn image_of(&self, mmap: &Mmap) -> Option<ImageId> {
        let space = if mmap.pid == KERNEL_PID {
            &self.machine.kernel
        } else {
            self.machine.space(mmap.pid).filter(|_| mmap.executable)?
        };
        Some(space.find(mmap.start)?.image)
    }

    fn add_mapping(&mut self, origin: &Origin, mmap: Mmap) {
        let build_id = self.image_of(&mmap).and_then(|image| self.build_id(image));
        self.write_mapping(origin, Mmap { file: build_id.map_or(mmap.file, FileId::Build), ..mmap });
    }

    fn write_mapping(&mut self, origin: &Origin, mmap: Mmap) {
        // A damaged record may have a path that leaves no room for the rest.
        let record =
            Record::Mmap(Mmap { path: &mmap.path[..mmap.path.len().min(libc::PATH_MAX as usize)], ..mmap });
        if self.options.build_ids == BuildIds::InSampledMappings {
            self.told.apply(origin.time, &record);
        }
        record
            .write_with(&mut self.out, origin.time, origin.id(), |out| self.events.put_trailer(origin, out));
    }

    /// Also puts it into the table, if that is what was asked for.
    fn build_id(&mut self, id: ImageId) -> Option<BuildId> {
        if let Some(&known) = self.ids.get(&id) {
            return known;
        }
        let (image, locator) = (&self.machine.images[id], &self.options.locator);
        let found = self.machine.images.build_id(image).or_else(|| build_id_now(image, locator));
        self.ids.insert(id, found);
        if let (Some(id), BuildIds::Sampled | BuildIds::All) = (found, self.options.build_ids) {
            self.add_entry(BuildIdEntry {
                id,
                path: image.build_id_path().to_vec(),
                in_kernel: image.in_kernel(),
            });
        }
        found
    }

    fn add_entry(&mut self, entry: BuildIdEntry) {
        if !self.entries.contains(&entry) && entry.path.len() <= libc::PATH_MAX as usize {
            if self.is_pipe {
                Record::BuildId(entry.clone()).write(&Origin::default(), &mut self.out);
            }
            self.entries.push(entry);
        }
    }
}

/// Of the file that is there now, if it is the one that ran.
fn build_id_now(image: &Image, locator: &Locator) -> Option<BuildId> {
    match &image.kind {
        ImageKind::File | ImageKind::Vdso => locator.runtime(image, None).ok()?.build_id,
        ImageKind::Kernel { .. } if locator.same_kernel => kernel::build_id(),
        ImageKind::Module { name } if locator.same_kernel => {
            kernel::module_build_id(name).or_else(|| Elf::open(&locator.root, image.path()).ok()?.build_id)
        }
        _ => None,
    }
}
