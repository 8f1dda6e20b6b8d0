//! Gives the events that names and definitions on a command line stand for, and defines probes by name.

use std::cell::{OnceCell, RefCell};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::rc::Rc;
use std::sync::Arc;

use anyhow::{Context, Result, bail, ensure};
use hashbrown::{HashMap, HashSet};
use wildmatch::WildMatch;

use super::definition::{Definition, Point, Position};
use super::sites::{Resolver, Site};
use super::store::{Listed, Saved, SavedEvent, Store};
use super::subject::{Source, Subject};
use super::{event, usdt};
use crate::binary::build_id_cache::Part;
use crate::binary::{Elf, Locator, Root};
use crate::capture::{Probes, snapshot};
use crate::fetch::Traced;
use crate::perfdata::record::Record;
use crate::symbols::Kallsyms;
use crate::text::{free_name, identifier, printable, printable_path};

pub struct Finder {
    /// What `-x`, `-m` and `-k` say.
    pub source: Option<Source>,
    /// Where else a static probe may be: the command, and the files of the processes.
    pub nearby: Vec<PathBuf>,
    /// The running processes and threads that are to be watched.
    pub targets: Vec<u32>,
    /// Whether events are for `--latency`.
    pub times_calls: bool,
    locator: Arc<Locator>,
    subjects: RefCell<HashMap<Source, Rc<Subject>>>,
    store: OnceCell<Store>,
}

impl Finder {
    pub fn new(source: Option<Source>, locator: Locator) -> Self {
        Self {
            source,
            nearby: Vec::new(),
            targets: Vec::new(),
            times_calls: false,
            locator: Arc::new(locator),
            subjects: RefCell::default(),
            store: OnceCell::new(),
        }
    }

    pub fn subject(&self, source: &Source) -> Result<Rc<Subject>> {
        if let Some(known) = self.subjects.borrow().get(source) {
            return Ok(known.clone());
        }
        let subject = Rc::new(Subject::open(source, &self.locator)?);
        self.subjects.borrow_mut().insert(source.clone(), subject.clone());
        Ok(subject)
    }

    /// Without `-x` or `-m`, a function is in the kernel or in the module that has it.
    pub fn source_of(&self, point: Option<&Point>) -> Result<Source> {
        let vmlinux = match (&self.source, point) {
            (Some(Source::Kernel { module: None, vmlinux }), _) => vmlinux.clone(),
            (Some(source), _) => return Ok(source.clone()),
            (None, Some(Point::Static { provider, name })) => return self.holder_of(provider, name),
            (None, _) => None,
        };
        let owner = |name: &str| {
            Kallsyms::of_running_core().ok()?.by_name(name).next().is_none().then_some(())?;
            Some(
                printable(
                    Kallsyms::of_running_kernel()
                        .ok()?
                        .by_name(name)
                        .find(|symbol| !symbol.is_generated())?
                        .owner?,
                )
                .into_owned(),
            )
        };
        Ok(Source::Kernel {
            module: if let Some(Point::Function(function, _)) = point { owner(&function.name) } else { None },
            vmlinux,
        })
    }

    /// The files that may have static probes. As with perf, those in the build-id cache count if they are still in place.
    fn static_holders(&self) -> impl Iterator<Item = PathBuf> {
        let given = if let Some(Source::File(path)) = &self.source { Some(path.clone()) } else { None };
        let cached = self.locator.cache.iter().filter(|_| self.source.is_none()).flat_map(|cache| {
            let is_current = |(path, id): &(PathBuf, _)| {
                cache.path_of(*id, Part::Runtime).exists()
                    && Elf::open(&Root::Own, path).is_ok_and(|elf| elf.has_build_id(*id))
            };
            cache.list().into_iter().filter(is_current).map(|(path, _)| path).collect::<Vec<_>>()
        });
        given.into_iter().chain(self.nearby.iter().cloned()).chain(cached)
    }

    /// Each static probe's name, with its file.
    pub fn static_probes(&self) -> impl Iterator<Item = (String, PathBuf)> {
        self.static_holders().flat_map(|path| {
            let probes = Elf::open(&Root::Own, &path).map(|elf| usdt::all(&elf)).unwrap_or_default();
            probes.into_iter().map(move |probe| (format!("{}:{}", probe.group(), probe.name), path.clone()))
        })
    }

