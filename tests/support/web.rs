//! Runs what `web/` holds: Chromium's driver, and the readers of exports.

use super::{Sandbox, tests_folder};

/// For `needs!`. `cargo xtask test` installs it, or `npm ci` in that folder.
pub const NPM_PACKAGES: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../web/node_modules");

impl Sandbox {
    /// What the steps of web/test/drive.js print. Here ` | ` stands between a step's words.
    #[track_caller]
    pub fn drive(&self, file: &str, steps: &[&str]) -> Vec<String> {
        let steps: Vec<_> = steps.iter().map(|step| step.replace(" | ", "\t")).collect();
        let steps = shlex::try_join(steps.iter().map(String::as_str)).unwrap();
        let driver = tests_folder().join("../web/test/drive.js");
        let output = self.ok(&format!("node '{}' '{file}' {steps}", driver.display()));
        output.stdout.lines().map(str::to_owned).collect()
    }

    /// The same for one of prof's pages, once it has loaded.
    #[track_caller]
    pub fn browse<const ANSWERS: usize>(&self, file: &str, steps: &[&str]) -> [String; ANSWERS] {
        self.drive(file, &[&["wait | [data-ready]"], steps].concat()).try_into().unwrap()
    }
}
