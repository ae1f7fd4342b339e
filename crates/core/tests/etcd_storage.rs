//! Defragmenting etcd, and ending NOSPACE.
#![cfg(test)]

#[expect(dead_code, reason = "the other tests use the rest")]
mod support;
#[path = "support/view.rs"]
mod view;

use kubetide_core::Code;
use kubetide_core::etcd::MemberId;
use kubetide_core::health::{ClusterView, MemberStats};
use kubetide_core::plan::Plan;
use kubetide_core::planner::etcd_storage::Storage;
use kubetide_core::step::{EtcdStep, Step};
use view::{cluster, etcd};

const NOSPACE: &str = "memberID:1 alarm:NOSPACE";

/// Each member's size and what it uses of that, in MiB of a quota of 1024.
fn with_sizes(members: &str, sizes: [(u64, u64); 3], alarms: &[&str]) -> ClusterView {
    let mut view = cluster(members, 3);
    for (id, (size, used)) in (1..).zip(sizes) {
        let stats = MemberStats {
            database_bytes: size << 20,
            used_bytes: used << 20,
            alarms: alarms.iter().map(ToString::to_string).collect(),
            ..MemberStats::default()
        };
        etcd(&mut view).stats.insert(MemberId(id), stats);
    }
    view
}

fn storage<'a>(view: &'a ClusterView, done: &'a [Step]) -> Storage<'a> {
    Storage { view, done, hostname: "cp1" }
}

fn defragmented(plan: &Plan) -> Vec<u64> {
    let id = |step: &Step| match step {
        Step::Etcd(_, EtcdStep::Defragment { id, .. }) => Some(id.0),
        _ => None,
    };
    plan.tasks().iter().filter_map(|task| id(&task.step)).collect()
}

#[test]
fn members_are_defragmented_where_it_pays_and_the_leader_last() {
    let mut view = with_sizes("VVV", [(400, 100), (150, 100), (400, 100)], &[]);
    etcd(&mut view).status.leader = Some(MemberId(1));
    assert_eq!(defragmented(&storage(&view, &[]).defragment(false).unwrap()), [3, 1]);
    assert_eq!(defragmented(&storage(&view, &[]).defragment(true).unwrap()), [2, 3, 1]);
}

#[test]
fn no_member_is_paused_while_another_is_down() {
    let view = with_sizes("VVv", [(400, 100); 3], &[]);
    assert_eq!(storage(&view, &[]).defragment(false).unwrap_err().code, Code::QuorumAtRisk);
}

#[test]
fn nospace_is_disarmed_only_once_there_is_room() {
    let mut full = with_sizes("VVV", [(1024, 1000); 3], &[NOSPACE]);
    assert_eq!(defragmented(&storage(&full, &[]).make_room(None)).len(), 3);
    assert_eq!(storage(&full, &[]).disarm().unwrap_err().code, Code::EtcdAlarm);

    let compacted = [etcd(&mut full).access.step(EtcdStep::Compact)];
    let plan = storage(&full, &compacted).make_room(None);
    assert!(plan.is_empty());
    assert_eq!(plan.unchecked[0].code, Code::EtcdAlarm);

    let freed = with_sizes("VVV", [(200, 200); 3], &[NOSPACE]);
    let plan = storage(&freed, &compacted).make_room(None);
    assert!(matches!(plan.tasks()[0].step, Step::Etcd(_, EtcdStep::Disarm(_))));
}
