//! Back from lost quorum, or from an archive.
