//! Parses perf's event syntax: `cycles:u`, `{a,b}`, `cpu/event=0x3c,period=1000/k`, `r3c`, `mem:0x1000:w`,
//! `sched:*`, and the definitions of probes.

use anyhow::{Context, Result, anyhow, bail, ensure};

use super::catalog::{self, Probes};
use super::event::{CallGraph, EventRequest, EventSpec, Rate, parse_copy_bytes};
use super::event_names::{TOOL_EVENTS, cache_events};
use super::pmu::{Pmu, config_field};
use super::sysfs::Sysfs;
use crate::fetch::Traced;
use crate::perfdata::attr::{Attr, flag, generic_events};
use crate::perfdata::sys::*;
use crate::text::{nearest, printable, split_outside_brackets};

const COMMON_TERMS: &str =
    "period, freq, name, call-graph, stack-size, max-stack, no-inherit, config, config1, config2";

pub const TOOL_KIND: u32 = u32::MAX;

struct Parser<'a> {
    rest: &'a str,
    request: &'a EventRequest,
    sysfs: &'a Sysfs,
    probes: &'a dyn Probes,
}

/// A list of events and groups.
pub fn parse(
    list: &str,
    request: &EventRequest,
    sysfs: &Sysfs,
    probes: &dyn Probes,
) -> Result<Vec<EventSpec>> {
    Parser { rest: list, request, sysfs, probes }
        .list()
        .with_context(|| format!("bad event '{}'", printable(list.as_bytes())))
}

impl<'a> Parser<'a> {
    fn eat(&mut self, token: &str) -> bool {
        self.rest.trim_start().strip_prefix(token).map(|rest| self.rest = rest).is_some()
    }

