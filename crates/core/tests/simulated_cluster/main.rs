//! Every operation that stops an etcd member, on made-up clusters of one to seven, through the real
//! engine, planners, permit and guard. A failure prints its seed and all that led to it.

mod backend;
mod concurrent;
mod etcd;
mod executor;
mod fixtures;
mod host;
mod invariants;
mod kubelet;
mod lock;
mod membership;
mod observer;
mod quorum;
mod restart_observer;
mod scenario;
mod simulation;
mod steps;
#[path = "../support/mod.rs"]
mod support;
mod world;
