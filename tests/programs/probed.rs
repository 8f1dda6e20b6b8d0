//! Strings, enums and generics, and a panic that passes through a function.

use std::hint::black_box;

mod shop {
    use std::hint::black_box;

    #[derive(Clone, Copy)]
    pub enum State {
        Open,
        Closed,
    }

    #[inline(never)]
    #[allow(clippy::ptr_arg)]
    pub fn handle(name: &str, owner: &String, state: State, id: u32) -> usize {
        black_box(name).len() + black_box(owner).len() + black_box(state) as usize + black_box(id) as usize
    }

    #[inline(never)]
    pub fn twice<T: Copy + std::ops::Add<Output = T>>(value: T) -> T {
        black_box(value) + value
    }

    #[inline(never)]
    pub fn check(value: u32) -> u32 {
        assert!(black_box(value) != 1);
        value * 10
    }
}

fn main() {
    std::panic::set_hook(Box::new(|_| {}));
    black_box(shop::State::Open);
    black_box(shop::handle(black_box("two\0words"), black_box(&"owner".to_owned()), black_box(shop::State::Closed), black_box(7)));
    black_box((shop::twice(black_box(3u8)), shop::twice(black_box(-4i64))));
    let caught = (0..3).filter(|&value| std::panic::catch_unwind(|| black_box(shop::check(black_box(value)))).is_err());
    println!("caught {}", caught.count());
}
