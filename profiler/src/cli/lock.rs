//! `prof lock`, and perf's forms of it.

use std::io::{self, Write};
use std::mem::take;
use std::path::PathBuf;

use anyhow::{Result, ensure};
use clap::builder::NonEmptyStringValueParser;
use clap::{Args, Subcommand};

use super::global::{Global, open_log, print};
use super::reading::{Opened, Reading, without_letters};
use super::record::Record;
use super::sampling::without_sampling;
use crate::analysis::contention::{Callers, Contention, LockFilter};
use crate::browser::{self, Data, LockScreen, Terminal};
use crate::capture::{LockTracing, Tracing};
use crate::locks;
use crate::replay::Replay;
use crate::symbols::{Detail, Site};
use crate::text::printable_path;
use crate::view::lock_tables::{self, Key, LockTable, Rows};
use crate::view::locks::{Format, LockReport};
use crate::view::report::Report;

const DEFAULT_ENTRIES: usize = 20;

#[derive(Args)]
#[command(args_conflicts_with_subcommands = true)]
#[command(
    after_help = "Examples:\n  prof lock -- ./server\n  prof lock -v -p 1234 --duration 10\n  prof lock record -- ./server; prof lock"
)]
pub struct Lock {
    #[command(subcommand)]
    form: Option<Form>,
    /// Print JSON, with all stacks
    #[arg(long, conflicts_with = "field_separator")]
    json: bool,
    /// Print the table, as is the default without a terminal
    #[arg(long)]
    stdio: bool,
    /// Open the browser, as is the default on a terminal
    #[arg(long, conflicts_with_all = ["stdio", "json", "field_separator", "output"])]
    tui: bool,
    #[command(flatten)]
    showing: Showing,
}

#[derive(Subcommand)]
enum Form {
    /// Record waits for locks into perf.data
    #[command(name = "record")]
    Trace {
        #[command(flatten)]
        what: What,
        #[command(flatten)]
        record: Record,
    },
    /// perf's table of contention: by caller, thread, owner, lock or cgroup
    #[command(after_help = "Example:\n  prof lock contention -b -t -- ./server")]
    Contention {
        /// Trace now; without a target or command, the whole machine
        #[arg(short = 'b', long)]
        use_bpf: bool,
        /// A row for each waiting thread
        #[arg(short, long, group = "rows")]
        threads: bool,
        /// A row for each lock
        #[arg(short, long, group = "rows")]
        lock_addr: bool,
        /// A row for each owning thread
        #[arg(short = 'o', long, conflicts_with_all = ["lock_addr", "lock_cgroup"])]
        lock_owner: bool,
        /// A row for each cgroup
        #[arg(long, group = "rows")]
        lock_cgroup: bool,
        /// The columns
        #[arg(
            short = 'F',
            long,
            value_delimiter = ',',
            default_value = "contended,wait_total,wait_max,avg_wait"
        )]
        field: Vec<Key>,
        #[command(flatten)]
        showing: Showing,
    },
    /// perf's table of locks
    #[command(after_help = "Example:\n  prof lock record -- ./server; prof lock report -k wait_total")]
    Report {
        /// A row for each waiting thread
        #[arg(short, long, group = "rows")]
        threads: bool,
        /// One row for locks with the same name
        #[arg(short, long, group = "rows")]
        combine_locks: bool,
        /// The columns
        #[arg(
            short = 'F',
            long,
            value_delimiter = ',',
            default_value = "acquired,contended,avg_wait,wait_total,wait_max,wait_min"
        )]
        field: Vec<Key>,
        #[command(flatten)]
        showing: Showing,
    },
    /// List a recording's threads and locks
    #[command(after_help = "Example:\n  prof lock record -- ./server; prof lock info -m")]
    Info {
        /// Only the threads
        #[arg(short, long)]
        threads: bool,
        /// Only the locks
        #[arg(short, long)]
        map: bool,
        #[command(flatten)]
        reading: Reading,
    },
}

#[derive(Args, Default, PartialEq)]
struct What {
    /// Count waiting for work too: condition variables, joins and parked threads
    #[arg(long)]
    idle: bool,
    /// Take any wait under these functions for one on a lock; * is any text
    #[arg(long, value_name = "FUNCTION")]
    wait_in: Vec<String>,
    /// Trace only the locks of programs
    #[arg(long, conflicts_with = "kernel_only")]
    user_only: bool,
    /// Trace only the locks of the kernel
    #[arg(long, conflicts_with_all = ["idle", "wait_in"])]
    kernel_only: bool,
}

