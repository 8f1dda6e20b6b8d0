//! Which process has which labels, in an agent's recording.

use std::sync::Arc;

use foldhash::fast::RandomState;
use hashbrown::HashMap;
use indexmap::IndexSet;

use crate::labels::Labels;
use crate::perfdata::extension::LabelList;
use crate::text::printable;

/// Sets are numbered from zero, which is the empty one.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct LabelsId(pub u32);

pub struct LabelSets {
    sets: IndexSet<Arc<Labels>, RandomState>,
    /// What all processes of the current recording have.
    common: LabelsId,
    by_pid: HashMap<u32, LabelsId>,
}

impl Default for LabelSets {
    fn default() -> Self {
        Self { sets: IndexSet::from_iter([Arc::default()]), common: LabelsId(0), by_pid: HashMap::new() }
    }
}

impl std::ops::Index<LabelsId> for LabelSets {
    type Output = Arc<Labels>;

    fn index(&self, id: LabelsId) -> &Arc<Labels> {
        &self.sets[id.0 as usize]
    }
}

impl LabelSets {
    pub(super) fn begin(&mut self, common: &LabelList) {
        self.by_pid.clear();
        self.common = self.intern(LabelsId(0), common);
    }

    pub(super) fn set(&mut self, pid: u32, own: &LabelList) {
        let id = self.intern(self.common, own);
        self.by_pid.insert(pid, id);
    }

    fn intern(&mut self, base: LabelsId, more: &LabelList) -> LabelsId {
        let mut labels = Labels::clone(&self[base]);
        let more = more.iter().filter(|(_, value)| !value.is_empty());
        labels.extend(more.map(|(name, value)| (printable(name).into(), printable(value).into())));
        LabelsId(self.sets.insert_full(Arc::new(labels)).0 as u32)
    }

    #[inline]
    pub fn of(&self, pid: u32) -> LabelsId {
        self.by_pid.get(&pid).copied().unwrap_or(self.common)
    }

    /// By [`LabelsId`].
    pub fn all(&self) -> impl ExactSizeIterator<Item = &Labels> {
        self.sets.iter().map(|labels| &**labels)
    }
}