    fn holder_of(&self, provider: &str, name: &str) -> Result<Source> {
        let wanted = format!("sdt_{provider}:{name}");
        let pattern = WildMatch::new(&wanted);
        let (_, path) = self
            .static_probes()
            .find(|(name, _)| pattern.matches(name))
            .with_context(|| format!("no file that prof knows has {wanted}: name it with -x"))?;
        Ok(Source::File(path))
    }

    fn resolve(&self, source: &Source, definition: &Definition) -> Result<(Rc<Subject>, Vec<Site>)> {
        if let Source::File(path) = source {
            self.check_mapped(path)?;
        }
        let subject = self.subject(source)?;
        let mut resolver = Resolver { subject: &subject, times_calls: self.times_calls, notes: Vec::new() };
        let sites = resolver.resolve(definition);
        let mut told = HashSet::new();
        resolver
            .notes
            .iter()
            .filter(|note| told.insert(*note))
            .for_each(|note| log::warn!("{}: {note}", definition.site_text));
        Ok((subject.clone(), sites?))
    }

    /// A probe is on a file, and never hits in a process that still has an earlier one of that path.
    fn check_mapped(&self, path: &Path) -> Result<()> {
        let stale: Vec<_> =
            self.targets.iter().filter_map(|&pid| Some((pid, replaced_file(pid, path)?))).collect();
        let Some((pid, mapped)) = stale.first() else { return Ok(()) };
        let message = format!(
            "{} has been replaced since process {pid} loaded it: probe the old file with -x {mapped}",
            printable_path(path)
        );
        ensure!(stale.len() < self.targets.len(), message);
        log::warn!("{message}");
        Ok(())
    }

    /// Defines a probe, with an event for each site. `renames` lets it take other names than those that are taken.
    pub fn add(&self, text: &str, store: &mut Store, renames: bool) -> Result<Vec<Listed>> {
        let definition: Definition = text.parse()?;
        let source = match self.source_of(Some(&definition.point))? {
            Source::File(path) => Source::File(std::path::absolute(path)?),
            Source::Kernel { module, vmlinux } => {
                Source::Kernel { module, vmlinux: vmlinux.map(std::path::absolute).transpose()? }
            }
        };
        let (subject, sites) = self.resolve(&source, &definition)?;
        let earlier: HashSet<String> = store.list("*").into_iter().map(|(name, _)| name).collect();
        let (mut taken, mut events) = (earlier.clone(), Vec::new());
        for (index, site) in sites.iter().enumerate() {
            let (group, name) = names_of(&definition, &subject, site);
            ensure!(
                renames || !earlier.contains(&format!("{group}:{name}")),
                "{group}:{name} is defined already: delete it with -d, name the new one (NAME=...), or add it beside that with -f"
            );
            let event = SavedEvent {
                name: free_name(&name, |name| taken.contains(&format!("{group}:{name}"))),
                group,
                site: index,
            };
            log::info!("{} is at {}", event.full_name(), site.label);
            taken.insert(event.full_name());
            events.push(event);
        }
        let saved = Saved {
            source,
            identity: subject.identity(),
            site: definition.site_text,
            arguments: definition.arguments_text,
            sites: sites.len(),
            events,
        };
        let added = saved.events.iter().map(|event| (event.full_name(), saved.about())).collect();
        store.probes.push(saved);
        Ok(added)
    }

    fn store(&self) -> Result<&Store> {
        if self.store.get().is_none() {
            let _ = self.store.set(Store::read()?);
        }
        Ok(self.store.get().expect("it was just set"))
    }

    fn events_of(&self, saved: &Saved, pattern: &str) -> Result<Vec<Traced>> {
        let definition: Definition = format!("{} {}", saved.site, saved.arguments).parse()?;
        let has_changed = self.subject(&saved.source)?.identity() != saved.identity;
        let is_by_address =
            matches!(definition.point, Point::Address(_) | Point::Function(_, Position::Offset(_)));
        const CHANGED: &str = "its file has changed since it was defined";
        ensure!(
            !has_changed || !is_by_address,
            "{CHANGED}, and an offset means nothing in the new one: delete it with `prof probe -d`, and define it again"
        );
        let resolved = self.resolve(&saved.source, &definition);
        let (_, sites) = if has_changed {
            resolved.context(format!("{CHANGED}, and it cannot be found in the new one"))?
        } else {
            resolved?
        };
        let mut events = saved.events.clone();
        if sites.len() != saved.sites && !self.times_calls {
            if events.len() != saved.sites || sites.iter().any(|site| site.name != sites[0].name) {
                bail!(
                    "{CHANGED}, and it now has {} sites instead of {}: delete it with `prof probe -d`, and define it again",
                    sites.len(),
                    saved.sites
                );
            }
            let first = &saved.events[0];
            log::warn!("{} now has {} sites instead of {}", first.full_name(), sites.len(), saved.sites);
            events = (0..sites.len())
                .map(|site| SavedEvent {
                    name: if site == 0 { first.name.clone() } else { format!("{}_{site}", first.name) },
                    site,
                    ..first.clone()
                })
                .collect();
        }
        events.retain(|event| event.is_like(pattern));
        // A function is timed as a whole.
        if let Some(first) = events.first().filter(|_| self.times_calls) {
            return Ok(self.merge(&sites, |_| (first.group.clone(), first.name.clone())));
        }
        Ok(events
            .iter()
            .filter_map(|event| {
                Some(event::build(&event.group, &event.name, &[sites.get(event.site)?], false))
            })
            .collect())
    }

