//! Pushes batches to Pyroscope's `push.v1` service: a pprof profile for each event and set of labels.

use std::collections::BTreeMap;
use std::fmt;
use std::time::Duration;

use anyhow::{Result, ensure};
use foldhash::fast::RandomState;
use indexmap::IndexMap;
use prost::Message;

use super::batch::Batch;
use super::content_id;
use super::server::{Access, Kind, Refusal, Request, Server, gzip};
use super::uploader::{Delivery, Destination, PATIENCE};
use crate::analysis::Weight;
use crate::analysis::paths::PathId;
use crate::export::pprof::{self, Heading};
use crate::labels::{Labels, own};
use crate::perfdata::payload::OFF_CPU_EVENT;
use crate::text::identifier;

const KIND: Kind = Kind {
    name: "Pyroscope",
    example: "https://[USER@]HOST:4040[/?tenant=NAME]",
    parameters: &["tenant"],
    default_user: None,
};
/// Unpacked. By default, Pyroscope takes a burst of 2 MB, and 16,000 stacks in a profile.
const FULL_REQUEST_BYTES: usize = 768 << 10;
const MAX_STACKS: usize = 16_000;
const MAX_LABEL_BYTES: usize = 2048;
const MAX_ANSWER_BYTES: u64 = 1 << 20;

#[derive(Message)]
struct PushRequest {
    #[prost(message, repeated, tag = "1")]
    series: Vec<Series>,
}

#[derive(Message)]
struct Series {
    #[prost(message, repeated, tag = "1")]
    labels: Vec<Label>,
    #[prost(message, repeated, tag = "2")]
    samples: Vec<RawProfile>,
}

#[derive(Clone, Message)]
struct Label {
    #[prost(string, tag = "1")]
    name: String,
    #[prost(string, tag = "2")]
    value: String,
}

#[derive(Message)]
struct RawProfile {
    #[prost(bytes = "vec", tag = "1")]
    gzip: Vec<u8>,
    /// A UUID.
    #[prost(string, tag = "2")]
    id: String,
}

pub struct Pyroscope {
    server: Server,
    /// A batch, and its requests that are still to be made. Pyroscope may count one twice that it gets twice.
    unsent: Option<(u64, Vec<Vec<u8>>)>,
    refusal: Option<anyhow::Error>,
}

impl Pyroscope {
    pub fn new(access: Access) -> Result<Self> {
        let server = Server::new(&KIND, access, PATIENCE)?;
        let is_valid =
            |tenant: &str| !tenant.is_empty() && tenant.bytes().all(|byte| byte.is_ascii_graphic());
        ensure!(
            server.parameter("tenant").is_none_or(is_valid),
            "Pyroscope's tenant must be a word in ASCII"
        );
        Ok(Self { server, unsent: None, refusal: None })
    }
}

impl fmt::Display for Pyroscope {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        self.server.fmt(f)
    }
}

impl Destination for Pyroscope {
    fn name(&self) -> &'static str {
        KIND.name
    }

    fn send(&mut self, batch: &Batch) -> Result<Delivery> {
        if self.unsent.take_if(|(id, _)| *id != batch.id).is_some() {
            self.refusal = None;
        }
        let (_, requests) = self.unsent.get_or_insert_with(|| (batch.id, requests(batch)));
        let mut headers = vec![("Content-Type", "application/proto"), ("Connect-Protocol-Version", "1")];
        headers.extend(self.server.parameter("tenant").map(|tenant| ("X-Scope-OrgID", tenant)));
        while let Some(body) = requests.last() {
            let request =
                Request { path: "push.v1.PusherService/Push", headers: &headers, body, ..Request::default() };
            match self.server.post(request, MAX_ANSWER_BYTES) {
                // Such as a profile from before its window. A proxy's 400 is no verdict on the profile.
                Err(error)
                    if error.downcast_ref().is_some_and(|refusal: &Refusal| {
                        refusal.status == 400 && refusal.text.contains("invalid_argument")
                    }) =>
                {
                    self.refusal = Some(error)
                }
                answer => _ = answer?,
            }
            requests.pop();
        }
        self.unsent = None;
        Ok(self.refusal.take().map_or(Delivery::Done, Delivery::Refused))
    }
}

/// The same batch always gives the same bytes.
fn requests(batch: &Batch) -> Vec<Vec<u8>> {
    let mut all = BTreeMap::<_, IndexMap<PathId, Weight, RandomState>>::new();
    for (group, stacks) in &batch.groups {
        let sums = all.entry((group.event, &group.labels)).or_default();
        stacks.iter().for_each(|(stack, &weight)| *sums.entry(stack.path).or_default() += weight);
    }
    let (mut requests, mut room) = (Vec::<PushRequest>::new(), 0usize);
    for ((event, labels), sums) in all {
        let event = &batch.profile.series[event];
        let (name, kind) = profile_type(event.plain_event());
        let labels = series_labels(name, labels);
        let mut profiles = Vec::new();
        encode(batch, &kind, event.is_time, &Vec::from_iter(sums), &mut profiles);
        for profile in profiles {
            room = room.checked_sub(profile.len()).unwrap_or_else(|| {
                requests.push(PushRequest::default());
                FULL_REQUEST_BYTES.saturating_sub(profile.len())
            });
            let series = &mut requests.last_mut().expect("there is no room before the first").series;
            let mut new = Series {
                labels: labels.clone(),
                samples: vec![RawProfile { gzip: gzip(&profile), id: String::new() }],
            };
            new.samples[0].id = uuid(batch.id, content_id(&new.encode_to_vec()));
            series.push(new);
        }
    }
    requests.iter().map(Message::encode_to_vec).collect()
}

