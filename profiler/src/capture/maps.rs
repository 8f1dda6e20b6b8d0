//! What aya lacks for maps that are made after loading: creating, nesting and mapping them.

use std::os::fd::{AsFd, AsRawFd};

use anyhow::Result;
use aya::maps::{ArrayOfMaps, Map, MapData};
use aya_obj::generated::BPF_F_MMAPABLE;
use aya_obj::generated::bpf_map_type::{BPF_MAP_TYPE_ARRAY, BPF_MAP_TYPE_RINGBUF};
use memmap2::{MmapOptions, MmapRaw};
use profiler_common::maps::{CHUNK_LINES, TableLine};

pub fn create_ring(bytes: usize) -> Result<MapData> {
    let definition = aya_obj::Map::new_from_params(BPF_MAP_TYPE_RINGBUF as u32, 0, 0, bytes as u32, 0);
    Ok(MapData::create(definition, "prof_ring", None)?)
}

pub fn create_table_chunk() -> Result<MapData> {
    let (line, lines) = (size_of::<TableLine>() as u32, CHUNK_LINES as u32);
    let definition = aya_obj::Map::new_from_params(BPF_MAP_TYPE_ARRAY as u32, 4, line, lines, BPF_F_MMAPABLE);
    Ok(MapData::create(definition, "prof_tables", None)?)
}

pub fn map_array(array: &MapData, bytes: usize) -> Result<MmapRaw> {
    Ok(MmapOptions::new().len(bytes).map_raw(array.fd().as_fd().as_raw_fd())?)
}

/// Puts maps into an array of maps. Each update waits for an RCU grace period of some 20 ms, which
/// those that wait together share.
pub fn insert_all(outer: &MapData, inner: &[(u32, MapData)]) -> Result<()> {
    let insert = |(index, map): &(u32, MapData)| -> Result<()> {
        let outer = MapData::from_fd(outer.fd().as_fd().try_clone_to_owned()?)?;
        Ok(ArrayOfMaps::<_, MapData>::try_from(Map::ArrayOfMaps(outer))?.set(*index, map, 0)?)
    };
    std::thread::scope(|scope| {
        let updates: Vec<_> = inner.iter().map(|entry| scope.spawn(move || insert(entry))).collect();
        updates.into_iter().try_for_each(|update| update.join().expect("an update does not panic"))
    })
}
