//! How far an upgrade has come.