    fn until(&mut self, stops: &[char]) -> &'a str {
        let (word, rest) = self.rest.split_at(self.rest.find(stops).unwrap_or(self.rest.len()));
        self.rest = rest;
        word.trim()
    }

    fn list(&mut self) -> Result<Vec<EventSpec>> {
        let mut all = Vec::new();
        loop {
            let group = if self.eat("{") { self.group()? } else { self.events()? };
            all.extend(spread_over_cores(group, self.sysfs));
            if !self.eat(",") {
                ensure!(self.rest.trim().is_empty(), "unexpected '{}'", printable(self.rest.as_bytes()));
                return Ok(all);
            }
        }
    }

    fn group(&mut self) -> Result<Vec<EventSpec>> {
        let mut group = self.events()?;
        while self.eat(",") {
            group.extend(self.events()?);
        }
        group[1..].iter_mut().for_each(|member| member.is_member = true);
        ensure!(self.eat("}"), "a group must end with '}}'");
        if self.eat(":") {
            let modifiers = self.until(&[',']);
            for spec in &mut group {
                apply_modifiers(spec, modifiers)?;
                spec.name += &format!("{}{modifiers}", if spec.name.contains(':') { "" } else { ":" });
            }
        }
        // Only a leader may have these.
        group[1..].iter_mut().for_each(|member| member.attr.set(flag::PINNED | flag::EXCLUSIVE, false));
        Ok(group)
    }

    /// A glob, or a probe's definition, may stand for several. Never empty.
    fn events(&mut self) -> Result<Vec<EventSpec>> {
        let start = self.rest;
        let name = self.until(&[',', '/', ':', '{', '}']);
        let is_plain = name == "mem" || self.source(name).is_ok();
        let traced = match !is_plain && self.eat(":") {
            true => catalog::traced(name, self.until(&[',', '/', ':', '}']), self.probes)?,
            false => Vec::new(),
        };
        let typed = start[..start.len() - self.rest.len()].trim();
        if !traced.is_empty() {
            let (terms, modifiers) = self.terms_and_modifiers()?;
            return self.traced_events(traced, terms, modifiers);
        }
        self.rest = start;
        let (definition, terms, rest) = split_definition(start);
        if !is_plain && !typed.starts_with("probe_") && self.probes.is_definition(definition) {
            self.rest = rest;
            return self.traced_events(self.probes.define(definition)?, terms, "");
        }
        if !is_plain
            && typed.contains(':')
            && self.near_names(name).is_none_or(|_| typed.len() - name.len() > 5)
        {
            return Err(catalog::unknown_tracepoint(typed, self.probes));
        }
        Ok(vec![self.event()?])
    }

    fn traced_events(&self, all: Vec<Traced>, terms: &str, modifiers: &str) -> Result<Vec<EventSpec>> {
        ensure!(
            !modifiers.contains(['u', 'k', 'h', 'p', 'P']),
            "a tracepoint or probe is where it is, and takes no :{modifiers}"
        );
        let spec = |traced| {
            let mut spec = EventSpec::of_traced(traced, self.request);
            apply_terms(&mut spec, None, terms)?;
            ensure!(
                spec.attr.has(flag::INHERIT) || spec.traced.as_ref().is_some_and(Traced::is_tracepoint),
                "a probe always follows what its target starts"
            );
            apply_modifiers(&mut spec, modifiers).map(|()| spec)
        };
        all.into_iter().map(spec).collect()
    }

    fn terms_and_modifiers(&mut self) -> Result<(&'a str, &'a str)> {
        let (has_terms, mut terms) = (self.eat("/"), "");
        if has_terms {
            terms = self.until(&['/']);
            ensure!(self.eat("/"), "its terms must end with '/'");
        }
        Ok((terms, if self.eat(":") || has_terms { self.until(&[',', '}']) } else { "" }))
    }

    fn event(&mut self) -> Result<EventSpec> {
        let text = self.rest;
        let name = self.until(&[',', '/', ':', '{', '}']);
        let (attr, pmu) =
            if name == "mem" && self.eat(":") { (self.breakpoint()?, None) } else { self.source(name)? };
        let mut spec = EventSpec::new("", attr, self.request);
        if let Some(pmu) = &pmu {
            spec.cpus = pmu.cpus();
            if pmu.name != name {
                apply_terms(&mut spec, Some(pmu), name)?;
            }
        }
        let (terms, modifiers) = self.terms_and_modifiers()?;
        apply_terms(&mut spec, pmu.as_ref(), terms)?;
        apply_modifiers(&mut spec, modifiers)?;
        if spec.name.is_empty() {
            spec.name = printable(text[..text.len() - self.rest.len()].trim().as_bytes()).into_owned();
        }
        Ok(spec)
    }

    /// A generic event, a raw one, a PMU, or an event that a PMU names.
    fn source(&self, name: &str) -> Result<(Attr, Option<Pmu<'a>>)> {
        ensure!(!name.is_empty(), "a name is missing");
        let generic = generic_events()
            .find(|(.., names)| names.contains(&name))
            .map(|(kind, config, _)| (kind, config));
        let cache = || {
            cache_events()
                .find(|(known, _)| known.eq_ignore_ascii_case(name))
                .map(|(_, config)| (PERF_TYPE_HW_CACHE, config))
        };
        let raw = || Some((PERF_TYPE_RAW, parse_raw(name)?));
        let tool = || Some((TOOL_KIND, TOOL_EVENTS.iter().position(|own| *own == name)? as u64));
        if let Some((kind, config)) = generic.or_else(cache).or_else(raw).or_else(tool) {
            return Ok((Attr { kind, config, ..Attr::default() }, None));
        }
        let by_name = Pmu::named(self.sysfs, name).filter(|_| self.rest.starts_with('/'));
        let pmu = by_name
            .or_else(|| Pmu::all(self.sysfs).find(|pmu| pmu.alias(name).is_some()))
            .ok_or_else(|| self.unknown(name))?;
        // The kernel reads their path again in each child, whose `fork` then fails.
        ensure!(
            !["uprobe", "kprobe", "tracepoint"].contains(&pmu.name.as_str()),
            "prof does not open the {} source directly: name a tracepoint, or define a probe",
            pmu.name
        );
        Ok((Attr { kind: pmu.kind, ..Attr::default() }, Some(pmu)))
    }

    fn near_names(&self, name: &str) -> Option<String> {
        let mut known: Vec<String> =
            generic_events().flat_map(|(.., names)| names).map(|&name| name.to_owned()).collect();
        known.extend(cache_events().map(|(name, _)| name));
        known.extend(Pmu::all(self.sysfs).flat_map(|pmu| pmu.names("events").into_iter().chain([pmu.name])));
        nearest(name, known.iter().map(String::as_str)).map(str::to_owned)
    }

    fn unknown(&self, name: &str) -> anyhow::Error {
        match self.near_names(name) {
            Some(similar) => anyhow!("no such event: did you mean {similar}?"),
            None => {
                anyhow!(
                    "no such event: `prof list` shows those there are, and a function needs its file, as in --exec ./app"
                )
            }
        }
    }

    /// `ADDRESS[/LENGTH][:ACCESS]`
    fn breakpoint(&mut self) -> Result<Attr> {
        let address = parse_number(self.until(&[',', '/', ':', '}']))?;
        let has_length =
            self.rest.strip_prefix('/').is_some_and(|rest| rest.starts_with(|c: char| c.is_ascii_digit()));
        let length = (has_length && self.eat("/"))
            .then(|| parse_number(self.until(&[',', '/', ':', '}'])))
            .transpose()?;
        let mut access = 0;
        if self.rest.strip_prefix(':').is_some_and(|rest| rest.starts_with(['r', 'w', 'x'])) && self.eat(":")
        {
            for letter in self.until(&[',', '/', ':', '}']).chars() {
                access |= 1 << "rwx".find(letter).context("the access must be made of r, w and x")?;
            }
        }
        let bp_type = if access == 0 { HW_BREAKPOINT_RW } else { access };
        let config2 = length.unwrap_or(if bp_type == HW_BREAKPOINT_X { 8 } else { 4 });
        Ok(Attr { kind: PERF_TYPE_BREAKPOINT, bp_type, config1: address, config2, ..Attr::default() })
    }
}

