//! Reading, writing and patching documents and values.

pub mod duration;
pub mod json;
pub mod jsonpath;
pub mod merge;
pub mod patch;
pub(crate) mod text;
pub mod yaml;
