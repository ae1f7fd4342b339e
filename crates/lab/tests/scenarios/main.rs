//! Users' stories on real hosts. Run them with `cargo xtask test`.

mod apply;
mod beside_kubeadm;
mod certificates;
mod control_planes;
mod demo;
mod diagnosis;
mod drop_in;
mod floating;
mod killed_setup;
mod lab_itself;
mod manual;
mod operator;
mod package;
mod recovery;
mod reset;
mod same_as_kubeadm;
mod soak;
mod upgrade;
