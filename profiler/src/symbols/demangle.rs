//! Turns a symbol into the name in the source, as text that is safe to print.

use std::fmt::{self, Write};

use cpp_demangle::{DemangleOptions, ParseOptions, Symbol};

use crate::text::printable;

/// A name that would be longer stays mangled: nested templates can grow exponentially.
const MAX_NAME_BYTES: usize = 64 << 10;
const MAX_NESTING: u32 = 400;

/// C++ names lose their parameters and Rust names their hash, as in perf.
pub fn demangle(symbol: &[u8]) -> Box<str> {
    let (symbol, suffix) = symbol.strip_suffix(b"@plt").map_or((symbol, ""), |symbol| (symbol, "@plt"));
    let demangled = symbol.starts_with(b"_").then(|| rust(symbol).or_else(|| cpp(symbol))).flatten();
    (printable(demangled.as_ref().map_or(symbol, String::as_bytes)) + suffix).into()
}

fn rust(symbol: &[u8]) -> Option<String> {
    let mut name = Limited::default();
    write!(name, "{:#}", rustc_demangle::try_demangle(str::from_utf8(symbol).ok()?).ok()?).ok()?;
    Some(name.0)
}

fn cpp(symbol: &[u8]) -> Option<String> {
    // Anything else would be read as a type: `_f` is no `float`.
    (symbol.starts_with(b"_Z") || symbol.starts_with(b"_GLOBAL_")).then_some(())?;
    let parsed =
        Symbol::new_with_options(symbol, &ParseOptions::default().recursion_limit(MAX_NESTING)).ok()?;
    let mut name = Limited::default();
    parsed
        .structured_demangle(
            &mut name,
            &DemangleOptions::new().no_params().no_return_type().recursion_limit(MAX_NESTING),
        )
        .ok()?;
    Some(name.0)
}

#[derive(Default)]
struct Limited(String);

impl Write for Limited {
    fn write_str(&mut self, text: &str) -> fmt::Result {
        self.0.push_str(text);
        if self.0.len() > MAX_NAME_BYTES { Err(fmt::Error) } else { Ok(()) }
    }
}

#[test]
fn each_scheme_gives_the_source_name() {
    for (symbol, name) in [
        ("_ZN4shop4Cart3addEi", "shop::Cart::add"),
        ("_Z3maxIiET_S0_S0_", "max<int>"),
        ("_Znwm@plt", "operator new@plt"),
        ("_ZN4core3fmt5write17h0123456789abcdefE", "core::fmt::write"),
        ("_RNvCs1234_3app4main", "app::main"),
        ("_start", "_start"),
        ("_Zbroken", "_Zbroken"),
        ("f\x1b[0m", r"f\x1b[0m"),
    ] {
        assert_eq!(&*demangle(symbol.as_bytes()), name);
    }
}
