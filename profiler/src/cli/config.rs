//! Reads a command's flags from a TOML file too. Each key is a long flag, so both are checked by the same code.

use std::ffi::OsString;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, bail};
use clap::parser::ValueSource;
use clap::{Arg, ArgMatches, Args, Command, FromArgMatches, value_parser};
use toml::de::{DeTable, DeValue};

use crate::text::{nearest, printable, printable_path};

const MAX_FILE_BYTES: u64 = 1 << 20;

/// The flags of `T`, and `--config`.
pub struct Configured<T> {
    matches: ArgMatches,
    settings: std::marker::PhantomData<T>,
}

impl<T: Args> Args for Configured<T> {
    fn augment_args(command: Command) -> Command {
        let help = "A TOML file whose keys are these flags; the command line overrides it";
        let config =
            Arg::new("config").long("config").value_name("FILE").value_parser(value_parser!(PathBuf));
        T::augment_args(command.arg(config.help(help)))
    }

    fn augment_args_for_update(command: Command) -> Command {
        Self::augment_args(command)
    }
}

impl<T> FromArgMatches for Configured<T> {
    fn from_arg_matches(matches: &ArgMatches) -> Result<Self, clap::Error> {
        Ok(Self { matches: matches.clone(), settings: std::marker::PhantomData })
    }

    fn update_from_arg_matches(&mut self, matches: &ArgMatches) -> Result<(), clap::Error> {
        Self::from_arg_matches(matches).map(|new| *self = new)
    }
}

impl<T: Args> Configured<T> {
    pub fn settings(self) -> Result<T> {
        let Some(path) = self.matches.get_one::<PathBuf>("config") else {
            return Ok(T::from_arg_matches(&self.matches)?);
        };
        let mut command = T::augment_args(Command::new("prof").no_binary_name(true).disable_help_flag(true));
        command.build();
        let is_typed =
            |flag: &Arg| self.matches.value_source(flag.get_id().as_str()) == Some(ValueSource::CommandLine);
        let mut words =
            read(path, &command, is_typed).with_context(|| format!("cannot use {}", printable_path(path)))?;
        for flag in command.get_arguments().filter(|flag| is_typed(flag)) {
            let values = self.matches.get_raw(flag.get_id().as_str()).into_iter().flatten();
            words.extend(values.map(|value| word(flag, value.to_owned())));
        }
        Ok(T::from_arg_matches(
            &command.try_get_matches_from(words).map_err(|error| anyhow!(cause(&error)))?,
        )?)
    }
}

fn word(flag: &Arg, value: OsString) -> OsString {
    let mut word = OsString::from(format!("--{}", flag.get_long().unwrap_or_default()));
    if flag.get_action().takes_values() {
        word.extend(["=".into(), value]);
    }
    word
}

/// The file as flags. Those that `is_typed` are left out, except tables, to which the command line adds.
fn read(path: &Path, command: &Command, is_typed: impl Fn(&Arg) -> bool) -> Result<Vec<OsString>> {
    let bytes = crate::files::read_at_most(path, MAX_FILE_BYTES)?;
    let text = str::from_utf8(&bytes)
        .ok()
        .filter(|text| !text.contains('\0'))
        .context("it is not UTF-8: save it as that")?;
    let line = |offset: usize| 1 + bytes.iter().take(offset).filter(|&&byte| byte == b'\n').count();
    let table = DeTable::parse(text).map_err(|error| {
        anyhow!(
            "line {}: {}",
            line(error.span().map_or(0, |span| span.start)),
            printable(error.message().as_bytes())
        )
    })?;
    let mut words = Vec::new();
    for (key, value) in table.get_ref() {
        let mut add = || {
            let flag = find(command, key.get_ref())?;
            let own = flags(flag, value.get_ref())?;
            match command.clone().try_get_matches_from(&own) {
                Err(error) if error.kind() != clap::error::ErrorKind::MissingRequiredArgument => {
                    bail!(cause(&error))
                }
                _ if is_typed(flag) && !value.get_ref().is_table() => {}
                _ => words.extend(own),
            }
            Ok(())
        };
        add().with_context(|| {
            format!("line {}: {}", line(key.span().start), printable(key.get_ref().as_bytes()))
        })?;
    }
    Ok(words)
}

fn find<'a>(command: &'a Command, key: &str) -> Result<&'a Arg> {
    let long = key.replace('_', "-");
    command.get_arguments().find(|flag| flag.get_long() == Some(&long)).with_context(|| {
        match nearest(&long, command.get_arguments().filter_map(Arg::get_long)) {
            Some(near) => format!("there is no such key, but there is {near}"),
            None => "there is no such key: the keys are the flags that --help shows".to_owned(),
        }
    })
}

fn flags(flag: &Arg, value: &DeValue) -> Result<Vec<OsString>> {
    let text = |value: &DeValue| match value {
        DeValue::String(text) => Ok(text.to_string()),
        DeValue::Integer(number) => Ok(number.to_string()),
        DeValue::Float(number) => Ok(number.to_string()),
        DeValue::Boolean(truth) => Ok(truth.to_string()),
        _ => Err(anyhow!("expected a string or a number")),
    };
    let is_list = matches!(flag.get_action(), clap::ArgAction::Append);
    let values: Vec<String> = match value {
        _ if !flag.get_action().takes_values() => {
            Vec::from_iter(value.as_bool().context("expected true or false")?.then(String::new))
        }
        DeValue::Array(values) if is_list => {
            values.iter().map(|value| text(value.get_ref())).collect::<Result<_>>()?
        }
        DeValue::Table(pairs) if is_list => pairs
            .iter()
            .map(|(name, value)| Ok(format!("{}={}", name.get_ref(), text(value.get_ref())?)))
            .collect::<Result<_>>()?,
        DeValue::Boolean(_) => bail!("expected a string or a number"),
        value => vec![text(value)?],
    };
    Ok(values.into_iter().map(|value| word(flag, value.into())).collect())
}

/// On one line, without clap's advice about flags.
fn cause(error: &clap::Error) -> String {
    let whole = || {
        let text = error.to_string();
        let lines = text.trim_start_matches("error: ").lines().take_while(|line| !line.is_empty());
        lines.map(str::trim).collect::<Vec<_>>().join(" ")
    };
    printable(std::error::Error::source(error).map_or_else(whole, ToString::to_string).as_bytes())
        .into_owned()
}