/// Takes a probe's definition off the start of a list: it, its terms, and the rest.
fn split_definition(list: &str) -> (&str, &str, &str) {
    let is_term = |text: &str| {
        ["call-graph", "max-stack", "stack-size", "name=", "period", "freq"]
            .iter()
            .any(|term| text.starts_with(term))
    };
    let first = split_outside_brackets(list, |c| c == ',' || c == '}').next().unwrap_or(list);
    let terms = first.match_indices('/').find(|(at, _)| is_term(&list[at + 1..]));
    match terms.and_then(|(at, _)| Some((at, list[at + 1..].split_once('/')?))) {
        Some((at, (terms, rest))) => (list[..at].trim(), terms, rest),
        None => (first.trim(), "", &list[first.len()..]),
    }
}

fn parse_raw(name: &str) -> Option<u64> {
    let digits = name.strip_prefix('r')?;
    u64::from_str_radix(digits.strip_prefix("0x").unwrap_or(digits), 16).ok()
}

fn parse_number(text: &str) -> Result<u64> {
    let parsed =
        text.strip_prefix("0x").map_or_else(|| text.parse(), |digits| u64::from_str_radix(digits, 16));
    parsed.map_err(|_| anyhow!("'{}' is not a number", printable(text.as_bytes())))
}

fn apply_terms(spec: &mut EventSpec, pmu: Option<&Pmu>, terms: &str) -> Result<()> {
    for term in terms.split(',').map(str::trim).filter(|term| !term.is_empty()) {
        let (key, value) = term.split_once('=').unwrap_or((term, "1"));
        let positive = || {
            parse_number(value).and_then(|number| {
                (number > 0).then_some(number).with_context(|| format!("{key} must not be 0"))
            })
        };
        match key {
            "period" => spec.set_rate(Rate::Period(positive()?)),
            "freq" => spec.set_rate(Rate::Hz(positive()?)),
            "name" => spec.name = printable(value.trim_matches('\'').as_bytes()).into_owned(),
            "call-graph" => spec.call_graph = value.parse()?,
            "stack-size" => {
                spec.call_graph = CallGraph::Unwind { copy_bytes: Some(parse_copy_bytes(value)?) }
            }
            "max-stack" => {
                spec.max_frames = positive()? as usize;
                if spec.call_graph == CallGraph::None && !terms.contains("call-graph") {
                    spec.call_graph = CallGraph::DEFAULT;
                }
            }
            "inherit" | "no-inherit" => spec.attr.set(flag::INHERIT, (key == "inherit") == (value != "0")),
            _ => apply_source_term(spec, pmu, key, value)?,
        }
    }
    Ok(())
}

