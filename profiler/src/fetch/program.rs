//! Builds the instructions of one site.

use profiler_common::cpu::native::pt_regs_index;
use profiler_common::fetch::{FAULTS_OFFSET, Instruction, op, operator};

use crate::expr::Expr;
use crate::tracepoint::Field;

#[derive(Clone, Debug)]
pub struct Program {
    /// Without its last, [`op::END`].
    pub code: Vec<Instruction>,
    /// The size of the record before its texts.
    pub fixed_bytes: u16,
    /// Tells its site's marks from those of others.
    pub site_id: i32,
}

/// What a mark stands for.
#[derive(Clone, Copy)]
pub enum Mark {
    /// A call that has begun. Its word is the return address, which tells it from one that an exception left.
    Call,
    /// A jump back to a function's first instruction.
    Loop,
    /// What a register held at the entry.
    Register(u8),
}

impl Program {
    pub fn new(fixed_bytes: usize) -> Self {
        Self {
            code: Vec::new(),
            site_id: 0,
            fixed_bytes: fixed_bytes.max(FAULTS_OFFSET + 4).next_multiple_of(4) as u16,
        }
    }

    /// Whether it may drop a hit, so that counting the hits takes BPF.
    pub fn is_selective(&self) -> bool {
        self.code.iter().any(|instruction| matches!(instruction.op, op::REQUIRE | op::REQUIRE_MARK))
    }

    fn add(&mut self, op: u8, size: u8, offset: u16, value: i32) {
        self.code.push(Instruction { op, size, offset, value });
    }

    fn push(&mut self, expr: &Expr) {
        match expr {
            &Expr::Constant(number) => match i32::try_from(number.cast_signed()) {
                Ok(small) => self.add(op::CONSTANT, 0, 0, small),
                Err(_) => {
                    self.add(op::CONSTANT, 0, 0, (number >> 32) as i32);
                    self.add(op::WIDEN, 0, 0, number as i32);
                }
            },
            &Expr::Register(number) => self.add(op::CONTEXT, 8, 8 * pt_regs_index(number) as u16, 0),
            Expr::Static(_) => unreachable!("sites replace these"),
            &Expr::Context { offset, size } => self.add(op::CONTEXT, size, offset, 0),
            Expr::Load(address, size) => {
                self.push(address);
                self.add(op::LOAD, *size, 0, 0);
            }
            Expr::Binary(operator, sides) => {
                sides.iter().for_each(|side| self.push(side));
                self.add(op::BINARY, *operator, 0, 0);
            }
            &Expr::Field { offset, size } => self.add(op::FIELD, size, offset, 0),
            Expr::Matches(place, pattern) => {
                self.push(place);
                self.add(op::MATCH, 0, 0, pattern.len() as i32 + 1);
                self.code.extend(pattern);
                self.add(op::MATCH_END, 0, 0, 0);
            }
            Expr::AtEntry(register, frame) => {
                self.use_mark(op::RECALL, Mark::Register(*register), std::slice::from_ref(frame))
            }
            Expr::ThreadName => self.add(op::THREAD_NAME, 0, 0, 0),
            Expr::ThreadId => self.add(op::THREAD_ID, 0, 0, 0),
            Expr::Cpu => self.add(op::CPU, 0, 0, 0),
        }
    }

    fn pop_into(&mut self, op: u8, size: u8, field: &Field) {
        self.add(op, size, field.offset as u16, field.fault_bit.unwrap_or(0).into());
    }

    pub fn store(&mut self, number: &Expr, field: &Field) {
        self.push(number);
        self.pop_into(op::STORE, field.size as u8, field);
    }

    pub fn store_text(&mut self, address: &Expr, length: &Expr, ends_at_nul: bool, field: &Field) {
        self.push(address);
        self.push(length);
        self.pop_into(op::TEXT, ends_at_nul.into(), field);
    }

    pub fn copy_context(&mut self, length: &Expr) {
        self.push(length);
        self.add(op::COPY, 0, 0, 0);
    }

    pub fn require(&mut self, condition: &Expr) {
        self.push(condition);
        self.add(op::REQUIRE, 0, 0, 0);
    }

    fn use_mark(&mut self, op: u8, mark: Mark, operands: &[Expr]) {
        let kind = match mark {
            Mark::Call => 62,
            Mark::Loop => 63,
            Mark::Register(number) => number.into(),
        };
        operands.iter().for_each(|operand| self.push(operand));
        self.add(op, 0, 0, self.site_id << 6 | kind);
    }

    pub fn mark(&mut self, mark: Mark, frame_and_word: &[Expr; 2]) {
        self.use_mark(op::MARK, mark, frame_and_word);
    }

    /// Goes on only if there is no such mark.
    pub fn forbid_mark(&mut self, mark: Mark, frame_and_word: &[Expr; 2]) {
        self.use_mark(op::TAKE_MARK, mark, frame_and_word);
        self.push(&Expr::Constant(0));
        self.add(op::BINARY, operator::EQUAL, 0, 0);
        self.add(op::REQUIRE, 0, 0, 0);
    }

    /// Goes on only if there is such a mark, and gives `field` the time since it.
    pub fn require_mark(&mut self, mark: Mark, frame_and_word: &[Expr; 2], field: &Field) {
        self.use_mark(op::TAKE_MARK, mark, frame_and_word);
        self.add(op::REQUIRE_MARK, 0, 0, 0);
        self.pop_into(op::STORE, field.size as u8, field);
    }
}