#[derive(Args)]
struct Showing {
    /// What to sort by [default: wait_total; for report, acquired]
    #[arg(short, long)]
    key: Option<Key>,
    /// Show at most this many rows
    #[arg(short = 'E', long, value_name = "ROWS")]
    entries: Option<usize>,
    /// Only these types, such as mutex, rwsem or rwsem:W
    #[arg(short = 'Y', long, value_delimiter = ',', value_name = "TYPES", value_parser = parse_type)]
    type_filter: Vec<String>,
    /// Only the locks with these names or addresses
    #[arg(short = 'L', long, value_delimiter = ',', value_name = "LOCKS")]
    lock_filter: Vec<String>,
    /// Only waits under a function whose name holds one of these
    #[arg(short = 'S', long, value_delimiter = ',', value_name = "NAMES")]
    callstack_filter: Vec<String>,
    /// Separate the columns with this, and give times in nanoseconds
    #[arg(short = 'x', long, value_name = "TEXT", value_parser = NonEmptyStringValueParser::new())]
    field_separator: Option<String>,
    /// Write to this file
    #[arg(long, value_name = "FILE")]
    output: Option<PathBuf>,
    #[command(flatten)]
    what: What,
    #[command(flatten)]
    reading: Reading,
}

pub fn adjust(command: clap::Command) -> clap::Command {
    let reading = |command| without_letters(without_sampling(command), &["vmlinux"]);
    // perf's forms have other uses for these letters, and take a command without `--`.
    let form = |command| {
        let command = without_letters(reading(command), &["tid", "mmap_pages"]);
        command
            .mut_arg("command", |words| words.last(false).trailing_var_arg(true))
            .mut_arg("cgroup", |flag| flag.alias("cgroup-filter"))
    };
    let record = |record| without_sampling(record).after_help("Example:\n  prof lock record -- ./server");
    ["contention", "report", "info"]
        .iter()
        .fold(reading(command).mut_subcommand("record", record), |command, name| {
            command.mut_subcommand(name, form)
        })
}

fn parse_type(text: &str) -> Result<String> {
    let types = locks::types();
    ensure!(types.contains(text), "the types are {}", Vec::from_iter(types).join(", "));
    Ok(text.to_owned())
}

impl What {
    fn tracing(self) -> Tracing {
        Tracing::Locks(LockTracing {
            off_cpu: false,
            user: !self.kernel_only,
            kernel: !self.user_only,
            idle: self.idle,
            wait_in: self.wait_in,
        })
    }
}

impl Lock {
    pub fn run(self, global: &Global) -> Result<u8> {
        let (with_stacks, quiet) = (global.verbose > 0, global.quiet);
        let table = |rows, fields, showing: Showing, key| {
            let (key, entries) = (showing.key.unwrap_or(key), showing.entries.unwrap_or(usize::MAX));
            let table = LockTable {
                rows,
                fields,
                key,
                entries,
                separator: showing.field_separator.clone(),
                with_stacks,
                quiet,
            };
            showing.show(global, false, |contention, callers, sites, out| {
                table.write(contention, callers, sites, out)
            })
        };
        match self.form {
            None => {
                let format = match self.showing.field_separator.clone() {
                    Some(separator) => Format::Separated(separator),
                    None if self.json => Format::Json,
                    None => Format::Table { with_stacks },
                };
                let is_table = matches!(format, Format::Table { .. });
                let wants_text = self.stdio || !is_table || with_stacks || self.showing.output.is_some();
                let browses = self.tui || (!wants_text && browser::is_interactive());
                let entries = self.showing.entries.unwrap_or(if is_table && !browses {
                    DEFAULT_ENTRIES
                } else {
                    usize::MAX
                });
                let report =
                    LockReport { format, key: self.showing.key.unwrap_or(Key::WaitTotal), entries, quiet };
                if browses {
                    return self.showing.browse(global, &report);
                }
                self.showing
                    .show(global, true, |contention, callers, _, out| report.write(contention, callers, out))
            }
            Some(Form::Trace { what, record }) => record.run(global, Some(what.tracing())),
            Some(Form::Contention {
                use_bpf,
                threads,
                lock_addr,
                lock_owner,
                lock_cgroup,
                field,
                mut showing,
            }) => {
                ensure!(
                    !use_bpf || showing.reading.input.is_none(),
                    "-b traces now, and -i reads a file: give one of them"
                );
                let Reading { sampling, command, .. } = &mut showing.reading;
                if use_bpf {
                    sampling.targeting.all_cpus = sampling.targeting.clone().target_or_all(command).all;
                }
                // Without -b or a command, -G chooses among a file's waits.
                let sampling = &showing.reading.sampling;
                if !use_bpf
                    && !sampling.targeting.cgroup.is_empty()
                    && sampling.duration.is_none()
                    && showing.reading.describe().is_none()
                {
                    showing.reading.input = Some(showing.reading.input().to_owned());
                }
                let choices = [
                    (lock_owner, Rows::Owners),
                    (threads, Rows::Threads),
                    (lock_addr, Rows::Addresses),
                    (lock_cgroup, Rows::Cgroups),
                ];
                table(
                    choices
                        .into_iter()
                        .find(|&(is_chosen, _)| is_chosen)
                        .map_or(Rows::Callers, |(_, rows)| rows),
                    field,
                    showing,
                    Key::WaitTotal,
                )
            }
            Some(Form::Report { threads, combine_locks, field, showing }) => table(
                if threads {
                    Rows::ThreadNames
                } else if combine_locks {
                    Rows::LockNames
                } else {
                    Rows::Locks
                },
                field,
                showing,
                Key::Acquired,
            ),
            Some(Form::Info { threads, map, mut reading }) => {
                reading.tracing = Some(What::default().tracing());
                let write = |contention: &Contention, callers: &Callers, _: &[Site], out: &mut dyn Write| {
                    (threads || !map)
                        .then(|| lock_tables::write_threads(contention, callers, out))
                        .transpose()?;
                    (map || !threads).then(|| lock_tables::write_map(contention, out)).transpose().map(drop)
                };
                show(reading, global, LockFilter::default(), false, None, write)
            }
        }
    }
}

