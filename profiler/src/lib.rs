//! prof, the Linux profiler. docs/architecture.md shows how these modules fit together.

mod agent;
mod analysis;
mod annotate;
mod binary;
mod browser;
mod capture;
pub mod cli;
mod clones;
mod convert;
mod cpu;
mod cursor;
mod export;
mod expr;
mod fetch;
mod files;
mod fleet;
#[doc(hidden)]
pub mod fuzz;
mod https;
mod inject;
mod jit;
mod labels;
mod locks;
mod machine;
mod perfdata;
mod probe;
mod progress;
mod python;
mod quality;
mod record;
mod replay;
mod scripting;
mod selftest;
mod stat;
mod symbols;
mod text;
mod tracepoint;
mod unwind;
mod view;

/// Property tests try the same cases in each run.
#[cfg(test)]
fn seeded(cases: u32) -> proptest::test_runner::Config {
    let rng_seed = proptest::test_runner::RngSeed::Fixed(1);
    proptest::test_runner::Config { cases, rng_seed, failure_persistence: None, ..Default::default() }
}

#[test]
fn imports_follow_the_table_of_the_architecture() {
    fn sources(path: &std::path::Path) -> String {
        let Ok(folder) = path.read_dir() else {
            return std::fs::read_to_string(path.with_extension("rs")).unwrap_or_default();
        };
        let paths = folder.map(|entry| entry.unwrap().path()).filter(|path| !path.ends_with("tests.rs"));
        paths.map(|path| sources(&path)).collect()
    }
    let rows = include_str!("../../docs/architecture.md").split("| Module |").nth(1).unwrap().lines().skip(2);
    let mut above = vec!["seeded"];
    for row in rows.map_while(|row| row.split('|').nth(1)) {
        let modules: Vec<_> = row.split('`').skip(1).step_by(2).collect();
        for module in &modules {
            let text = sources(&std::path::Path::new(env!("CARGO_MANIFEST_DIR")).join("src").join(module));
            let uses = regex_lite::Regex::new(r"crate::(\w+|\{[\w, ]+)").unwrap();
            for used in uses.captures_iter(&text) {
                let is_allowed = |name: &str| name == *module || above.contains(&name);
                assert!(
                    used[1].trim_start_matches('{').split(", ").all(is_allowed),
                    "{module} has {}",
                    &used[0]
                );
            }
        }
        above.extend(modules);
    }
    for line in include_str!("lib.rs").lines() {
        let declared =
            line.trim_start_matches("pub ").strip_prefix("mod ").and_then(|rest| rest.strip_suffix(';'));
        assert!(declared.is_none_or(|module| above.contains(&module)), "the table lacks `{line}`");
    }
}
