//! A cluster as `status` and `doctor` see it.

use std::collections::BTreeMap;

use kubetide_core::Fact;
use kubetide_core::etcd::{Health, MemberId, Probed};
use kubetide_core::health::{ApiView, ClusterView, EtcdView, ServerView};
use kubetide_core::kube::ApiAccess;

/// `V` is a healthy voter, `v` a dead one and `l` a learner. The first `nodes` of them have a Node.
pub fn cluster(members: &str, nodes: u8) -> ClusterView {
    let probed = |(machine, letter): (u8, char)| Probed {
        member: crate::support::member(
            MemberId(machine.into()),
            &format!("cp{machine}"),
            machine,
            letter == 'l',
        ),
        health: if letter == 'V' {
            Health::Healthy
        } else {
            Health::Unreachable("no answer".into())
        },
    };
    let status = crate::support::status((1..).zip(members.chars()).map(probed).collect());
    let serving = status.members.iter().filter(|probed| probed.is_healthy_voter());
    ClusterView {
        servers: serving
            .map(|probed| {
                ((probed.member.address().expect("it has one"), 6443).into(), ServerView::default())
            })
            .collect(),
        api: Fact::Known(ApiView {
            access: ApiAccess::file("/admin.conf"),
            version: None,
            nodes: (1..=nodes)
                .map(|machine| crate::support::node(&format!("cp{machine}"), machine, true))
                .collect(),
            status_entries: Vec::new(),
            agents: None,
        }),
        etcd: Fact::Known(EtcdView {
            access: crate::support::etcd_access(),
            status,
            ports: BTreeMap::new(),
            stats: BTreeMap::new(),
            quota_bytes: 1 << 30,
            watched: BTreeMap::new(),
        }),
        ..ClusterView::default()
    }
}

pub fn etcd(view: &mut ClusterView) -> &mut EtcdView {
    let Fact::Known(etcd) = &mut view.etcd else { panic!("it has etcd") };
    etcd
}
