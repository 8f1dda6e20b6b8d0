//! `script -g python`: a script to start from, with a handler for each event of a recording.

use crate::perfdata::reader::Metadata;
use crate::tracepoint::Format;

const START: &str = r#"# Run with: prof script -s perf-script.py
# Each function is optional. Core, Util, EventClass and perf_trace_context can be imported, as with perf.


def trace_begin():
    print("in trace_begin")


def trace_end():
    print("in trace_end")


def show(name, sample_dict, fields):
    sample = sample_dict["sample"]
    seconds, nanoseconds = divmod(sample["time"], 10**9)
    values = ", ".join(f"{key}={value!r}" for key, value in fields.items())
    print(f"{name:<20} {seconds:05}.{nanoseconds:09} {sample['tid']:8} {sample_dict['comm']:<20} {values}")
    for frame in sample_dict["callchain"]:
        print(f"\t[{frame['ip']:x}] {frame.get('sym', {}).get('name', '')}")


# The samples of events that are not tracepoints.
def process_event(sample_dict):
    show(sample_dict["ev_name"], sample_dict, {"period": sample_dict["sample"]["period"], "symbol": sample_dict.get("symbol")})


# The tracepoints that have no function of their own.
def trace_unhandled(event_name, context, fields, sample_dict):
    show(event_name, sample_dict, fields)
"#;
const COMMON: &str =
    "event_name, context, common_cpu, common_secs, common_nsecs, common_pid, common_comm, common_callchain";
const RESERVED: &str = "False None True and as assert async await break class continue def del elif else except finally for from \
    global if import in is lambda nonlocal not or pass raise return try while with yield event_name context show perf_sample_dict";

pub fn python(metadata: &Metadata) -> String {
    let formats = metadata.events.iter().filter_map(|event| metadata.features.format_of(&event.attr));
    START.to_owned() + &formats.map(handler).collect::<String>()
}

/// The names come from the file, and must not become code.
fn identifier(name: &str) -> String {
    let name = crate::text::identifier(name);
    if name.starts_with(|c: char| c.is_ascii_digit()) || RESERVED.split(' ').any(|word| word == name) {
        format!("_{name}")
    } else {
        name
    }
}

fn handler(format: &Format) -> String {
    let fields: Vec<_> = format.own_fields().map(|field| identifier(&field.name)).collect();
    let parameters: String = fields.iter().map(|name| format!("{name}, ")).collect();
    let pairs: Vec<_> = fields.iter().map(|name| format!("\"{name}\": {name}")).collect();
    let name = identifier(&format!("{}__{}", format.system, format.name));
    format!(
        "\n\ndef {name}(\n    {COMMON},\n    {parameters}perf_sample_dict,\n):\n    show(event_name, perf_sample_dict, {{{}}})\n",
        pairs.join(", ")
    )
}
