//! The variables that the source can name at an instruction.

use gimli::constants::*;
use rayon::prelude::*;

use super::debug_info::{DebugInfo, Die};

#[derive(Clone, Copy, PartialEq)]
pub enum Wanted {
    All,
    /// No block has been entered yet, though one may start at the same instruction.
    AtCall,
    /// Even those that a local hides.
    Parameters,
}

/// Those of a copy of a function: its parameters, and then each block's from the outermost on. A later
/// one hides an earlier one of the same name.
pub fn locals(function: Die, address: u64, wanted: Wanted) -> Vec<Die> {
    let blocks =
        function.scopes_at(address).into_iter().skip(1).take_while(|scope| scope.tag == DW_TAG_lexical_block);
    let mut all = Vec::<Die>::new();
    let own =
        declared_in(function).into_iter().filter(|own| wanted != Wanted::Parameters || is_parameter(own));
    // rustc may put parameters in a block.
    let inner = blocks.flat_map(declared_in).filter(|inner| wanted == Wanted::All || is_parameter(inner));
    for variable in own.chain(inner) {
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

fn is_parameter(variable: &Die) -> bool {
    // Go lists results among them.
    variable.tag == DW_TAG_formal_parameter && variable.number(DW_AT_variable_parameter) != Some(1)
}

fn has_place(variable: Die) -> bool {
    variable.own(DW_AT_location).or(variable.own(DW_AT_const_value)).is_some()
}

fn is_external(variable: Die) -> bool {
    variable.number(DW_AT_external) == Some(1)
}

/// The static variables and constants of a unit that are in no function, with those that are optimised out.
pub fn statics(root: Die) -> Vec<Die> {
    let (mut all, mut spaces) = (Vec::new(), vec![root]);
    while let Some(space) = spaces.pop() {
        for child in space.children() {
            match child.tag {
                DW_TAG_namespace => spaces.push(child),
                DW_TAG_variable
                    if (has_place(child) || child.own(DW_AT_declaration).is_none())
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
    // After link-time optimisation, a function's source file is the unit of its origin.
    let homes = near.into_iter().flat_map(|die| [die.lineage().last().unwrap_or(die), die]);
    let mut found = homes.map(|die| in_unit(die.root())).find(|found| !found.is_empty()).unwrap_or_default();
    if found.is_empty() {
        found = info.roots().flat_map_iter(in_unit).collect();
        for is_better in [is_external, has_place] {
            if found.iter().any(|&(_, variable)| is_better(variable)) {
                found.retain(|&(_, variable)| is_better(variable));
            }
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
    // Another unit may have the place of the same variable.
    let with_place = |(name, variable): (String, Die<'a>)| {
        let is_same = |(own, other): &(String, Die<'a>)| {
            has_place(*other)
                && (other.lineage().any(|origin| origin == variable)
                    || (*own == name && is_external(variable) && is_external(*other)))
        };
        let elsewhere = || info.roots().flat_map_iter(in_unit).find_first(is_same);
        if has_place(variable) { variable } else { elsewhere().map_or(variable, |(_, other)| other) }
    };
    if found.len() > 1 {
        Err(found.iter().take(5).map(place).collect())
    } else {
        Ok(found.pop().map(with_place))
    }
}