impl Showing {
    fn show(
        mut self,
        global: &Global,
        inlined: bool,
        write: impl FnOnce(&Contention, &Callers, &[Site], &mut dyn Write) -> io::Result<()>,
    ) -> Result<u8> {
        let filter = self.take_filter()?;
        show(self.reading, global, filter, inlined, self.output, write)
    }

    fn browse(mut self, global: &Global, report: &LockReport) -> Result<u8> {
        let (filter, inlined) = (self.take_filter()?, self.reading.shows_inlined());
        let (Opened { replay, status }, contention) = read(self.reading, global, &filter, true)?;
        let (locks, _) = report.locks(&contention, &callers(&replay, &contention));
        let mut data = Data::new(replay, Report { inlined, ..browser::plain_report() });
        let shown = if locks.is_empty() {
            log::warn!("no lock was contended");
            Ok(0)
        } else {
            browser::browse(
                Terminal::open()?,
                &mut data,
                vec![Box::new(LockScreen::new(contention, locks))],
                None,
            )
        };
        data.finish();
        Ok(shown?.max(status))
    }

    /// Also tells `reading` what to trace.
    fn take_filter(&mut self) -> Result<LockFilter> {
        let records = self.reading.records(true);
        ensure!(
            records || self.what == What::default(),
            "--idle, --wait-in, --user-only and --kernel-only act while tracing: give them to `prof lock record`"
        );
        let cgroups = if records { Vec::new() } else { take(&mut self.reading.sampling.targeting.cgroup) };
        let cgroups = cgroups.iter().map(|name| printable_path(name).into_owned()).collect();
        self.reading.tracing = Some(take(&mut self.what).tracing());
        Ok(LockFilter {
            kinds: take(&mut self.type_filter),
            locks: take(&mut self.lock_filter),
            functions: take(&mut self.callstack_filter),
            cgroups,
        })
    }
}

fn read(
    reading: Reading,
    global: &Global,
    filter: &LockFilter,
    inlined: bool,
) -> Result<(Opened, Contention)> {
    let detail = Detail { inlined: inlined && reading.shows_inlined(), ..Detail::default() };
    let records = reading.records(true);
    reading.refuse_server("single locks, only the stacks that `prof flamegraph -e lock-wait` draws")?;
    let mut opened = reading.open(global, records, detail, true)?;
    let mut contention = opened.replay.contention()?;
    contention.retain(filter, &opened.replay.symbolizer.names);
    Ok((opened, contention))
}

fn callers<'a>(replay: &'a Replay, contention: &'a Contention) -> Callers<'a> {
    Callers { names: &replay.symbolizer.names, machine: &replay.machine, stacks: &contention.stacks }
}

fn show(
    reading: Reading,
    global: &Global,
    filter: LockFilter,
    inlined: bool,
    output: Option<PathBuf>,
    write: impl FnOnce(&Contention, &Callers, &[Site], &mut dyn Write) -> io::Result<()>,
) -> Result<u8> {
    let records = reading.records(true);
    let create = |path: PathBuf| {
        reading.check_output(&path, records)?;
        open_log(Some(&path), false)
    };
    let file = output.map(create).transpose()?;
    let (Opened { replay, status }, contention) = read(reading, global, &filter, inlined)?;
    let callers = callers(&replay, &contention);
    let write = |out: &mut dyn Write| {
        Ok(write(&contention, &callers, replay.stacks.sites(), out).and_then(|()| out.flush())?)
    };
    match file {
        Some(file) => write(&mut io::BufWriter::new(file))?,
        None => print(write)?,
    }
    replay.finish();
    Ok(status)
}
