//! System calls: their names, their arguments as tracefs describes them, and how to show both.

use std::cell::RefCell;
use std::fmt::Write;
use std::rc::Rc;

use hashbrown::HashMap;
use syscalls::{Errno, Sysno};

use super::format::narrow;
use super::{FAULTS_FIELD, Format, IP_FIELD, Value};
use crate::cpu::native;

pub const ENTRY_EVENT: &str = "raw_syscalls:sys_enter";
pub const EXIT_EVENT: &str = "raw_syscalls:sys_exit";
pub const TEXT_FIELDS: [&str; 3] = ["text1", "text2", "text3"];
/// Added to the number of a call from 32-bit code.
pub const COMPAT_BIT: u32 = 1 << 29;

/// Where the kernel's source calls them otherwise.
const KERNEL_NAMES: [(&str, &str); 6] = [
    ("stat", "newstat"),
    ("lstat", "newlstat"),
    ("fstat", "newfstat"),
    ("uname", "newuname"),
    ("sendfile", "sendfile64"),
    ("umount2", "umount"),
];
const OPEN_FLAGS: &[(u64, &str)] = &[
    (libc::O_TMPFILE as u64, "TMPFILE"),
    (0o100, "CREAT"),
    (0o200, "EXCL"),
    (0o400, "NOCTTY"),
    (0o1000, "TRUNC"),
    (0o2000, "APPEND"),
    (0o4000, "NONBLOCK"),
    (0o4010000, "SYNC"),
    (0o10000, "DSYNC"),
    (libc::O_DIRECT as u64, "DIRECT"),
    (native::O_LARGEFILE, "LARGEFILE"),
    (libc::O_DIRECTORY as u64, "DIRECTORY"),
    (libc::O_NOFOLLOW as u64, "NOFOLLOW"),
    (0o1000000, "NOATIME"),
    (0o2000000, "CLOEXEC"),
    (0o10000000, "PATH"),
];
const MAP_FLAGS: &[(u64, &str)] = &[
    (1, "SHARED"),
    (2, "PRIVATE"),
    (0x10, "FIXED"),
    (0x20, "ANONYMOUS"),
    (0x100, "GROWSDOWN"),
    (0x800, "DENYWRITE"),
    (0x2000, "LOCKED"),
    (0x4000, "NORESERVE"),
    (0x8000, "POPULATE"),
    (0x20000, "STACK"),
    (0x40000, "HUGETLB"),
    (0x100000, "FIXED_NOREPLACE"),
];
const SIGNALS: &str = "0 HUP INT QUIT ILL TRAP ABRT BUS FPE KILL USR1 SEGV USR2 PIPE ALRM TERM STKFLT CHLD CONT STOP TSTP TTIN TTOU URG XCPU XFSZ VTALRM PROF WINCH IO PWR SYS";
const FUTEX_OPERATIONS: &str = "WAIT WAKE FD REQUEUE CMP_REQUEUE WAKE_OP LOCK_PI UNLOCK_PI TRYLOCK_PI WAIT_BITSET WAKE_BITSET WAIT_REQUEUE_PI CMP_REQUEUE_PI LOCK_PI2";

/// Of entries and of exits, as prof's BPF program makes them.
pub fn formats() -> [Format; 2] {
    let numbers = [
        ("long id", 8, 8, true),
        (&format!("u32 {FAULTS_FIELD}"), 16, 4, false),
        ("long ret", 24, 8, true),
        ("unsigned long args[6]", 32, 48, false),
        (&format!("unsigned long {IP_FIELD}"), 80, 8, false),
    ];
    let numbers = numbers
        .map(|(declaration, offset, size, is_signed)| (declaration.to_owned(), offset, size, is_signed));
    let texts = TEXT_FIELDS
        .iter()
        .zip((88..).step_by(4))
        .map(|(name, offset)| (format!("__data_loc char[] {name}"), offset, 4, false));
    let fields: Vec<_> = numbers.into_iter().chain(texts).collect();
    [ENTRY_EVENT, EXIT_EVENT].map(|event| {
        let (system, name) = event.split_once(':').expect("it has both");
        Format::of_own(system, name, &fields, "\"NR %ld = %ld\", REC->id, REC->ret")
    })
}

/// Each call's number and name.
pub fn all() -> impl Iterator<Item = (u32, &'static str)> {
    Sysno::iter().map(|call| (call.id().cast_unsigned(), call.name()))
}

pub struct Argument {
    pub name: String,
    type_name: String,
}

pub struct Signature {
    pub name: String,
    pub arguments: Vec<Argument>,
}

/// Reads each call's description when it is first needed.
pub struct Signatures {
    /// Gives the format of an event of the system `syscalls`.
    read: fn(&str) -> Option<Format>,
    known: RefCell<HashMap<u32, Rc<Signature>>>,
}

impl Signatures {
    pub fn new(read: fn(&str) -> Option<Format>) -> Self {
        Self { read, known: RefCell::default() }
    }

    pub fn get(&self, number: u32) -> Rc<Signature> {
        self.known.borrow_mut().entry(number).or_insert_with(|| Rc::new(self.describe(number))).clone()
    }

