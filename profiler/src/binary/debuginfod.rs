//! Downloads files by build-id from the servers in `DEBUGINFOD_URLS`, into the cache that gdb uses too.

use std::io;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, SystemTime};

use anyhow::{Result, ensure};
use ureq::tls::RootCerts;

use super::{Elf, Root};
use crate::files::{cache_home, check_private, make_private_folder, write_atomically};
use crate::perfdata::file_id::BuildId;
use crate::{https, progress};

const MAX_BYTES: u64 = 16 << 30;
const DEFAULT_ANSWER_SECONDS: u64 = 90;
/// For so long, an empty file in the cache means that no server has it.
const MISS_LIFETIME: Duration = Duration::from_secs(600);

#[derive(Clone, Copy)]
pub enum Artifact {
    DebugInfo,
    Executable,
}

struct Server {
    url: String,
    /// A server that fails is not asked again, so that it costs one wait and one message.
    failed: AtomicBool,
}

pub struct Debuginfod {
    servers: Vec<Server>,
    cache: PathBuf,
    agent: ureq::Agent,
}

impl Debuginfod {
    pub fn from_environment() -> Option<Self> {
        let urls = std::env::var("DEBUGINFOD_URLS").ok().filter(|urls| !urls.trim().is_empty())?;
        let servers = urls
            .split_whitespace()
            .map(|url| Server { url: url.trim_end_matches('/').to_owned(), failed: false.into() });
        let cache = std::env::var_os("DEBUGINFOD_CACHE_PATH").map(PathBuf::from);
        let seconds = std::env::var("DEBUGINFOD_TIMEOUT").ok().and_then(|seconds| seconds.parse().ok());
        let answer =
            Duration::from_secs(seconds.map_or(DEFAULT_ANSWER_SECONDS, |seconds: u32| seconds.into()));
        let config = https::client(RootCerts::WebPki)
            .timeout_recv_response(Some(answer))
            .timeout_recv_body(Some(answer.saturating_mul(10)));
        let cache = cache.or_else(|| Some(cache_home()?.join("debuginfod_client")))?;
        check_private(&cache).inspect_err(|error| log::warn!("debuginfod is not used: {error}")).ok()?;
        Some(Self { servers: servers.collect(), cache, agent: config.build().into() })
    }

    pub fn fetch(&self, id: BuildId, artifact: Artifact) -> Option<Elf> {
        let name = match artifact {
            Artifact::DebugInfo => "debuginfo",
            Artifact::Executable => "executable",
        };
        let path = self.cache.join(id.to_string()).join(name);
        let open = || Elf::open(&Root::Own, &path).ok().filter(|elf| elf.has_build_id(id));
        if let Some(elf) = open() {
            return Some(elf);
        }
        if is_recent_miss(&path) {
            return None;
        }
        for server in self.servers.iter().filter(|server| !server.failed.load(Ordering::Relaxed)) {
            match self.download(&format!("{}/buildid/{id}/{name}", server.url), &path).map(|()| open()) {
                Ok(Some(elf)) => return Some(elf),
                Ok(None) => {}
                Err(error) if !server.failed.swap(true, Ordering::Relaxed) => {
                    // The address may hold a password.
                    log::warn!(
                        "debuginfod at {} failed: {error:#}",
                        server.url.rsplit('@').next().unwrap_or_default()
                    );
                }
                Err(_) => {}
            }
        }
        None
    }

    /// Leaves an empty file if the server does not have it.
    fn download(&self, url: &str, path: &Path) -> Result<()> {
        make_private_folder(path.parent().unwrap_or(&self.cache))?;
        let response = self.agent.get(url).call()?;
        if response.status() == 404 {
            return Ok(write_atomically(path, |_| Ok(()))?);
        }
        ensure!(response.status().is_success(), "it answered {}", response.status());
        let bar = progress::bytes("downloading debug data", response.body().content_length());
        Ok(write_atomically(path, |file| {
            io::copy(
                &mut bar.wrap_read(response.into_body().into_with_config().limit(MAX_BYTES).reader()),
                file,
            )
            .map(drop)
        })?)
    }
}

fn is_recent_miss(path: &Path) -> bool {
    let age = |modified| SystemTime::now().duration_since(modified).unwrap_or_default();
    path.metadata()
        .is_ok_and(|about| about.len() == 0 && about.modified().is_ok_and(|time| age(time) < MISS_LIFETIME))
}
