//! What is known of a function's frame at one instruction, as its code is followed from the start.

use profiler_common::cpu::Cpu;
use profiler_common::rule::{Rule, Slot, kind};

/// Where the caller's value of a register is.
#[derive(Clone, Copy, PartialEq)]
enum Saved {
    InPlace,
    /// In bytes from the CFA.
    At(i64),
    Lost,
}

#[derive(Clone, Copy)]
pub struct State {
    cpu: Cpu,
    /// The CFA less the stack pointer, and less the frame pointer, where known.
    from_sp: Option<i64>,
    from_fp: Option<i64>,
    /// Of the frame pointer, `rbx` and the return address.
    saved: [Saved; 3],
    /// The register that was last set to a constant, and that constant.
    constant: Option<(u8, i64)>,
    is_root: bool,
}

impl State {
    pub fn on_entry(cpu: Cpu) -> Self {
        let pushed = if cpu.has_link_register() { 0 } else { cpu.word_bytes() };
        let return_address = if pushed == 0 { Saved::InPlace } else { Saved::At(-pushed) };
        let saved = [Saved::InPlace, Saved::InPlace, return_address];
        Self { cpu, from_sp: Some(pushed), from_fp: None, saved, constant: None, is_root: false }
    }

    pub fn root(cpu: Cpu) -> Self {
        Self { is_root: true, ..Self::on_entry(cpu) }
    }

    /// On x86, for a rule that counts from the stack pointer.
    pub fn with_rule(cpu: Cpu, rule: Rule) -> Option<Self> {
        let mut state = Self { from_sp: Some(rule.offset()), ..Self::on_entry(cpu) };
        for (saved, slot) in state.saved.iter_mut().zip([rule.fp_slot(), rule.bx_slot()]) {
            *saved = match slot {
                Slot::UNCHANGED => Saved::InPlace,
                Slot::LOST => Saved::Lost,
                Slot(words) => Saved::At(i64::from(words) * cpu.word_bytes()),
            };
        }
        (state.rule() == rule).then_some(state)
    }

    /// The CFA less the stack pointer.
    pub fn stack_depth(&self) -> Option<i64> {
        self.from_sp
    }

    pub fn has_frame_pointer(&self) -> bool {
        self.from_fp.is_some()
    }

    pub fn rule(&self) -> Rule {
        let (cpu, word) = (self.cpu, self.cpu.word_bytes());
        let slots = |anchor: i64| {
            [self.saved[0], self.saved[1]].map(|saved| match saved {
                Saved::InPlace => Slot::UNCHANGED,
                Saved::At(place) => Slot::at_byte_offset(cpu, place - anchor),
                Saved::Lost => Slot::LOST,
            })
        };
        let from = |register, depth: i64, place: i64| {
            Rule::from_register(cpu, register, depth + place + word, -place - word, slots(place + word))
        };
        match (self.saved[2], self.from_fp, self.from_sp, cpu.link_register()) {
            _ if self.is_root => Rule::ROOT,
            (Saved::At(place), Some(depth), ..) => from(cpu.fp(), depth, place),
            // Go stores its return address before it makes room for it.
            (Saved::At(place), _, Some(depth @ 0..), link) if depth + place >= 0 || link.is_some() => {
                from(cpu.sp(), depth, place)
            }
            (Saved::InPlace, _, Some(depth @ 0..0x8000_0000), Some(link)) => {
                let [fp, bx] = slots(0);
                Rule::new(kind::RETURN_IN_REGISTER, link, depth as i32).with_slots(fp, bx)
            }
            _ => Rule::MISSING,
        }
    }

    /// `to = from + offset`
    pub fn copy(&mut self, to: u8, from: u8, offset: i64) {
        let depth = self.place(from, offset).map(|place| -place);
        self.overwrite(to);
        if let Some(own) = self.depth(to) {
            *own = depth;
        }
    }

    pub fn store(&mut self, register: u8, base: u8, offset: i64) {
        if let Some(place) = self.place(base, offset)
            && let Some(saved @ Saved::InPlace) = self.saved(register)
        {
            *saved = Saved::At(place);
        }
    }

    pub fn load(&mut self, register: u8, base: u8, offset: i64) {
        let place = self.place(base, offset).map(Saved::At);
        self.overwrite(register);
        if let Some(saved) = self.saved(register).filter(|saved| Some(**saved) == place) {
            *saved = Saved::InPlace;
        }
    }

    pub fn set(&mut self, register: u8, value: i64) {
        self.overwrite(register);
        self.constant = Some((register, value));
    }

    pub fn value_of(&self, register: u8) -> Option<i64> {
        self.constant.filter(|&(own, _)| own == register).map(|(_, value)| value)
    }

    pub fn overwrite(&mut self, register: u8) {
        self.constant.take_if(|(own, _)| *own == register);
        if let Some(depth) = self.depth(register) {
            *depth = None;
        }
        if let Some(saved @ Saved::InPlace) = self.saved(register) {
            *saved = Saved::Lost;
        }
    }

    /// How far from the CFA an address is. The bound keeps all sums of these from overflowing.
    fn place(&mut self, base: u8, offset: i64) -> Option<i64> {
        Some(offset - (*self.depth(base)?)?).filter(|place| place.abs() < 1 << 40)
    }

    fn depth(&mut self, register: u8) -> Option<&mut Option<i64>> {
        let both = [(self.cpu.sp(), &mut self.from_sp), (self.cpu.fp(), &mut self.from_fp)];
        both.into_iter().find(|(own, _)| *own == register).map(|(_, depth)| depth)
    }

    fn saved(&mut self, register: u8) -> Option<&mut Saved> {
        let followed = [Some(self.cpu.fp()), self.cpu.bx(), self.cpu.link_register()];
        Some(&mut self.saved[followed.iter().position(|&own| own == Some(register))?])
    }
}
