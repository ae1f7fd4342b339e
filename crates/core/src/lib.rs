//! kubetide's rules. Nothing here does I/O or reads the clock: facts, intent and the time come in
//! as arguments, and plans, files and cluster objects go out as plain data.

pub mod fact;
pub mod problem;
pub mod secret;

pub use fact::Fact;
pub use problem::Problem;
pub use secret::Secret;
