//! The flags that name servers: for the agent to send to, and for the viewing commands to read from.

use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};
use clap::Args;

use crate::fleet::clickhouse::{self, ClickHouse};
use crate::fleet::pyroscope::Pyroscope;
use crate::fleet::{Access, Destination};
use crate::replay::{Filter, Options, Replay};
use crate::symbols::Detail;

#[derive(Args)]
pub struct Credentials {
    /// A file with ClickHouse's password [default: $PROF_CLICKHOUSE_PASSWORD]
    #[arg(long, value_name = "FILE")]
    clickhouse_password_file: Option<PathBuf>,
    /// Trust only servers that these certificates (PEM) vouch for [default: $PROF_CA_FILE, or the public authorities]
    #[arg(long, value_name = "FILE")]
    ca_file: Option<PathBuf>,
}

// The addresses are plain strings, since clap would quote one that it refused, with any password in it.
#[derive(Args)]
pub struct Sending {
    /// Also store the samples in ClickHouse: https://[USER@]HOST:8443[/?database=NAME]
    #[arg(long, value_name = "URL")]
    clickhouse: Option<String>,
    /// Print the statements that make ClickHouse's tables, and exit
    #[arg(long)]
    pub clickhouse_schema: bool,
    /// Also push the samples to Pyroscope: https://[USER@]HOST:4040[/?tenant=NAME]
    #[arg(long, value_name = "URL")]
    pyroscope: Option<String>,
    /// A file with Pyroscope's password or, without a user, its bearer token [default: $PROF_PYROSCOPE_PASSWORD]
    #[arg(long, value_name = "FILE")]
    pyroscope_password_file: Option<PathBuf>,
    #[command(flatten)]
    credentials: Credentials,
}

/// The address, if this `-i` is one.
pub fn as_url(input: &Path) -> Option<&str> {
    let is_scheme = |scheme: &str| scheme.bytes().all(|byte| byte.is_ascii_alphabetic());
    input.to_str().filter(|text| text.split_once("://").is_some_and(|(scheme, _)| is_scheme(scheme)))
}

impl Credentials {
    fn access<'a>(&'a self, url: &'a str) -> Access<'a> {
        Access {
            url,
            password_file: self.clickhouse_password_file.as_deref(),
            ca_file: self.ca_file.as_deref(),
        }
    }

    pub fn check_unused(&self) -> Result<()> {
        ensure!(
            self.clickhouse_password_file.is_none() && self.ca_file.is_none(),
            "--clickhouse-password-file and --ca-file are for a server: give its URL with -i"
        );
        Ok(())
    }

    /// Plays what the server has summed.
    pub fn replay(&self, url: &str, options: Options) -> Result<Replay> {
        let Filter { pids, tids, cpus, times, slice } = &options.filter;
        ensure!(
            pids.is_empty() && tids.is_empty() && cpus.is_empty() && times.is_none(),
            "ClickHouse has sums, without pids, CPUs or exact times: choose with --since, --until and --where"
        );
        ensure!(
            !options.detail.mangled && !options.detail.native,
            "ClickHouse has frames only as they are shown: leave out --no-demangle and --no-python"
        );
        ensure!(
            options.kernel_files.is_empty(),
            "ClickHouse has names, and no addresses: leave out -k and --kallsyms"
        );
        let input = clickhouse::read(self.access(url), slice)?;
        Replay::start(input, Options { filter: Filter::default(), detail: Detail::ONLY_EMBEDDED, ..options })
    }
}

impl Sending {
    pub fn destinations(&self) -> Result<Vec<Box<dyn Destination>>> {
        let Self { clickhouse, pyroscope, pyroscope_password_file, credentials, .. } = self;
        ensure!(
            clickhouse.is_some() || credentials.clickhouse_password_file.is_none(),
            "--clickhouse-password-file needs --clickhouse"
        );
        ensure!(
            pyroscope.is_some() || pyroscope_password_file.is_none(),
            "--pyroscope-password-file needs --pyroscope"
        );
        let mut all = Vec::<Box<dyn Destination>>::new();
        if let Some(url) = clickhouse {
            all.push(Box::new(ClickHouse::new(credentials.access(url))?));
        }
        if let Some(url) = pyroscope {
            let password_file = pyroscope_password_file.as_deref();
            all.push(Box::new(Pyroscope::new(Access { password_file, ..credentials.access(url) })?));
        }
        ensure!(
            !all.is_empty() || credentials.ca_file.is_none(),
            "--ca-file needs --clickhouse or --pyroscope"
        );
        Ok(all)
    }
}
