//! Tells which of the code that was followed past a call can be believed.
//!
//! A call may not return, or may pop its arguments. What follows it then has the wrong depth of stack, which
//! shows where that code returns, or joins code whose depth is known.

/// The code that was reached from after one call or jump, without passing another.
#[derive(Clone, Copy, PartialEq)]
pub struct Stretch(usize);

/// What is reached from a function's start.
pub const CERTAIN: Stretch = Stretch(0);

#[derive(Clone, Copy, Default)]
struct Evidence {
    /// The stretch that has the call. It has a lower number.
    parent: usize,
    is_confirmed: bool,
    is_contradicted: bool,
}

pub struct Stretches {
    all: Vec<Evidence>,
    /// Pairs that agree where they join.
    agreements: Vec<[usize; 2]>,
}

impl Stretches {
    pub fn new() -> Self {
        Self { all: vec![Evidence { is_confirmed: true, ..Evidence::default() }], agreements: Vec::new() }
    }

    pub fn following(&mut self, parent: Stretch) -> Stretch {
        self.all.push(Evidence { parent: parent.0, ..Evidence::default() });
        Stretch(self.all.len() - 1)
    }

    /// A return is a meeting with [`CERTAIN`].
    pub fn meet(&mut self, Stretch(one): Stretch, Stretch(other): Stretch, agree: bool) {
        if agree {
            self.agreements.push([one, other]);
        } else {
            self.all[one].is_contradicted = true;
            self.all[other].is_contradicted = true;
        }
    }

    /// Gives a test for those that may be wrong.
    pub fn judge(mut self) -> impl Fn(Stretch) -> bool {
        for [mut one, other] in self.agreements {
            // The right depth here means the right depth at each call on the way.
            while self.all[other].is_confirmed && !self.all[one].is_confirmed {
                self.all[one].is_confirmed = true;
                one = self.all[one].parent;
            }
        }
        // Any of the calls on the way may be to blame, and with it all that follows.
        let mut wrong: Vec<bool> =
            self.all.iter().map(|own| own.is_contradicted && !own.is_confirmed).collect();
        for (number, own) in self.all.iter().enumerate().rev() {
            wrong[own.parent] |= wrong[number] && !self.all[own.parent].is_confirmed;
        }
        for (number, own) in self.all.iter().enumerate() {
            wrong[number] |= wrong[own.parent];
        }
        move |Stretch(number)| wrong[number]
    }
}
