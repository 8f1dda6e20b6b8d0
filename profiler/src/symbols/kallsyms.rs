//! The kernel's own list of symbols. It has no sizes: a symbol ends at the next, or with its owner.

use std::ops::Range;

use bytemuck::pod_collect_to_vec;
use hashbrown::HashMap;

use super::names::Unnamed;
use super::table::{Symbol, SymbolTable, binding};
use crate::capture::kernel;
use crate::cursor::Cursor;
use crate::files::PrivateCache;
use crate::perfdata::extension::NamedRange;

/// How far the last symbol of code with no known end is taken to reach.
const LAST_SYMBOL_BYTES: u64 = 4096;
/// The owner of BPF programs and their trampolines.
const BPF: &[u8] = b"bpf";

/// The letters of each kind of symbol.
const CODE: &[u8] = b"TtWw";
const DATA: &[u8] = b"DdBb";

pub struct Kallsyms(SymbolTable);

pub struct KernelSymbol<'a> {
    pub range: NamedRange<'a>,
    /// A module's name, or `bpf`. `None` for the kernel itself.
    pub owner: Option<&'a [u8]>,
}

impl KernelSymbol<'_> {
    /// Whether the kernel made this code up as it ran.
    pub fn is_generated(&self) -> bool {
        self.owner.is_some_and(|owner| owner == BPF || owner.starts_with(b"__builtin__"))
    }
}

/// Where loaded code ends, which kallsyms does not say.
#[derive(Default)]
struct Extents {
    modules: HashMap<Vec<u8>, Range<u64>>,
    /// The sizes of BPF functions, by address.
    programs: HashMap<u64, u32>,
}

impl Kallsyms {
    /// From a saved copy.
    pub fn parse(text: &[u8]) -> Result<Self, Unnamed> {
        Self::parse_within(text, CODE, &Extents::default())
    }

    /// The running kernel with its modules and BPF programs, as they are now.
    pub fn of_running_kernel() -> Result<Self, Unnamed> {
        let text = kernel::kallsyms().map_err(|_| Unnamed::NoKallsyms)?;
        let modules =
            kernel::modules().into_iter().map(|module| (module.name.into_bytes(), module.addresses));
        Self::parse_within(
            &text,
            CODE,
            &Extents {
                modules: modules.collect(),
                programs: crate::capture::bpf_calls::bpf_function_sizes(),
            },
        )
    }

    /// The static variables instead. There are none without CONFIG_KALLSYMS_ALL.
    pub fn of_running_variables() -> Result<Self, Unnamed> {
        Self::parse_within(&kernel::kallsyms().map_err(|_| Unnamed::NoKallsyms)?, DATA, &Extents::default())
    }

    /// Only the running kernel itself. The kernel takes long to print its symbols, and these stay
    /// the same until it reboots, so they are cached.
    pub fn of_running_core() -> Result<Self, Unnamed> {
        let cache = PrivateCache::open("kallsyms-1").zip(kernel::boot_id());
        let cached = cache.as_ref().and_then(|(cache, boot)| {
            let bytes = cache.load(boot)?;
            let mut cursor = Cursor::new(&bytes, false);
            let size = cursor.u64()?;
            let symbols = pod_collect_to_vec(cursor.bytes(size as usize)?);
            Some(Self(SymbolTable { symbols, strings: vec![bytes.slice_ref(cursor.rest)] }))
        });
        if let Some(cached) = cached.filter(|_| kernel::shows_addresses()) {
            return Ok(cached);
        }
        let mut all = Self::parse(&kernel::kallsyms().map_err(|_| Unnamed::NoKallsyms)?)?;
        all.0.symbols = all.0.symbols.iter().copied().filter(|symbol| all.owner(symbol).is_none()).collect();
        if let Some((cache, boot)) = cache {
            let symbols: &[u8] = bytemuck::cast_slice(&all.0.symbols);
            cache.store(&boot, &[&(symbols.len() as u64).to_ne_bytes(), symbols, &all.0.strings[0]]);
        }
        Ok(all)
    }

