//! What a backup archive holds.
