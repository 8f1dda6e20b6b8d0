//! The agent's own figures, and a server that gives them to Prometheus.

use std::fmt::{Display, Write as _};
use std::io::{self, Read, Write};
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use anyhow::{Context, Result};

use super::shelf::ShelfFigures;
use crate::fleet::{Counters, Uploads};
use crate::record::{Account, own_cpu_time};

/// For a whole request. Clients are served in turn, so a slow one must not hold up the next for long.
const PATIENCE: Duration = Duration::from_secs(2);
const MAX_REQUEST_BYTES: usize = 8 << 10;
/// After each, so that no client can make the agent busy.
const PAUSE: Duration = Duration::from_millis(20);

#[derive(Clone, Default)]
pub struct Figures {
    pub account: Account,
    pub unwritten_samples: u64,
    pub write_failures: u64,
    pub shelf: ShelfFigures,
    pub bpf_time: Duration,
    /// In nanoseconds.
    pub period: u64,
    pub memory: u64,
    pub evictions: u64,
    pub uploads: Uploads,
}

#[derive(Clone, Default)]
pub struct Metrics(Arc<Mutex<Figures>>);

/// In Prometheus's text format.
#[derive(Default)]
struct Exposition(String);

impl Exposition {
    /// A name that ends in `_total` is a counter's. Each value comes after its labels, in braces.
    fn family<L: Display, V: Display>(
        &mut self,
        name: &str,
        help: &str,
        values: impl IntoIterator<Item = (L, V)>,
    ) {
        let kind = if name.ends_with("_total") { "counter" } else { "gauge" };
        // A `String` takes any text.
        let _ = writeln!(self.0, "# HELP prof_{name} {help}\n# TYPE prof_{name} {kind}");
        values.into_iter().for_each(|(labels, value)| _ = writeln!(self.0, "prof_{name}{labels} {value}"));
    }

    fn one(&mut self, name: &str, help: &str, value: impl Display) {
        self.family(name, help, [("", value)]);
    }
}

impl Figures {
    fn text(&self) -> String {
        let (mut out, Self { account: Account { quality, unwound, .. }, shelf, .. }) =
            (Exposition::default(), self);
        let (whole, all) = quality.whole_and_unwound();
        let cpu = [(r#"{part="process"}"#, own_cpu_time()), (r#"{part="bpf"}"#, self.bpf_time)];
        out.family(
            "cpu_seconds_total",
            "CPU time of the agent.",
            cpu.map(|(part, time)| (part, time.as_secs_f64())),
        );
        out.one("memory_bytes", "Resident memory, with the BPF maps.", self.memory);
        out.one(
            "evictions_total",
            "Files whose symbols and tables were dropped for the memory budget.",
            self.evictions,
        );
        out.one(
            "sampling_hertz",
            "The current rate on each CPU.",
            format!("{:.2}", 1e9 / self.period.max(1) as f64),
        );
        out.one("samples_total", "Samples taken.", quality.samples);
        let lost =
            [(r#"{cause="ring"}"#, quality.lost_samples()), (r#"{cause="disk"}"#, self.unwritten_samples)];
        out.family("lost_samples_total", "Samples for which there was no room.", lost);
        out.one("lost_side_band_total", "Lost records about threads and mappings.", quality.lost_side_band);
        out.family(
            "stacks_total",
            "User stacks.",
            [(r#"{end="whole"}"#, whole), (r#"{end="cut"}"#, all - whole)],
        );
        out.one(
            "whole_stacks_ratio",
            "The share of whole stacks since the start.",
            whole as f64 / all as f64,
        );
        let places = [(r#"{place="kernel"}"#, unwound[0]), (r#"{place="user"}"#, unwound[1])];
        out.family("unwound_stacks_total", "Where stacks were unwound.", places);
        out.one("recordings", "Finished recordings in the folder.", shelf.recordings);
        out.one("recordings_bytes", "Their size.", shelf.bytes);
        let fates = [
            (r#"{what="written"}"#, shelf.written),
            (r#"{what="failed"}"#, self.write_failures),
            (r#"{what="recovered"}"#, shelf.recovered),
            (r#"{what="removed"}"#, shelf.removed),
        ];
        out.family("recording_events_total", "What has happened to recordings.", fates);
        let servers = self.uploads.counters();
        let mut by_server = |name, help, value: fn(&Counters) -> u64| {
            let values = servers
                .iter()
                .map(|(server, counters)| (format!(r#"{{server="{server}"}}"#), value(counters)));
            out.family(name, help, values);
        };
        by_server("uploads_waiting", "Recordings that a server has yet to get.", |of| of.waiting);
        by_server("uploads_total", "Recordings that it has taken.", |of| of.sent);
        by_server("upload_failures_total", "Attempts that failed, and are made again.", |of| of.failures);
        by_server(
            "uploads_refused_total",
            "Recordings that it refused for good, or that could not be read.",
            |of| of.refused,
        );
        by_server("uploads_deleted_unsent_total", "Recordings that were removed before it had them.", |of| {
            of.deleted_unsent
        });
        out.0
    }
}

impl Metrics {
    pub fn update(&self, change: impl FnOnce(&mut Figures)) {
        change(&mut self.0.lock().expect("nothing panics with the lock"));
    }

    /// Until the process ends. Gives the address, whose port the kernel may have chosen.
    pub fn serve(&self, address: SocketAddr) -> Result<SocketAddr> {
        let listener =
            TcpListener::bind(address).with_context(|| format!("cannot listen on {address} (--metrics)"))?;
        let (address, metrics) = (listener.local_addr()?, self.clone());
        std::thread::Builder::new().name("metrics".to_owned()).spawn(move || {
            for client in listener.incoming() {
                if let Err(error) = client.and_then(|client| metrics.answer(client)) {
                    log::debug!("a request for metrics failed: {error}");
                }
                std::thread::sleep(PAUSE);
            }
        })?;
        Ok(address)
    }

    fn answer(&self, mut client: TcpStream) -> io::Result<()> {
        let (mut request, mut length, deadline) = ([0; MAX_REQUEST_BYTES], 0, Instant::now() + PATIENCE);
        while memchr::memmem::find(&request[..length], b"\r\n\r\n").is_none() {
            // No time left is an error too.
            client.set_read_timeout(Some(deadline.saturating_duration_since(Instant::now())))?;
            match client.read(&mut request[length..])? {
                0 => return Err(io::ErrorKind::UnexpectedEof.into()),
                more => length += more,
            }
        }
        let (mut status, mut body) = ("404 Not Found", "There is only GET /metrics\n".to_owned());
        if request.starts_with(b"GET /metrics ") || request.starts_with(b"GET /metrics?") {
            self.update(|figures| (status, body) = ("200 OK", figures.text()));
        }
        let head = "Content-Type: text/plain; version=0.0.4\r\nConnection: close";
        client.set_write_timeout(Some(PATIENCE))?;
        client.write_all(
            format!("HTTP/1.1 {status}\r\n{head}\r\nContent-Length: {}\r\n\r\n{body}", body.len()).as_bytes(),
        )
    }
}
