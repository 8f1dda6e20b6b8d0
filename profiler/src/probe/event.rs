//! Makes an event out of sites: the format of its records, and each trap's instructions.

use profiler_common::fetch::FAULTS_OFFSET;

use super::shapes::Shape;
use super::sites::Site;
use super::traps::{Step, Trap};
use crate::expr::Expr;
use crate::fetch::{Hook, Program, Traced};
use crate::tracepoint::{self, DURATION_FIELD, FAULTS_FIELD, Format, IP_FIELD};

/// What each of a site's values is, if any of its traps can read it.
fn columns(site: &Site) -> Vec<(&str, Option<&Shape>)> {
    let traps = || site.traps.iter().filter(|trap| trap.hit.is_some());
    let is_read = |index: usize| traps().any(|trap| trap.values()[index].parts.is_ok());
    let first = traps().next().map_or(&[][..], Trap::values);
    first
        .iter()
        .enumerate()
        .map(|(index, value)| (value.name.as_str(), is_read(index).then_some(&value.shape)))
        .collect()
}

/// Whether one event can have both.
pub fn are_alike(first: &Site, second: &Site) -> bool {
    columns(first) == columns(second)
}

/// Its declaration, size and sign, and its conversion and arguments in the `print fmt`.
fn describe(name: &str, shape: Option<&Shape>, bit: usize) -> ((String, usize, bool), String, String) {
    let integer = |size: u8, is_signed: bool| {
        (format!("{}{} {name}", if is_signed { 's' } else { 'u' }, 8 * size), usize::from(size), is_signed)
    };
    let (failed, field) = (format!("REC->{FAULTS_FIELD} & {}", 1u32 << bit), format!("REC->{name}"));
    // With a precision of zero, a zero prints as nothing. So perf too shows no number that was not read.
    let guarded =
        |prefix: &str| format!(", {failed} ? \"(fault)\" : \"{prefix}\", {failed} ? 0 : 1, {field}");
    let length = |size: u8| ["hh", "h", "", "ll"][size.ilog2() as usize];
    match shape {
        None => (
            (format!("{} {name}", tracepoint::Value::OPTIMIZED_OUT_TYPE), 1, false),
            tracepoint::Value::OPTIMIZED_OUT.to_owned(),
            String::new(),
        ),
        Some(&Shape::Number { size, is_signed }) => (
            integer(size, is_signed),
            format!("%s%.*{}{}", length(size), if is_signed { 'd' } else { 'u' }),
            guarded(""),
        ),
        Some(&Shape::Hex(size)) => (integer(size, false), "%s%.*llx".to_owned(), guarded("0x")),
        Some(&Shape::Float(size)) => (
            (format!("{} {name}", if size == 4 { "float" } else { "double" }), size.into(), false),
            "%s%#.*llx".to_owned(),
            guarded(""),
        ),
        Some(Shape::Named { size, is_signed, names }) => {
            let unused = 64 - 8 * u32::from(*size);
            let value = |number: u64| {
                if *is_signed {
                    ((number << unused).cast_signed() >> unused).to_string()
                } else {
                    (number << unused >> unused).to_string()
                }
            };
            let names: String = names
                .iter()
                .map(|(number, name)| {
                    format!(", {{ {}, \"{}\" }}", value(*number), name.replace(['"', '\\', '}'], "_"))
                })
                .collect();
            (
                integer(*size, *is_signed),
                "%s".to_owned(),
                format!(", {failed} ? \"(fault)\" : __print_symbolic({field}{names})"),
            )
        }
        Some(Shape::Text { .. }) => (
            (format!("__data_loc char[] {name}"), 4, false),
            "\\\"%s\\\"".to_owned(),
            format!(", __get_str({name})"),
        ),
    }
}

fn format_of(group: &str, name: &str, site: &Site, has_duration: bool) -> Format {
    let duration = Shape::Number { size: 8, is_signed: false };
    let mut fields = vec![
        (format!("unsigned long {IP_FIELD}"), 8, 8, false),
        (format!("u32 {FAULTS_FIELD}"), FAULTS_OFFSET, 4, false),
    ];
    let (mut template, mut arguments, mut end) =
        ("(%lx)".to_owned(), format!(", REC->{IP_FIELD}"), FAULTS_OFFSET + 4);
    for (bit, (name, shape)) in
        columns(site).into_iter().chain(has_duration.then_some((DURATION_FIELD, Some(&duration)))).enumerate()
    {
        let ((declaration, size, is_signed), conversion, argument) = describe(name, shape, bit);
        fields.push((declaration, end.next_multiple_of(size), size, is_signed));
        end = end.next_multiple_of(size) + size;
        template += &format!(" {name}={conversion}");
        arguments += &argument;
    }
    Format::of_own(group, name, &fields, &format!("\"{template}\"{arguments}"))
}

/// The sites must be alike. `shows_duration` needs sites that pair their returns with their entries.
pub fn build(group: &str, name: &str, sites: &[&Site], shows_duration: bool) -> Traced {
    let format = format_of(group, name, sites[0], shows_duration);
    let hooks = sites.iter().flat_map(|site| {
        let site_id =
            crc32fast::hash(format!("{group}:{name} {} {:?}", site.label, site.traps[0].place).as_bytes())
                .cast_signed();
        let format = &format;
        site.traps
            .iter()
            .map(move |trap| Hook { place: trap.place.clone(), program: program_of(trap, format, site_id) })
    });
    Traced { hooks: hooks.collect(), format, filter: None }
}

fn program_of(trap: &Trap, format: &Format, site_id: i32) -> Program {
    let field = |name: &str| format.field(name).expect("the format was made for it");
    let mut program = Program { site_id, ..Program::new(format.fixed_bytes()) };
    for step in &trap.steps {
        match step {
            Step::Require(condition) => program.require(condition),
            Step::Mark(mark, operands) => program.mark(*mark, operands),
            Step::ForbidMark(mark, operands) => program.forbid_mark(*mark, operands),
            // Where the duration is not shown, the address takes its place.
            Step::RequireMark(mark, operands) => {
                program.require_mark(*mark, operands, format.field(DURATION_FIELD).unwrap_or(field(IP_FIELD)))
            }
        }
    }
    let Some((shown_at, values)) = &trap.hit else {
        program.require(&Expr::Constant(0));
        return program;
    };
    program.store(shown_at, field(IP_FIELD));
    // What only this trap lacks is marked as not read.
    let unreadable = [Expr::Constant(0).load(1), Expr::Constant(1)];
    for value in values {
        let field = field(&value.name);
        match (value.parts.as_deref().unwrap_or(&unreadable), &value.shape) {
            _ if field.type_name == tracepoint::Value::OPTIMIZED_OUT_TYPE => {
                program.store(&Expr::Constant(0), field)
            }
            ([address, length], Shape::Text { ends_at_nul }) => {
                program.store_text(address, length, *ends_at_nul, field)
            }
            (parts, _) => program.store(&parts[0], field),
        }
    }
    program
}
