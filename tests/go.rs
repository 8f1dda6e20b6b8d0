//! Go's stacks, through C and back, on the thread's own stack, and in signal handlers.

use crate::support::Sandbox;
use crate::support::portable::expect_go_stacks;

#[test]
fn stacks_cross_each_switch() {
    needs!("root", "go", "gcc");
    let sandbox = Sandbox::new();
    for (flags, has_c_names) in
        [("", true), ("-ldflags='-s -w'", false), ("-buildmode=pie -ldflags='-s -w'", false)]
    {
        sandbox.ok(&format!(
            "go build {flags} $PROGRAMS/switches.go; prof record -e cpu-clock -F 1999 -- ./switches 150"
        ));
        expect_go_stacks(&sandbox.samples("--no-inline"), has_c_names);
    }
}
