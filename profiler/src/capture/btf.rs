//! Finds the offsets of a few kernel fields in BTF, since Rust has no CO-RE.
//!
//! The libraries decode all of the kernel's 100,000 types, which takes longer than a short recording.

use anyhow::{Context, Result};
use profiler_common::maps::KernelOffsets;

use super::sysfs::Sysfs;
use crate::cpu::native;
use crate::cursor::Cursor;
use crate::perfdata::attr::Attr;

const MAGIC: u16 = 0xeb9f;
const STRUCT: u32 = 4;
const UNION: u32 = 5;

pub fn kernel_offsets() -> Result<KernelOffsets> {
    let file =
        Sysfs::get().open("kernel/btf/vmlinux").context("this kernel has no BTF (CONFIG_DEBUG_INFO_BTF)")?;
    // SAFETY: the kernel's BTF never changes. Linux 6.16 and later let it be mapped.
    let bytes = match unsafe { memmap2::MmapOptions::new().map_copy_read_only(&file) } {
        Ok(mapped) => bytes::Bytes::from_owner(mapped),
        Err(_) => Sysfs::get().read("kernel/btf/vmlinux")?.into(),
    };
    let btf = Btf::parse(&bytes).context("the kernel's BTF is damaged")?;
    let offset = |structure: &str, path: &str| {
        btf.offset(structure, path)
            .with_context(|| format!("the kernel's struct {structure} has no field {path}"))
    };
    Ok(KernelOffsets {
        task_mm: offset("task_struct", "mm")?,
        task_group_leader: offset("task_struct", "group_leader")?,
        task_start_time: offset("task_struct", "start_time")?,
        task_self_exec_id: offset("task_struct", "self_exec_id")?,
        task_thread_pid: offset("task_struct", "thread_pid")?,
        task_thread_pointer: offset("task_struct", native::THREAD_POINTER_FIELD)?,
        mm_start_code: offset("mm_struct", "start_code")?,
        mm_start_stack: offset("mm_struct", "start_stack")?,
        pid_level: offset("pid", "level")?,
        pid_numbers: offset("pid", "numbers")?,
        task_pid: offset("task_struct", "pid")?,
        task_flags: offset("task_struct", "flags")?,
        task_status: native::COMPAT_STATUS_FIELD.map_or(Ok(0), |path| offset("task_struct", path))?,
        task_stack: offset("task_struct", "stack")?,
        task_sighand: offset("task_struct", "sighand")?,
        mm_mmap_lock: offset("mm_struct", "mmap_lock")?,
        sighand_siglock: offset("sighand_struct", "siglock")?,
        // With PREEMPT_RT, these two are made of the third, and contend as that.
        mutex_owner: btf.offset("mutex", "owner").unwrap_or(0),
        rwsem_owner: btf.offset("rw_semaphore", "owner").unwrap_or(0),
        rt_mutex_owner: offset("rt_mutex_base", "owner")?,
        task_files: offset("task_struct", "files")?,
        files_table: offset("files_struct", "fdt")?,
        table_files: offset("fdtable", "fd")?,
        file_inode: offset("file", "f_inode")?,
        inode_number: offset("inode", "i_ino")?,
        rq_lock: offset("rq", "__lock")?,
        // Only with CONFIG_FAIR_GROUP_SCHED; without it, these locks go by their addresses.
        rq_itself: btf.offset("rq", "cfs").unwrap_or(0) + btf.offset("cfs_rq", "rq").unwrap_or(0),
        event_sig_data: offset("perf_event", "attr")? + std::mem::offset_of!(Attr, sig_data) as u32,
    })
}

struct Btf<'a> {
    /// Structures and unions, with their ids, in order.
    records: Vec<(u32, Record<'a>)>,
    strings: &'a [u8],
}

#[derive(Clone, Copy)]
struct Record<'a> {
    name: u32,
    /// Three numbers each: name, type, and offset in bits.
    members: &'a [u8],
}

impl<'a> Btf<'a> {
    fn parse(bytes: &'a [u8]) -> Option<Self> {
        let mut header = Cursor::new(bytes, false);
        let (_, _version_and_flags) = (header.u16().filter(|&magic| magic == MAGIC)?, header.u16()?);
        let body = bytes.get(header.u32()? as usize..)?;
        let mut part = || body.get(header.u32()? as usize..)?.get(..header.u32()? as usize);
        let (mut types, strings) = (Cursor::new(part()?, false), part()?);
        let mut records = Vec::new();
        for id in 1.. {
            let (Some(name), Some(info), Some(_size)) = (types.u32(), types.u32(), types.u32()) else {
                break;
            };
            let (kind, count) = (info >> 24 & 0x1f, (info & 0xff_ffff) as usize);
            let members = types.bytes(match kind {
                1 | 14 | 17 => 4,
                3 => 12,
                STRUCT | UNION | 15 | 19 => 12 * count,
                6 | 13 => 8 * count,
                2 | 7..=12 | 16 | 18 => 0,
                // Kinds from after this was written come after the ones that are needed.
                _ => break,
            })?;
            if matches!(kind, STRUCT | UNION) {
                records.push((id, Record { name, members }));
            }
        }
        Some(Self { records, strings })
    }

    fn is_named(&self, offset: u32, name: &str) -> bool {
        let rest = self.strings.get(offset as usize..).and_then(|text| text.strip_prefix(name.as_bytes()));
        rest.is_some_and(|rest| rest.first() == Some(&0))
    }

    fn by_id(&self, id: u32) -> Option<Record<'a>> {
        self.records.binary_search_by_key(&id, |&(id, _)| id).ok().map(|index| self.records[index].1)
    }

    /// In bytes, of a path such as `thread.fsbase`.
    fn offset(&self, structure: &str, path: &str) -> Option<u32> {
        let mut record = self
            .records
            .iter()
            .map(|&(_, record)| record)
            .find(|record| self.is_named(record.name, structure));
        path.split('.').try_fold(0, |sum, field| {
            let (offset, id) = self.member(record?, field)?;
            record = self.by_id(id);
            Some(sum + offset)
        })
    }

    /// The offset and type of a field, which may lie in a nameless member.
    fn member(&self, record: Record, field: &str) -> Option<(u32, u32)> {
        record.members.chunks_exact(12).find_map(|member| {
            let [name, id, bits]: [u32; 3] = bytemuck::pod_read_unaligned(member);
            let offset = (bits & 0xff_ffff) / 8;
            match name {
                0 => self.member(self.by_id(id)?, field).map(|(inner, id)| (offset + inner, id)),
                _ => self.is_named(name, field).then_some((offset, id)),
            }
        })
    }
}