fn apply_source_term(spec: &mut EventSpec, pmu: Option<&Pmu>, key: &str, value: &str) -> Result<()> {
    if let Some(field) = config_field(&mut spec.attr, key) {
        *field = parse_number(value)?;
        return Ok(());
    }
    let key_text = printable(key.as_bytes());
    let Some(pmu) = pmu else { bail!("unknown term {key_text}: there are {COMMON_TERMS}") };
    let generic =
        generic_events().find(|&(kind, _, names)| kind == PERF_TYPE_HARDWARE && names.contains(&key));
    if let Some(applied) = pmu.apply_term(&mut spec.attr, key, parse_number(value)?) {
        applied?;
    } else if let Some(terms) = pmu.alias(key) {
        apply_terms(spec, Some(pmu), &terms)?;
        let scale = pmu.alias(&format!("{key}.scale")).and_then(|scale| scale.parse().ok());
        spec.unit = pmu.alias(&format!("{key}.unit")).map(|unit| (scale.unwrap_or(1.0), unit));
    } else if let Some((kind, config, _)) = generic {
        (spec.attr.kind, spec.attr.config) = (kind, config | u64::from(pmu.kind) << PERF_PMU_TYPE_SHIFT);
    } else if let Some(config) = parse_raw(key) {
        spec.attr.config = config;
    } else {
        let own: String = pmu.names("format").iter().map(|term| format!("{term}, ")).collect();
        bail!("unknown term {key_text}: {} has {own}{COMMON_TERMS}", pmu.name);
    }
    Ok(())
}

fn apply_modifiers(spec: &mut EventSpec, modifiers: &str) -> Result<()> {
    const LEVELS: [(char, u64); 3] =
        [('u', flag::EXCLUDE_USER), ('k', flag::EXCLUDE_KERNEL), ('h', flag::EXCLUDE_HV)];
    const SIDES: [(char, u64); 2] = [('G', flag::EXCLUDE_GUEST), ('H', flag::EXCLUDE_HOST)];
    let attr = &mut spec.attr;
    for letter in modifiers.chars() {
        match letter {
            'u' | 'k' | 'h' | 'G' | 'H' => {}
            'p' if attr.precise_ip() == 3 => bail!("ppp is the most precise"),
            'p' => attr.set_precise_ip(attr.precise_ip() + 1),
            'P' => {
                attr.set_precise_ip(3);
                spec.most_precise = true;
            }
            'I' => attr.set(flag::EXCLUDE_IDLE, true),
            'D' => attr.set(flag::PINNED, true),
            'e' => attr.set(flag::EXCLUSIVE, true),
            _ => bail!("prof has no modifier {letter:?}: it has u, k, h, p, P, G, H, I, D and e"),
        }
    }
    // Precise sampling cannot cross into a guest.
    if attr.precise_ip() > 0 {
        attr.set(flag::EXCLUDE_GUEST, true);
    }
    // Naming any of a set leaves out the others.
    for set in [&LEVELS[..], &SIDES]
        .into_iter()
        .filter(|set| set.iter().any(|(letter, _)| modifiers.contains(*letter)))
    {
        set.iter().for_each(|&(letter, exclude)| attr.set(exclude, !modifiers.contains(letter)));
    }
    spec.levels_chosen |= modifiers.contains(['u', 'k', 'h']);
    Ok(())
}

