//! Reaches files as root without being led astray by other users. All paths that are not prof's own go through here.

mod draft;
pub mod mapped;
mod place;
mod private;

pub use self::draft::{Draft, write_atomically};
pub use self::place::{Place, create, open, open_in, read_at_most};
pub use self::private::{PrivateCache, cache_home, check_private, make_private_folder};