/// Adds one profile, or several if it would be too large.
fn encode(batch: &Batch, event: &str, is_time: bool, sums: &[(PathId, Weight)], profiles: &mut Vec<Vec<u8>>) {
    let mut total = Weight::default();
    sums.iter().for_each(|&(_, weight)| total += weight);
    // Pyroscope may drop a profile that has the labels and the millisecond of another.
    let start = batch.start + Duration::from_millis(profiles.len() as u64);
    let heading =
        Heading { event, is_time, start, duration: batch.duration, period: total.period / total.samples };
    let profile = (sums.len() <= MAX_STACKS).then(|| pprof::encode_sums(&batch.profile, sums, heading));
    match profile.filter(|profile| profile.len() <= FULL_REQUEST_BYTES || sums.len() == 1) {
        Some(profile) => profiles.push(profile),
        None => {
            sums.chunks(sums.len().div_ceil(2)).for_each(|half| encode(batch, event, is_time, half, profiles))
        }
    }
}

/// The name of the series, and the type of its samples. The first two are what Grafana's own agent sends.
fn profile_type(event: &str) -> (String, String) {
    match event {
        "cpu-clock" | "task-clock" => ("process_cpu".to_owned(), "cpu".to_owned()),
        OFF_CPU_EVENT => ("offcpu".to_owned(), "offcpu".to_owned()),
        _ => (identifier(event), identifier(event)),
    }
}

fn series_labels(name: String, labels: &Labels) -> Vec<Label> {
    let cut = |value: &str| value[..value.floor_char_boundary(MAX_LABEL_BYTES)].to_owned();
    let mut all: BTreeMap<_, _> = labels.iter().map(|(name, value)| (name.clone(), cut(value))).collect();
    // The unit of a container or a login is a scope, whose name changes each time.
    let service = all.get(own::UNIT).and_then(|unit| unit.strip_suffix(".service"));
    let service = service.or(all.get(own::EXE).map(String::as_str)).unwrap_or("kernel").to_owned();
    all.entry("service_name".to_owned()).or_insert(service);
    all.insert("__name__".to_owned(), name);
    all.into_iter().map(|(name, value)| Label { name, value }).collect()
}

/// Of version 8, whose bits are its maker's to choose.
fn uuid(high: u64, low: u64) -> String {
    let hex = format!("{:016x}{:016x}", high & !0xf000 | 0x8000, low >> 2 | 1 << 63);
    [0..8, 8..12, 12..16, 16..20, 20..32].map(|part| &hex[part]).join("-")
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;
    use std::io::Read;

    use super::*;
    use crate::analysis::named::{self, FrameKind, NamedFrame, NamedProfile};
    use crate::fleet::batch::{Group, Stack};

    /// Two of pprof's fields.
    #[derive(Message)]
    struct Outline {
        #[prost(bytes = "vec", repeated, tag = "2")]
        samples: Vec<Vec<u8>>,
        #[prost(uint64, tag = "9")]
        time: u64,
    }

    #[test]
    fn a_large_batch_is_split_into_profiles_that_the_server_takes_and_tells_apart() {
        let mut profile = NamedProfile::default();
        profile.series.push(named::Series { event: "cpu-clock".into(), is_time: true, samples: Vec::new() });
        let root = profile.paths.extend(PathId::EMPTY, 0);
        let stack = |number| {
            let name = format!("{number:0width$}", width = if number < 5000 { 500 } else { 1 });
            let frame = profile.add_frame(NamedFrame::marker(&name, FrameKind::User));
            (Stack { path: profile.paths.extend(root, frame), end: 0 }, Weight { period: 5, samples: 1 })
        };
        let group = Group { event: 0, labels: Default::default(), thread: String::new(), time: 0 };
        let groups = [(group, (0..40_000).map(stack).collect())].into();
        let batch = Batch { id: 1, start: Duration::ZERO, duration: Duration::ZERO, profile, groups };

        let (mut stacks, mut times, mut ids) = (0, BTreeSet::new(), BTreeSet::new());
        for request in requests(&batch) {
            let mut unpacked = 0;
            for raw in
                PushRequest::decode(&*request).unwrap().series.into_iter().flat_map(|series| series.samples)
            {
                let mut bytes = Vec::new();
                unpacked += flate2::read::GzDecoder::new(&*raw.gzip).read_to_end(&mut bytes).unwrap();
                let Outline { samples, time } = Outline::decode(&*bytes).unwrap();
                assert!(samples.len() <= MAX_STACKS && times.insert(time / 1_000_000) && ids.insert(raw.id));
                stacks += samples.len();
            }
            assert!(unpacked <= FULL_REQUEST_BYTES);
        }
        assert_eq!(stacks, 40_000);
    }

    #[test]
    fn the_service_is_the_users_or_the_unit_or_the_program() {
        let service = |labels: &[(&str, &str)]| {
            let labels = labels.iter().map(|&(name, value)| (name.to_owned(), value.to_owned())).collect();
            series_labels("x".into(), &labels)
                .into_iter()
                .find(|label| label.name == "service_name")
                .unwrap()
                .value
        };
        assert_eq!(service(&[("service_name", "mine"), ("unit", "db.service")]), "mine");
        assert_eq!(service(&[("exe", "postgres"), ("unit", "db.service")]), "db");
        assert_eq!(service(&[("exe", "postgres"), ("unit", "session-3.scope")]), "postgres");
        assert_eq!(service(&[]), "kernel");
    }
}
