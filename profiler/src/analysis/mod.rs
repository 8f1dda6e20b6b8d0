//! Interned stacks, and what is computed on them. Nothing here reads or writes a file.

mod branches;
pub mod comparison;
pub mod contention;
pub mod durations;
mod fading;
mod fan;
pub mod matching;
pub mod named;
pub mod naming;
pub mod paths;
mod profile;
pub mod scheduling;
mod selection;
mod spots;
mod stacks;
mod table;
mod tree;

pub use self::branches::{Branch, BranchOptions, Branches, Order};
pub use self::fading::Fading;
pub use self::fan::{Fan, Spoke};
pub use self::profile::{Group, Grouping, Hit, Profile, Weight};
pub use self::selection::Selection;
pub use self::spots::{Spot, Spots};
pub use self::stacks::{RawStack, StackId, StackList, Stacks};
pub use self::table::{Column, Row, Table, TableOptions};
pub use self::tree::{CallTree, Label, NodeId, WeighedStack};
