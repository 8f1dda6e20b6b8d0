//! `prof buildid-cache`

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use clap::{ArgGroup, Args};

use super::global::{Global, print};
use crate::binary::{Elf, Locator, Root, archive, build_id_cache};
use crate::text::printable_path;

#[derive(Args)]
#[command(after_help = "Example:\n  prof buildid-cache --add ./app")]
#[command(group(ArgGroup::new("action").required(true).multiple(true)))]
pub struct BuildIdCache {
    /// Keep these files, with their debug files
    #[arg(short, long, group = "action", value_delimiter = ',', value_name = "FILES")]
    add: Vec<PathBuf>,
    /// Remove the builds that these files are now
    #[arg(short, long, group = "action", value_delimiter = ',', value_name = "FILES")]
    remove: Vec<PathBuf>,
    /// Remove all builds that were ever at these paths
    #[arg(short, long, group = "action", value_delimiter = ',', value_name = "FILES")]
    purge: Vec<PathBuf>,
    /// Remove all builds
    #[arg(short = 'P', long, group = "action")]
    purge_all: bool,
    /// List the builds
    #[arg(short, long, group = "action")]
    list: bool,
}

type Cache = build_id_cache::BuildIdCache;
type Action = fn(&Cache, &Path) -> Result<()>;

impl BuildIdCache {
    pub fn run(self, global: &Global) -> Result<u8> {
        let cache = global.needed_cache()?;
        let mut status = 0;
        let actions: [(&str, &[PathBuf], Action); 3] =
            [("add", &self.add, add), ("remove", &self.remove, remove), ("purge", &self.purge, purge)];
        for (verb, paths, action) in actions {
            for path in paths {
                if let Err(error) =
                    action(&cache, &path.canonicalize().or_else(|_| std::path::absolute(path))?)
                {
                    log::error!("cannot {verb} {}: {error:#}", printable_path(path));
                    status = 1;
                }
            }
        }
        if self.purge_all {
            cache.list().into_iter().try_for_each(|(_, id)| cache.remove(id).map(drop))?;
        }
        let listed = if self.list { cache.list() } else { Vec::new() };
        print(|out| {
            Ok(listed
                .iter()
                .try_for_each(|(path, id)| writeln!(out, "{id} {}", printable_path(path)))
                .map(|()| status)?)
        })
    }
}

fn add(cache: &Cache, path: &Path) -> Result<()> {
    archive::add_with_debug_data(cache, path, &Elf::open(&Root::Own, path)?, &Locator::default()).map(drop)
}

fn remove(cache: &Cache, path: &Path) -> Result<()> {
    ensure!(
        cache.remove(Elf::open(&Root::Own, path)?.build_id.context("it has no build-id")?)?,
        "it is not in the cache"
    );
    Ok(())
}

fn purge(cache: &Cache, path: &Path) -> Result<()> {
    let builds: Vec<_> = cache.list().into_iter().filter(|(kept, _)| kept == path).collect();
    ensure!(!builds.is_empty(), "it is not in the cache");
    Ok(builds.into_iter().try_for_each(|(_, id)| cache.remove(id).map(drop))?)
}