    fn parse_within(text: &[u8], kinds: &[u8], extents: &Extents) -> Result<Self, Unnamed> {
        let (mut symbols, mut strings) = (Vec::new(), vec![0]);
        let mut saw_line = false;
        let text = text.strip_prefix("\u{feff}".as_bytes()).unwrap_or(text);
        for (start, kind, name, owner) in text.split(|&byte| byte == b'\n').filter_map(parse_line) {
            saw_line = true;
            // Per-CPU variables and hidden addresses.
            if start < 1 << 30 {
                continue;
            }
            let ends_code = matches!(name, b"_etext" | b"_einittext");
            let binding = match kind {
                _ if is_marker(name) => binding::MARKER,
                b'T' => binding::GLOBAL,
                b'W' | b'w' => binding::WEAK,
                _ => binding::LOCAL,
            };
            // Any other kind only ends the symbol before it.
            let mut symbol = Symbol { start, end: start, name: 0, strings: 0, binding, has_size: 0 };
            if kinds.contains(&kind) && !ends_code {
                symbol.end = extents.end_of(start, owner);
                symbol.name = strings.len() as u32;
                strings.extend_from_slice(name);
                owner.iter().for_each(|owner| strings.extend([b"@", *owner].concat()));
                strings.push(0);
            }
            symbols.push(symbol);
        }
        if symbols.is_empty() {
            return Err(if saw_line { Unnamed::KernelAddressesHidden } else { Unnamed::NoKallsyms });
        }
        let mut kallsyms = Self(SymbolTable::new(symbols, vec![strings.into()]));
        kallsyms.end_last_symbols(extents);
        Ok(kallsyms)
    }

    /// The last symbol of an owner must not reach all the way to the first of the next.
    fn end_last_symbols(&mut self, extents: &Extents) {
        for index in 0..self.0.symbols.len() {
            let symbol = self.0.symbols[index];
            if symbol.end - symbol.start <= LAST_SYMBOL_BYTES {
                continue;
            }
            let owner = self.owner(&symbol);
            let next = self.0.symbols[index..].iter().find(|next| next.start > symbol.start);
            let is_last =
                next.is_none_or(|next| owner == Some(BPF) || (next.name != 0 && self.owner(next) != owner));
            if is_last && extents.end_of(symbol.start, owner) == u64::MAX {
                self.0.symbols[index].end = symbol.start.saturating_add(LAST_SYMBOL_BYTES);
            }
        }
    }

    fn owner(&self, symbol: &Symbol) -> Option<&[u8]> {
        self.0.versioned_name(symbol).get(self.0.name(symbol).len() + 1..)
    }

    fn describe(&self, symbol: &Symbol) -> KernelSymbol<'_> {
        KernelSymbol { range: self.0.range(symbol), owner: self.owner(symbol) }
    }

    pub fn find(&self, address: u64) -> Option<KernelSymbol<'_>> {
        self.0.find(address).map(|symbol| self.describe(symbol))
    }

    pub fn by_name(&self, name: &str) -> impl Iterator<Item = KernelSymbol<'_>> {
        self.0.by_name(name.as_bytes()).map(|symbol| self.describe(symbol))
    }

    pub fn all(&self) -> impl DoubleEndedIterator<Item = KernelSymbol<'_>> {
        self.0.symbols.iter().filter(|symbol| symbol.name != 0).map(|symbol| self.describe(symbol))
    }

    /// The address of a symbol of the kernel itself.
    pub fn address_of(&self, name: &str) -> Option<u64> {
        self.by_name(name).find(|symbol| symbol.owner.is_none()).map(|symbol| symbol.range.start)
    }
}

impl Extents {
    fn end_of(&self, start: u64, owner: Option<&[u8]>) -> u64 {
        let end = match owner {
            Some(BPF) => self.programs.get(&start).map(|&size| start + u64::from(size)),
            Some(module) => {
                self.modules.get(module).filter(|range| range.contains(&start)).map(|range| range.end)
            }
            None => None,
        };
        end.unwrap_or(u64::MAX)
    }
}

