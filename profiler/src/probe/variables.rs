//! The variables that the source can name at an instruction.

use gimli::constants::*;
use rayon::prelude::*;

use super::debug_info::{DebugInfo, Die};

/// Those of a copy of a function: its parameters, and then each block's from the outermost on. A later
/// one hides an earlier one of the same name.
pub fn locals(function: Die, address: u64) -> Vec<Die> {
    let blocks =
        function.scopes_at(address).into_iter().skip(1).take_while(|scope| scope.tag == DW_TAG_lexical_block);
    let mut all = Vec::<Die>::new();
    for variable in std::iter::once(function).chain(blocks).flat_map(declared_in) {
        all.retain(|earlier| earlier.name() != variable.name());
        all.push(variable);
    }
    all
}

/// A copy may leave out the variables that it has done away with, and the static ones.
fn declared_in(scope: Die) -> Vec<Die> {
    let of = |scope| {
        let children = Die::children(scope).into_iter();
        let is_inner = |child: &Die| child.tag == DW_TAG_GNU_formal_parameter_pack;
        let flat = children.flat_map(|child| if is_inner(&child) { child.children() } else { vec![child] });
        let is_defined = |die: &Die| die.own(DW_AT_declaration).is_none() && die.name().is_some();
        flat.filter(|die| matches!(die.tag, DW_TAG_formal_parameter | DW_TAG_variable) && is_defined(die))
            .collect::<Vec<_>>()
    };
    let (mut own, origin) = (of(scope), scope.reference(DW_AT_abstract_origin));
    let mut own_copy = |original: Die| {
        own.iter().position(|copy| copy.origin() == Some(original)).map(|index| own.remove(index))
    };
    let mut all: Vec<_> = origin
        .map(of)
        .unwrap_or_default()
        .into_iter()
        .map(|original| own_copy(original).unwrap_or(original))
        .collect();
    all.append(&mut own);
    all
}

pub fn is_parameter(variable: &Die) -> bool {
    // Go lists results among them.
    variable.tag == DW_TAG_formal_parameter && variable.number(DW_AT_variable_parameter) != Some(1)
}

/// The static variables and constants of a unit that are in no function.
pub fn statics(root: Die) -> Vec<Die> {
    let (mut all, mut spaces) = (Vec::new(), vec![root]);
    while let Some(space) = spaces.pop() {
        for child in space.children() {
            match child.tag {
                DW_TAG_namespace => spaces.push(child),
                DW_TAG_variable
                    if child.own(DW_AT_location).or(child.own(DW_AT_const_value)).is_some()
                        && child.name().is_some() =>
                {
                    all.push(child)
                }
                _ => {}
            }
        }
    }
    all
}

/// The one in the unit `near`, or else any that other units can name. Several of those are an error.
pub fn global<'a>(
    info: &'a DebugInfo,
    near: Option<Die<'a>>,
    name: &str,
) -> Result<Option<Die<'a>>, Vec<String>> {
    let (last, ending) = (name.rsplit("::").next().unwrap_or(name), format!("::{name}"));
    let in_unit = |root: Die<'a>| {
        let named = statics(root).into_iter().filter(|variable| variable.name() == Some(last.as_bytes()));
        named
            .map(|variable| (variable.full_name(), variable))
            .filter(|(own, _)| own == name || own.ends_with(&ending))
            .collect::<Vec<_>>()
    };
    let mut found = near.map(|die| in_unit(die.root())).unwrap_or_default();
    if found.is_empty() {
        found = info.roots().flat_map_iter(in_unit).collect();
        if found.iter().any(|(_, variable)| variable.number(DW_AT_external) == Some(1)) {
            found.retain(|(_, variable)| variable.number(DW_AT_external) == Some(1));
        }
    }
    if found.iter().any(|(own, _)| own == name) {
        found.retain(|(own, _)| own == name);
    }
    found.dedup_by_key(|(name, variable)| (name.clone(), variable.declared_at()));
    let place = |(name, variable): &(String, Die)| match variable.declared_at() {
        Some((file, line)) => format!("{name} at {}:{line}", crate::text::printable_path(&file)),
        None => name.clone(),
    };
    if found.len() > 1 {
        Err(found.iter().take(5).map(place).collect())
    } else {
        Ok(found.pop().map(|(_, variable)| variable))
    }
}
