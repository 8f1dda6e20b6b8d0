//! perf's syntax for a probe: `[[GROUP:]EVENT=]SITE [[NAME=]VALUE[:TYPE]]...`

use anyhow::{Context, Result, bail, ensure};

use crate::text::{parse_integer, printable, split_outside_brackets};

const MAX_BYTES: usize = 16 << 10;
const SOURCE_EXTENSIONS: [&str; 18] = [
    "c", "cc", "cpp", "cxx", "c++", "C", "h", "hh", "hpp", "hxx", "inc", "tcc", "rs", "go", "S", "s", "zig",
    "y",
];

#[derive(Clone, Debug, PartialEq)]
pub struct Definition {
    pub group: Option<String>,
    pub event: Option<String>,
    pub point: Point,
    pub arguments: Vec<Argument>,
    /// The site, and the arguments, as they were typed.
    pub site_text: String,
    pub arguments_text: String,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Point {
    Function(FunctionName, Position),
    Line {
        file: String,
        line: u32,
    },
    Address(u64),
    /// Either may be a glob.
    Static {
        provider: String,
        name: String,
    },
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct FunctionName {
    pub name: String,
    pub file: Option<String>,
    pub version: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Position {
    Entry,
    Offset(u64),
    /// Counted from the function's declaration.
    Line(u32),
    Return,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Argument {
    pub name: Option<String>,
    pub root: Root,
    pub steps: Vec<Step>,
    pub cast: Option<String>,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Root {
    Variable(String),
    Parameters,
    Variables,
    Result,
    Register(String),
    /// `$arg1`
    Numbered(usize),
    /// `+8(%di)`
    Memory(u64, Box<Root>),
}

#[derive(Clone, Debug, PartialEq)]
pub enum Step {
    /// `.name` and `->name` alike.
    Member(String),
    Index(u64),
    Address,
}

pub fn is_source_file(name: &str) -> bool {
    name.rsplit_once('.').is_some_and(|(_, extension)| SOURCE_EXTENSIONS.contains(&extension))
}

fn is_identifier(text: &str) -> bool {
    text.starts_with(|c: char| c.is_ascii_alphabetic() || c == '_')
        && text.chars().all(|c| c.is_ascii_alphanumeric() || c == '_')
}

impl std::str::FromStr for Definition {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> Result<Self> {
        ensure!(text.len() <= MAX_BYTES, "a probe may have at most {MAX_BYTES} bytes");
        Self::parse(text).with_context(|| format!("bad probe '{}'", printable(text.as_bytes())))
    }
}

impl Definition {
    fn parse(text: &str) -> Result<Self> {
        ensure!(
            printable(text.replace(char::is_whitespace, " ").as_bytes()).len() <= text.len(),
            "it holds a control character"
        );
        let mut words = split_outside_brackets(text, char::is_whitespace).filter(|word| !word.is_empty());
        let first = words.next().context("it is empty")?;
        let (names, site) = match first.split_once('=').filter(|(names, _)| !names.contains("operator")) {
            Some((names, site)) => (
                names
                    .split_once(':')
                    .map_or([None, Some(names)], |(group, event)| [Some(group), Some(event)]),
                site,
            ),
            None => ([None; 2], first),
        };
        for name in names.iter().flatten() {
            ensure!(
                is_identifier(name),
                "'{name}' is no name for an event or a group: use letters, digits and _"
            );
        }
        let [group, event] = names.map(|name| name.map(str::to_owned));
        let words: Vec<_> = words.collect();
        Ok(Self {
            group,
            event,
            point: site.parse()?,
            arguments: words
                .iter()
                .map(|word| Argument::parse(word).with_context(|| format!("bad value '{word}'")))
                .collect::<Result<_>>()?,
            site_text: site.to_owned(),
            arguments_text: words.join(" "),
        })
    }
}

impl std::str::FromStr for Point {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> Result<Self> {
        ensure!(
            !text.contains(';'),
            "prof has no patterns for lines (`;`): give the line's number, which -L shows"
        );
        let marked = text.strip_prefix('%').map(|rest| rest.strip_prefix("sdt_").unwrap_or(rest));
        let names = marked.or(text.strip_prefix("sdt_")).and_then(|rest| rest.split_once(':'));
        if let Some((provider, name)) =
            names.filter(|(_, name)| name.parse::<u32>().is_err() && !name.starts_with(':'))
        {
            return Ok(Self::Static { provider: provider.to_owned(), name: name.to_owned() });
        }
        if let Some(address) = text.starts_with("0x").then(|| parse_integer(text)).flatten() {
            return Ok(Self::Address(address));
        }
        // What follows `@` may stand before or after the position.
        let (head, mut position) = Position::split_off(text);
        let (mut name, qualifier) = head
            .split_once('@')
            .map_or((head, None), |(name, rest)| (name, Some(rest.trim_start_matches('@'))));
        if position == Position::Entry {
            (name, position) = Position::split_off(name);
        }
        Ok(match (qualifier, position) {
            (Some(file), Position::Line(line)) if name.is_empty() => {
                Self::Line { file: file.to_owned(), line }
            }
            _ if name.is_empty() => bail!("a function's name is missing"),
            (None, Position::Line(line)) if is_source_file(name) => {
                Self::Line { file: name.to_owned(), line }
            }
            _ => {
                let of_kind =
                    |is_file| qualifier.filter(|name| is_source_file(name) == is_file).map(str::to_owned);
                Self::Function(
                    FunctionName { name: name.to_owned(), file: of_kind(true), version: of_kind(false) },
                    position,
                )
            }
        })
    }
}

impl Position {
    fn split_off(text: &str) -> (&str, Self) {
        let line =
            || text.rsplit_once(':').and_then(|(name, line)| Some((name, Self::Line(line.parse().ok()?))));
        let offset = || {
            text.rsplit_once('+')
                .and_then(|(name, offset)| Some((name, Self::Offset(parse_integer(offset)?))))
        };
        match text.strip_suffix("%return").map(|name| (name, Self::Return)).or_else(line).or_else(offset) {
            Some((name, Self::Line(0) | Self::Offset(0))) => (name, Self::Entry),
            found => found.unwrap_or((text, Self::Entry)),
        }
    }
}

impl Argument {
    fn parse(text: &str) -> Result<Self> {
        let (name, text) = text.split_once('=').map_or((None, text), |(name, text)| (Some(name), text));
        ensure!(name.is_none_or(is_identifier), "its name must be made of letters, digits and _");
        // Addresses say by themselves whose they are.
        let text = text.strip_suffix("@user").unwrap_or(text);
        let cast = text.rsplit_once(':').filter(|(value, _)| !value.ends_with(':'));
        let (text, cast) = cast.map_or((text, None), |(text, cast)| (text, Some(cast.to_owned())));
        let path = text.trim_start_matches(['*', '&']);
        let end = if path.ends_with(')') {
            None
        } else {
            path.find(['.', '[']).into_iter().chain(path.find("->")).min()
        };
        let (root, mut rest) = path.split_at(end.unwrap_or(path.len()));
        let mut steps = Vec::new();
        while !rest.is_empty() {
            if let Some((index, after)) = rest.strip_prefix('[').and_then(|rest| rest.split_once(']')) {
                steps.push(Step::Index(parse_integer(index).context("an index must be a number")?));
                rest = after;
                continue;
            }
            let member = rest
                .strip_prefix("->")
                .or(rest.strip_prefix('.'))
                .context("expected ->member, .member or [index]")?;
            let (member, after) = member.split_at(member.find(['.', '[', '-']).unwrap_or(member.len()));
            steps.push(Step::Member(member.to_owned()));
            rest = after;
        }
        steps.extend(
            text[..text.len() - path.len()]
                .chars()
                .rev()
                .map(|sign| if sign == '*' { Step::Index(0) } else { Step::Address }),
        );
        Ok(Self { name: name.map(str::to_owned), root: Root::parse(root)?, steps, cast })
    }
}

impl Root {
    fn parse(text: &str) -> Result<Self> {
        ensure!(text.matches('(').count() <= 32, "it is nested too deeply");
        let numbered = |prefix: &str| text.strip_prefix(prefix)?.parse::<u16>().ok();
        let stack = || Self::Register("sp".to_owned());
        Ok(match text {
            "$params" => Self::Parameters,
            "$vars" => Self::Variables,
            "$retval" => Self::Result,
            "$stack" => stack(),
            _ if let Some(index) = numbered("$stack") => {
                Self::Memory(8 * u64::from(index), Box::new(stack()))
            }
            _ if let Some(number @ 1..) = numbered("$arg") => Self::Numbered(number.into()),
            _ if let Some(name) = text.strip_prefix('%') => Self::Register(name.to_owned()),
            _ if let Some((offset, inner)) = text.strip_suffix(')').and_then(|text| text.split_once('(')) => {
                Self::Memory(
                    parse_integer(&offset.replace('u', "")).context("expected +OFFSET(VALUE)")?,
                    Box::new(Self::parse(inner)?),
                )
            }
            _ if text.is_empty() || text.starts_with('$') => {
                bail!(
                    "expected a variable, %REGISTER, +OFFSET(VALUE), $params, $vars, $retval, $argN or $stackN"
                )
            }
            _ => Self::Variable(text.trim_start_matches('@').to_owned()),
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_kind_of_site_is_told_apart() {
        let function = |name: &str, file: Option<&str>, version: Option<&str>, position| {
            Point::Function(
                FunctionName {
                    name: name.into(),
                    file: file.map(Into::into),
                    version: version.map(Into::into),
                },
                position,
            )
        };
        for (text, point) in [
            ("shop::handle:10", function("shop::handle", None, None, Position::Line(10))),
            ("main.work:3", function("main.work", None, None, Position::Line(3))),
            ("f@a.c%return", function("f", Some("a.c"), None, Position::Return)),
            ("f:2@a.c", function("f", Some("a.c"), None, Position::Line(2))),
            ("memcpy@@GLIBC_2.14+0x10", function("memcpy", None, Some("GLIBC_2.14"), Position::Offset(16))),
            ("x=Cart::operator==", function("Cart::operator==", None, None, Position::Entry)),
            ("max<unsigned int> a", function("max<unsigned int>", None, None, Position::Entry)),
            ("src/app.rs:7", Point::Line { file: "src/app.rs".into(), line: 7 }),
            ("%sdt_pg:query__start", Point::Static { provider: "pg".into(), name: "query__start".into() }),
            ("0x1130", Point::Address(0x1130)),
        ] {
            assert_eq!(text.parse::<Definition>().unwrap().point, point, "{text}");
        }
    }

    #[test]
    fn a_value_has_a_name_a_path_and_a_type() {
        let arguments = "f n=*a->b.c[2]:x32 ns::g +8(%di):string".parse::<Definition>().unwrap().arguments;
        let steps = vec![Step::Member("b".into()), Step::Member("c".into()), Step::Index(2), Step::Index(0)];
        assert_eq!(
            arguments[0],
            Argument {
                name: Some("n".into()),
                root: Root::Variable("a".into()),
                steps,
                cast: Some("x32".into())
            }
        );
        assert_eq!((&arguments[1].root, &arguments[1].cast), (&Root::Variable("ns::g".into()), &None));
        assert_eq!(arguments[2].root, Root::Memory(8, Box::new(Root::Register("di".into()))));
    }
}
