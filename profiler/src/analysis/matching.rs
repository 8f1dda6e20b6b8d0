//! Merges recordings of different builds, so that a function has one frame in all of them.

use std::collections::{BTreeMap, BTreeSet};

use super::named::{CodeFile, FrameKind, NamedFrame, NamedProfile, Series, Thread, name_of_unknown};

/// The kernel keeps this much of a program's name for its threads.
const THREAD_NAME_BYTES: usize = 15;

/// Recordings that share their frames, paths and threads.
pub struct Matched {
    /// It has the series of all recordings.
    pub profile: NamedProfile,
    /// For each event of the baseline: the index of its series in each recording, if that has one.
    pub events: Vec<Vec<Option<usize>>>,
    /// Files that were taken for one of the baseline under another name: theirs, and the baseline's.
    pub renamed: BTreeSet<(String, String)>,
}

impl Matched {
    /// The first recording is the baseline.
    pub fn new(recordings: Vec<NamedProfile>) -> Self {
        let renamings: Vec<_> = recordings.iter().map(|other| renamed_files(&recordings[0], other)).collect();
        let mut matched = Self {
            profile: NamedProfile::default(),
            events: recordings[0].series.iter().map(|_| Vec::new()).collect(),
            renamed: renamings.iter().flatten().map(|(from, to)| (from.clone(), to.clone())).collect(),
        };
        for (recording, renaming) in recordings.into_iter().zip(renamings) {
            let first = matched.profile.series.len();
            absorb(&mut matched.profile, recording, &renaming);
            let all = &matched.profile.series;
            for (baseline, indexes) in all.iter().zip(&mut matched.events) {
                let find =
                    |key: fn(&Series) -> &str| (first..all.len()).find(|&i| key(&all[i]) == key(baseline));
                indexes.push(find(|series| &series.event).or(find(Series::plain_event)));
            }
        }
        matched
    }
}

fn absorb(into: &mut NamedProfile, recording: NamedProfile, renaming: &BTreeMap<String, String>) {
    let thread_name = |name: &str| {
        let short = |file: &str| file[..file.floor_char_boundary(THREAD_NAME_BYTES)].to_owned();
        let program = renaming.iter().find(|(from, _)| short(from) == name);
        program.map_or(name.to_owned(), |(_, to)| short(to))
    };
    let stable_frame = |frame: &NamedFrame| {
        let file = recording.file_name(frame).map(stable_file);
        let file = file.map(|file| renaming.get(file).map_or(file, String::as_str));
        let name = match frame.kind {
            FrameKind::Thread => thread_name(&frame.name).into(),
            _ if frame.has_symbol => stable_function(&frame.name).into(),
            _ => name_of_unknown(file),
        };
        let file = file.map(|name| CodeFile { name: name.to_owned(), ..CodeFile::default() });
        let file = file.map(|file| into.files.insert_full(file).0 as u32);
        into.add_frame(NamedFrame { name, file, ..frame.clone() })
    };
    let frames: Vec<_> = recording.frames.iter().map(stable_frame).collect();
    let paths = into.paths.graft(&recording.paths, |path| Some(frames[recording.paths.frame(path) as usize]));
    let stable_thread = |thread: &Thread| {
        into.threads
            .insert_full(Thread {
                name: thread_name(&thread.name),
                pid: 0,
                tid: 0,
                labels: Default::default(),
            })
            .0
    };
    let threads: Vec<_> = recording.threads.iter().map(stable_thread).collect();
    for mut series in recording.series {
        for sample in &mut series.samples {
            (sample.path, sample.thread) =
                (paths[sample.path.index()], threads[sample.thread as usize] as u32);
        }
        into.series.push(series);
    }
}

/// Pairs files that only one of the two has, if they share most functions: `app-new` with `app-old`.
fn renamed_files(baseline: &NamedProfile, other: &NamedProfile) -> BTreeMap<String, String> {
    let (mut before, after) = (functions_by_file(baseline), functions_by_file(other));
    let new: Vec<_> = after.iter().filter(|(file, _)| !before.contains_key(*file)).collect();
    before.retain(|file, _| !after.contains_key(file));
    let pair = |(file, functions): (&&str, &BTreeSet<String>)| {
        let overlaps =
            before.iter().map(|(&old, known)| (known.intersection(functions).count(), known.len(), old));
        let (.., old) =
            overlaps.filter(|&(shared, known, _)| 2 * shared > known.max(functions.len())).max()?;
        before.remove(old);
        Some((file.to_string(), old.to_owned()))
    };
    new.into_iter().filter_map(pair).collect()
}

fn functions_by_file(profile: &NamedProfile) -> BTreeMap<&str, BTreeSet<String>> {
    let mut files = BTreeMap::<_, BTreeSet<_>>::new();
    for frame in profile.frames.iter().filter(|frame| frame.kind == FrameKind::User) {
        let Some(file) = profile.file_name(frame) else { continue };
        let name = frame.has_symbol.then(|| stable_function(&frame.name));
        files.entry(stable_file(file)).or_default().extend(name);
    }
    files
}

fn is_number(text: &str) -> bool {
    !text.is_empty() && text.bytes().all(|byte| byte.is_ascii_digit())
}

fn is_hash(text: &str) -> bool {
    text.len() == 16 && text.bytes().all(|byte| byte.is_ascii_hexdigit())
}

/// Without a library's version, Cargo's hash or a process id.
fn stable_file(name: &str) -> &str {
    if name.starts_with("[JIT]") {
        return "[JIT]";
    }
    if name.starts_with("bpf_prog_") {
        return "[bpf]";
    }
    let name = name.find(".so.").map_or(name, |at| &name[..at + ".so".len()]);
    name.rsplit_once('-').filter(|(_, end)| is_hash(end)).map_or(name, |(stem, _)| stem)
}

/// Without what differs from one build of the same source to the next.
fn stable_function(name: &str) -> String {
    if let Some((tag, program)) = name.strip_prefix("bpf_prog_").and_then(|rest| rest.split_once('_'))
        && is_hash(tag)
    {
        return format!("bpf_prog_{program}");
    }
    let mut name = name.split(" [clone .").next().unwrap_or(name);
    loop {
        // A number alone may be part of the name, as in Go's `main.init.0`.
        let unnumbered =
            name.rsplit_once('.').filter(|(_, end)| is_number(end)).map_or(name, |(stem, _)| stem);
        match unnumbered.rsplit_once('.') {
            Some((stem, word))
                if crate::clones::is_suffix(word) && (unnumbered != name || word == "cold") =>
            {
                name = stem
            }
            _ => break,
        }
    }
    name.rsplit_once("::h").filter(|(_, end)| is_hash(end)).map_or(name, |(stem, _)| stem).to_owned()
}

#[test]
fn names_lose_only_what_a_rebuild_changes() {
    for (name, stable) in [
        ("parse.constprop.0.isra.12", "parse"),
        ("parse.part.3.cold", "parse"),
        ("parse.llvm.1234567890", "parse"),
        ("shop::Cart::add [clone .cold]", "shop::Cart::add"),
        ("app::run::h0123456789abcdef", "app::run"),
        ("bpf_prog_0123456789abcdef_on_switch", "bpf_prog_on_switch"),
        ("main.init.0", "main.init.0"),
        ("maps.clone", "maps.clone"),
    ] {
        assert_eq!(stable_function(name), stable);
    }
    let files = ["libz.so.1.2.13", "app-0123456789abcdef", "[JIT] tid 7", "g++-12"];
    assert_eq!(files.map(stable_file), ["libz.so", "app", "[JIT]", "g++-12"]);
}