    /// One event for the sites that have the same name and values.
    fn merge(&self, sites: &[Site], names: impl Fn(&Site) -> (String, String)) -> Vec<Traced> {
        let mut by_name = indexmap::IndexMap::<_, Vec<Vec<&Site>>>::new();
        for site in sites {
            let kinds = by_name.entry(names(site)).or_default();
            match kinds.iter_mut().find(|kind| event::are_alike(kind[0], site)) {
                Some(kind) => kind.push(site),
                None => kinds.push(vec![site]),
            }
        }
        let (mut taken, mut events) = (HashSet::new(), Vec::new());
        for ((group, name), sites) in
            by_name.iter().flat_map(|(names, kinds)| kinds.iter().map(move |sites| (names, sites)))
        {
            let name = free_name(name, |name| taken.contains(name));
            events.push(event::build(group, &name, sites, self.times_calls));
            taken.insert(name);
        }
        events
    }
}

/// A path to the file that a process has mapped, if that has since been taken from `path`.
fn replaced_file(pid: u32, path: &Path) -> Option<String> {
    let path = path.canonicalize().or_else(|_| std::path::absolute(path)).ok()?;
    let deleted = [path.as_os_str().as_bytes(), b" (deleted)"].concat();
    let (mut old, mut has_new) = (None, false);
    snapshot::describe_process(pid, |record| match record {
        Record::Mmap(mmap) if mmap.path == deleted => old = Some((mmap.start, mmap.start + mmap.length)),
        Record::Mmap(mmap) => has_new |= mmap.path == path.as_os_str().as_bytes(),
        _ => {}
    });
    let ((start, end), program) = (old.filter(|_| !has_new)?, format!("/proc/{pid}/exe"));
    let is_program = std::fs::read_link(&program).is_ok_and(|own| own.as_os_str().as_bytes() == deleted);
    Some(if is_program { program } else { format!("/proc/{pid}/map_files/{start:x}-{end:x}") })
}

fn names_of(definition: &Definition, subject: &Subject, site: &Site) -> (String, String) {
    let group = definition.group.clone().or(site.group.clone()).unwrap_or_else(|| subject.group());
    (identifier(&group), identifier(definition.event.as_ref().unwrap_or(&site.name)))
}

impl Probes for Finder {
    fn saved_names(&self) -> Result<Vec<String>> {
        Ok(self.store()?.list("*").into_iter().map(|(name, _)| name).collect())
    }

    fn saved(&self, pattern: &str) -> Result<Vec<Traced>> {
        let chosen = self
            .store()?
            .probes
            .iter()
            .filter(|saved| saved.events.iter().any(|event| event.is_like(pattern)));
        let events = chosen.map(|saved| {
            self.events_of(saved, pattern)
                .with_context(|| format!("cannot use {} ({})", saved.events[0].full_name(), saved.about()))
        });
        Ok(events.collect::<Result<Vec<_>>>()?.concat())
    }

    fn is_definition(&self, text: &str) -> bool {
        self.source.is_some()
            || self.times_calls
            || text.contains([' ', '%', '=', '+'])
            || text.starts_with("sdt_")
    }

    fn define(&self, text: &str) -> Result<Vec<Traced>> {
        let definition: Definition = text.parse()?;
        let (subject, sites) = self.resolve(&self.source_of(Some(&definition.point))?, &definition)?;
        Ok(self.merge(&sites, |site| names_of(&definition, &subject, site)))
    }
}
