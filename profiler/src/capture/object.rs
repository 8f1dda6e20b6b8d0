//! Gets programs and maps out of the loaded BPF object.

use anyhow::{Context, Result, bail};
use aya::Ebpf;
use aya::maps::{Map, MapData};
use aya::programs::{Program, ProgramError};

pub(super) fn with_verifier_log(error: ProgramError) -> anyhow::Error {
    match error {
        ProgramError::LoadError { io_error, verifier_log } => {
            log::debug!("{verifier_log}");
            anyhow::Error::new(io_error).context("the kernel refuses prof's BPF program (-vv shows why)")
        }
        other => other.into(),
    }
}

pub(super) fn program<'a, P>(object: &'a mut Ebpf, name: &str) -> Result<&'a mut P>
where
    &'a mut P: TryFrom<&'a mut Program, Error = ProgramError>,
{
    Ok(object
        .program_mut(name)
        .with_context(|| format!("the BPF object has no program {name}"))?
        .try_into()?)
}

pub(super) fn take_map(object: &mut Ebpf, name: &str) -> Result<Map> {
    object.take_map(name).with_context(|| format!("the BPF object has no map {name}"))
}

pub(super) fn take_data(object: &mut Ebpf, name: &str) -> Result<MapData> {
    let (Map::Array(data) | Map::ArrayOfMaps(data)) = take_map(object, name)? else {
        bail!("{name} is no array")
    };
    Ok(data)
}
