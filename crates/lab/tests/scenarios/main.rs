//! Users' stories on real hosts. Run them with `cargo xtask test`.

mod lab_itself;