    fn describe(&self, number: u32) -> Signature {
        let name = Sysno::new(number as usize).map(|call| call.name());
        let in_kernel = name
            .map(|name| KERNEL_NAMES.iter().find(|(own, _)| *own == name).map_or(name, |(_, other)| other));
        let arguments = match in_kernel.and_then(|name| (self.read)(&format!("sys_enter_{name}"))) {
            Some(format) => {
                let own = format.fields.into_iter().filter(|field| field.offset >= 16 && field.size == 8);
                own.take(6).map(|field| Argument { name: field.name, type_name: field.type_name }).collect()
            }
            None if number & COMPAT_BIT != 0 => Vec::new(),
            None => (1..=6)
                .map(|index| Argument { name: format!("arg{index}"), type_name: "void *".to_owned() })
                .collect(),
        };
        let unknown = || {
            if number & COMPAT_BIT != 0 {
                format!("{}_syscall_{}", native::COMPAT_NAME, number ^ COMPAT_BIT)
            } else {
                format!("syscall_{number}")
            }
        };
        Signature { name: name.map_or_else(unknown, str::to_owned), arguments }
    }
}

impl Argument {
    fn is_text(&self) -> bool {
        let is_name =
            self.name.contains("name") || self.name.contains("path") || self.name.ends_with("_root");
        let is_other = ["specialfile", "special", "put_old", "type", "_type", "_description", "uargs"]
            .contains(&self.name.as_str());
        let is_given =
            self.type_name == "const char *" || (self.type_name == "char *" && self.name != "name");
        is_given && (is_name || is_other)
    }

    fn is_descriptor(&self) -> bool {
        (self.name.ends_with("fd") || self.name.starts_with("fd")) && !self.type_name.contains('*')
    }

    pub fn bytes(&self) -> usize {
        let is_wide = ["*", "long", "size_t", "off_t", "64", "aio_context_t", "cap_user"]
            .iter()
            .any(|part| self.type_name.contains(part));
        if is_wide && !self.is_descriptor() { 8 } else { 4 }
    }

    pub fn is_signed(&self) -> bool {
        let type_name = self.type_name.trim_start_matches("const ");
        self.is_descriptor()
            || ["int", "long", "pid_t", "off_t", "loff_t", "clockid_t", "key_t", "__s32"].contains(&type_name)
    }
}

impl Signature {
    /// The positions of the arguments that are paths and names.
    pub fn texts(&self) -> impl Iterator<Item = usize> {
        (0..self.arguments.len()).filter(|&index| self.arguments[index].is_text()).take(TEXT_FIELDS.len())
    }

    /// As a number, whatever its meaning.
    pub fn plain_value(&self, index: usize, register: u64) -> Value<'static> {
        let argument = &self.arguments[index];
        let number = narrow(register, argument.bytes(), argument.is_signed());
        let is_bits =
            ["addr", "start", "brk", "off", "cmd", "arg"].iter().any(|part| argument.name.starts_with(part))
                && argument.type_name.starts_with("unsigned");
        match () {
            () if argument.type_name.contains('*') || is_bits || argument.name.ends_with("flags") => {
                Value::Hex(narrow(number, argument.bytes(), false))
            }
            () if argument.is_signed() => Value::Signed(number.cast_signed()),
            () => Value::Unsigned(number),
        }
    }

    /// The names of an argument's bits or value, for the usual ones.
    pub fn named_value(&self, index: usize, register: u64) -> Option<String> {
        let (argument, number) = (&self.arguments[index], register & u64::from(u32::MAX));
        let nth = |names: &'static str, index: u64| names.split(' ').nth(index as usize);
        Some(match (self.name.as_str(), argument.name.as_str()) {
            _ if argument.is_descriptor() && number as i32 == libc::AT_FDCWD => "CWD".to_owned(),
            _ if argument.type_name == "umode_t" => format!("0{:o}", number as u16),
            ("open" | "openat", "flags") => {
                bits(nth("RDONLY WRONLY RDWR", number & 3)?, number & !3, OPEN_FLAGS)
            }
            ("mmap", "flags") => bits("", number, MAP_FLAGS),
            (_, "prot") => {
                bits(if number == 0 { "NONE" } else { "" }, number, &[(1, "READ"), (2, "WRITE"), (4, "EXEC")])
            }
            ("access" | "faccessat" | "faccessat2", "mode") => {
                bits(if number == 0 { "F" } else { "" }, number, &[(4, "R"), (2, "W"), (1, "X")])
            }
            ("futex", "op") => bits(
                nth(FUTEX_OPERATIONS, number & 0x7f)?,
                number & !0x7f,
                &[(0x80, "PRIVATE_FLAG"), (0x100, "CLOCK_REALTIME")],
            ),
            (_, "sig") => nth(SIGNALS, number)?.to_owned(),
            (_, "whence") => nth("SET CUR END DATA HOLE", number)?.to_owned(),
            _ => return None,
        })
    }

    pub fn returns_address(&self) -> bool {
        matches!(self.name.as_str(), "mmap" | "mremap" | "brk" | "shmat")
    }
}

fn bits(first: &str, mut number: u64, names: &[(u64, &str)]) -> String {
    let mut text = first.to_owned();
    for (bits, name) in names {
        if number & bits == *bits {
            number &= !bits;
            text += &format!("|{name}");
        }
    }
    if number != 0 || text.is_empty() {
        write!(text, "|{number:#x}").expect("a String takes any text");
    }
    text.trim_start_matches('|').to_owned()
}

/// The name and the description of a result that is an error.
pub fn error_of(result: i64) -> Option<(String, &'static str)> {
    let error = Errno::new((-4095..0).contains(&result).then(|| -result as i32)?);
    Some((
        error.name().map_or_else(|| format!("E{}", -result), str::to_owned),
        error.description().unwrap_or("Unknown error"),
    ))
}
