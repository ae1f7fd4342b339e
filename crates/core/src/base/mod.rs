//! What every other module uses: problems, facts that may be unknown, and secrets.

pub(crate) mod fact;
pub(crate) mod kept;
pub(crate) mod problem;
pub(crate) mod secret;
pub mod words;
