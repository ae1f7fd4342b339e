//! What every other module uses: problems, facts that may be unknown, and secrets.

pub mod fact;
pub mod kept;
pub mod problem;
pub mod secret;
pub mod words;
