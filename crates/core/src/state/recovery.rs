//! How far a recovery or a restore has come.
