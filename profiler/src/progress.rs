//! Shows the progress of long work, when standard error is a terminal.

use std::borrow::Cow;
use std::io::IsTerminal;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use indicatif::{ProgressBar, ProgressDrawTarget, ProgressFinish, ProgressStyle};

/// Work that is over sooner shows nothing.
const DELAY: Duration = Duration::from_millis(500);

static HIDDEN: AtomicBool = AtomicBool::new(false);

/// For `-q`, and for output that streams to the same terminal.
pub fn hide() {
    HIDDEN.store(true, Ordering::Relaxed);
}

pub fn bytes(what: &'static str, total: Option<u64>) -> ProgressBar {
    bar(what, total, if total.is_some() { "{bytes} of {total_bytes}" } else { "{bytes}" })
}

pub fn items(what: &'static str, total: usize) -> ProgressBar {
    bar(what, Some(total as u64), "{pos} of {len}")
}

/// The bar clears itself when it is dropped.
fn bar(what: impl Into<Cow<'static, str>>, total: Option<u64>, amount: &str) -> ProgressBar {
    let bar = ProgressBar::with_draw_target(total, ProgressDrawTarget::hidden());
    if HIDDEN.load(Ordering::Relaxed) || !std::io::stderr().is_terminal() {
        return bar;
    }
    let style = ProgressStyle::with_template(&format!("{{spinner}} {{msg}}: {amount}"))
        .expect("the template is valid");
    let bar = bar.with_style(style).with_message(what).with_finish(ProgressFinish::AndClear);
    let later = bar.downgrade();
    std::thread::spawn(move || {
        std::thread::sleep(DELAY);
        if let Some(bar) = later.upgrade() {
            bar.set_draw_target(ProgressDrawTarget::stderr());
            bar.enable_steady_tick(Duration::from_millis(100));
        }
    });
    bar
}
