//! Renewing certificates.