fn is_marker(name: &[u8]) -> bool {
    matches!(name, b"_text" | b"_stext" | b"_sinittext" | b"__init_begin")
        || (name.starts_with(b"__")
            && [&b"_text_start"[..], b"_text_end", b"_thunk_start"].iter().any(|end| name.ends_with(end)))
}

/// `ffffffffc0123000 t name [module]`
type Line<'a> = (u64, u8, &'a [u8], Option<&'a [u8]>);

fn parse_line(line: &[u8]) -> Option<Line<'_>> {
    let mut fields = line.split(u8::is_ascii_whitespace).filter(|field| !field.is_empty());
    let address = u64::from_str_radix(str::from_utf8(fields.next()?).ok()?, 16).ok()?;
    let (&[kind], name) = (fields.next()?, fields.next()?) else { return None };
    Some((address, kind, name, fields.next().and_then(|owner| owner.strip_prefix(b"[")?.strip_suffix(b"]"))))
}

#[cfg(test)]
mod tests {
    use super::*;

    const TEXT: &str = "0000000000000000 A fixed_percpu_data
ffffffff81000000 T _text
ffffffff81000000 t startup
ffffffff81000100 T __ia32_sys_getpid
ffffffff81000100 T __x64_sys_getpid
ffffffff81000100 t __do_sys_getpid
ffffffff81000200 T _etext
ffffffffc0002000 t second\t[zram]
ffffffffc0001000 t first\t[zram]
ffffffffc0100000 t bpf_prog_0_x\t[bpf]
";

    fn name_at(kallsyms: &Kallsyms, address: u64) -> Option<String> {
        kallsyms.find(address).map(|symbol| String::from_utf8_lossy(&symbol.range.name).into_owned())
    }

    #[test]
    fn the_usual_alias_wins() {
        let kallsyms = Kallsyms::parse(TEXT.as_bytes()).unwrap();
        assert_eq!(name_at(&kallsyms, 0xffffffff81000000).unwrap(), "startup");
        assert_eq!(name_at(&kallsyms, 0xffffffff810001ff).unwrap(), "__x64_sys_getpid");
        assert_eq!(kallsyms.address_of("_text"), Some(0xffffffff81000000));
    }

    #[test]
    fn a_symbol_ends_at_the_next_or_with_its_owner() {
        let extents = Extents {
            modules: [(b"zram".to_vec(), 0xffffffffc0001000..0xffffffffc0005000)].into(),
            programs: [(0xffffffffc0100000, 0x40)].into(),
        };
        let kallsyms = Kallsyms::parse_within(TEXT.as_bytes(), CODE, &extents).unwrap();
        let expected = [
            (0xffffffff81000200, None),
            (0xffffffffc0001fff, Some("first")),
            (0xffffffffc0004fff, Some("second")),
            (0xffffffffc0005000, None),
            (0xffffffffc010003f, Some("bpf_prog_0_x")),
            (0xffffffffc0100040, None),
        ];
        for (address, name) in expected {
            assert_eq!(name_at(&kallsyms, address).as_deref(), name, "at {address:x}");
        }
        assert_eq!(name_at(&Kallsyms::parse(TEXT.as_bytes()).unwrap(), 0xffffffffc0080000), None);
    }

    #[test]
    fn a_copy_saved_on_windows_reads_the_same() {
        let text = format!("\u{feff}{}", TEXT.split_once('\n').unwrap().1.replace('\n', "\r\n"));
        let kallsyms = Kallsyms::parse(text.as_bytes()).unwrap();
        assert_eq!(kallsyms.address_of("_text"), Some(0xffffffff81000000));
        assert_eq!(kallsyms.find(0xffffffffc0001000).unwrap().owner, Some(&b"zram"[..]));
    }

    #[test]
    fn zeros_are_not_addresses() {
        let hidden = Kallsyms::parse(b"0000000000000000 T _text\n0000000000000000 T schedule\n");
        assert_eq!(hidden.err(), Some(Unnamed::KernelAddressesHidden));
    }
}