/// On a hybrid CPU a generic event counts on one kind of core only, so its group is opened on each.
fn spread_over_cores(group: Vec<EventSpec>, sysfs: &Sysfs) -> Vec<EventSpec> {
    let is_generic = |spec: &EventSpec| {
        spec.cpus.is_none()
            && matches!(spec.attr.kind, PERF_TYPE_HARDWARE | PERF_TYPE_HW_CACHE | PERF_TYPE_RAW)
    };
    let cores = if group.iter().any(is_generic) { Pmu::hybrid_cores(sysfs) } else { Vec::new() };
    if cores.is_empty() {
        return group;
    }
    let on_core = |core: &Pmu, spec: &EventSpec| {
        let mut attr = spec.attr;
        match attr.kind {
            _ if !is_generic(spec) => {}
            PERF_TYPE_RAW => attr.kind = core.kind,
            _ => attr.config |= u64::from(core.kind) << PERF_PMU_TYPE_SHIFT,
        }
        EventSpec { name: format!("{}/{}/", core.name, spec.name), attr, cpus: core.cpus(), ..spec.clone() }
    };
    cores.iter().flat_map(|core| group.iter().map(move |spec| on_core(core, spec))).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parse_with(files: &[(&str, &str)], list: &str) -> Result<Vec<EventSpec>> {
        let folder = tempfile::tempdir().unwrap();
        for (path, content) in files {
            let path = folder.path().join("bus/event_source/devices").join(path);
            std::fs::create_dir_all(path.parent().unwrap()).unwrap();
            std::fs::write(path, content).unwrap();
        }
        parse(list, &EventRequest::of(list, CallGraph::DEFAULT), &Sysfs::at(folder.path()), &())
    }

    const CPU: &[(&str, &str)] = &[
        ("cpu/type", "4\n"),
        ("cpu/format/event", "config:0-7,32-35\n"),
        ("cpu/format/umask", "config:8-15\n"),
        ("cpu/format/edge", "config:18\n"),
        ("cpu/events/mem-loads", "event=0xcd,umask=0x1\n"),
    ];

    #[test]
    fn each_form_gives_its_type_and_config() {
        for (text, kind, config) in [
            ("instructions", PERF_TYPE_HARDWARE, 1),
            ("cs", PERF_TYPE_SOFTWARE, 3),
            ("LLC-store-misses", PERF_TYPE_HW_CACHE, 0x1_01_02),
            ("r1a8:u", PERF_TYPE_RAW, 0x1a8),
            ("cpu/event=0x1c0,umask=2,edge/", 4, 0x1_0004_02c0),
            ("cpu/mem-loads/P", 4, 0x1cd),
            ("mem-loads", 4, 0x1cd),
        ] {
            let [spec] = &parse_with(CPU, text).unwrap()[..] else { panic!("{text} is one event") };
            assert_eq!((spec.attr.kind, spec.attr.config, spec.name.as_str()), (kind, config, text));
        }
    }

    #[test]
    fn terms_and_modifiers_apply_to_their_event_or_group() {
        let specs =
            parse_with(CPU, "{cycles:pp,faults/period=7,name=f/}:u,mem:0x1000/8:w:k,cs/call-graph=no/")
                .unwrap();
        assert_eq!(specs.iter().map(|spec| spec.is_member).collect::<Vec<_>>(), [false, true, false, false]);
        assert_eq!((specs[0].attr.precise_ip(), specs[0].attr.sample_period), (2, 999));
        assert!(
            specs[..2]
                .iter()
                .all(|spec| spec.attr.has(flag::EXCLUDE_KERNEL) && !spec.attr.has(flag::EXCLUDE_USER))
        );
        assert_eq!(
            (specs[1].attr.sample_period, specs[1].attr.has(flag::FREQ), specs[1].name.as_str()),
            (7, false, "f:u")
        );
        let watch = specs[2].attr;
        assert_eq!(
            (watch.config1, watch.config2, watch.bp_type, watch.sample_period),
            (0x1000, 8, HW_BREAKPOINT_W, 1)
        );
        assert!(watch.has(flag::EXCLUDE_USER));
        assert_eq!(specs[3].call_graph, CallGraph::None);
    }

    #[test]
    fn a_hybrid_cpu_gets_the_event_on_each_kind_of_core() {
        let hybrid = [
            ("cpu_core/type", "4"),
            ("cpu_core/cpus", "0-1"),
            ("cpu_atom/type", "10"),
            ("cpu_atom/cpus", "2-3"),
        ];
        let specs = parse_with(&hybrid, "cycles,cs").unwrap();
        let seen: Vec<_> =
            specs.iter().map(|spec| (spec.name.as_str(), spec.attr.config, spec.cpus.clone())).collect();
        assert_eq!(
            seen,
            [
                ("cpu_atom/cycles/", 10 << 32, Some(vec![2, 3])),
                ("cpu_core/cycles/", 4 << 32, Some(vec![0, 1])),
                ("cs", 3, None)
            ]
        );
    }

    #[test]
    fn mistakes_are_named() {
        for (text, message) in [
            ("cylces", "did you mean cycles?"),
            ("cpu/umask=0x100/", "does not fit"),
            ("cpu/mask=1/", "cpu has edge, event, umask"),
            ("cycles/period=1", "must end with '/'"),
            ("{cycles,cs", "must end with '}'"),
            ("cycles:S", "no modifier 'S'"),
            ("cycles,", "a name is missing"),
        ] {
            let error = format!("{:#}", parse_with(CPU, text).unwrap_err());
            assert!(error.contains(message), "{text}: {error}");
        }
    }
}
