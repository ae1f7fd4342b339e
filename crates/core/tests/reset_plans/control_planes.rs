//! Hosts with etcd or an API server.

use super::*;

#[test]
fn a_last_control_plane() {
    let mut host = Host::control_plane(OWN_ETCD).with_etcd(&["10.0.0.1"]);
    host.has("/var/lib/etcd", "backup.db");
    host.has("/var/lib/kubetide/set-aside", "cluster-older");
    assert_snapshot!(host.shown());
}

#[test]
fn a_control_plane_whose_peers_do_not_answer() {
    let host = Host::control_plane(OWN_ETCD).with_etcd(&["10.0.0.1", "10.0.0.2"]);
    assert_snapshot!(host.shown());
    let layout =
        Layout::locate(&host.reset.config, &host.facts.stored, &host.layout_facts).unwrap();
    let asked = host.facts.etcd.access(layout.stacked_etcd().unwrap()).hints;
    assert_eq!(list(asked), "https://10.0.0.1:2379, https://10.0.0.2:2379");
}

#[test]
fn kubetides_own_keys_go_with_the_clusters() {
    let mut host = Host::worker();
    host.has("/etc/kubernetes/pki", "kubetide-encryption.yaml kubetide-signer.crt");
    host.reset.destroy_cluster = true;
    let shown = host.shown();
    assert!(
        shown.contains("pki: ca.crt, kubetide-encryption.yaml, kubetide-signer.crt"),
        "{shown}"
    );
}

#[test]
fn keys_that_were_supplied_to_init_are_never_deleted() {
    let text = include_str!("../stored/record-1.json");
    for (dir, expected) in [
        ("/srv/certs", "/srv/certs/ca.key\n     because it was there before init"),
        ("/etc/kubernetes/pki", "move the keys that were supplied"),
    ] {
        let mut record: Record = kubetide_core::state::decode("record-1.json", text).unwrap();
        record.ca_file = format!("{dir}/ca.crt").into();
        record.before.files =
            ["ca.crt", "ca.key"].map(|name| format!("{dir}/{name}").into()).into();
        let mut host = Host::worker();
        host.has(dir, "ca.crt ca.key sa.key");
        (host.facts.stored.record, host.reset.destroy_cluster) = (Some(record), true);
        let shown = host.shown();
        assert!(
            shown.contains(expected) && shown.contains(&format!("keys in {dir}: sa.key\n")),
            "{shown}"
        );
    }
}

#[test]
fn a_cluster_that_is_being_destroyed() {
    let mut host = Host::control_plane(OWN_ETCD).with_etcd(&["10.0.0.1", "10.0.0.2"]);
    host.reset.destroy_cluster = true;
    assert_snapshot!(host.shown());
}

#[test]
fn without_a_manifest_only_its_own_address_proves_whose_the_data_is() {
    for (address, is_moved) in [("10.0.0.1", true), ("10.9.9.9", false)] {
        let mut host = Host::control_plane(OWN_ETCD).with_etcd(&[address]);
        host.layout_facts.files.0.remove(&manifest_path("etcd"));
        let plan = host.shown();
        assert_eq!(plan.contains("data from /var/lib/etcd"), is_moved, "{plan}");
        assert_eq!(plan.contains("stays: /var/lib/etcd"), !is_moved, "{plan}");
    }
}

#[test]
fn a_control_plane_with_external_etcd() {
    let mut host = Host::control_plane("https://10.0.0.1:2379");
    host.has("/var/lib/etcd", "member");
    host.layout_facts.has_etcd_service = true;
    assert_snapshot!(host.shown());
}

#[test]
fn a_stopped_api_server_leaves_the_service_without_a_write_to_an_external_etcd() {
    let mut host = Host::control_plane("https://10.0.0.9:2379");
    let (own, access) = ([10, 0, 0, 1].into(), ApiAccess::file("/admin.conf"));
    host.facts.api_servers = Some(ApiServers { own, ready: [[10, 0, 0, 2].into()].into(), access });
    let plan = host.plan().unwrap();
    let mut steps = plan.tasks().iter().map(|task| &task.step);
    steps.find(|step| step.summary().kind == "remove-api-server");
    let Some(Step::Cluster(_, ClusterStep::RemoveEndpoints(removal))) = steps.next() else {
        panic!("{}", host.shown());
    };
    assert_eq!((&removal.addresses, &removal.etcd), (&[own].into(), &None));
}

#[test]
fn a_standalone_etcd_pod() {
    let mut host = Host::clean().with_etcd(&["10.0.0.1"]);
    let refusal = host.shown();
    host.reset.abandon_etcd = true;
    assert_snapshot!(format!("{refusal}\n\nWith --abandon-etcd:\n{}", host.shown()));
}

#[test]
fn a_single_phase_keeps_no_journal_and_strands_no_voter() {
    let phase = |name, addresses: &[&str]| {
        let mut host = Host::control_plane(OWN_ETCD).with_etcd(addresses);
        reset::select(Phase(name), &mut host.reset.config);
        host
    };
    let has = |host: &Host, text| assert!(host.shown().contains(text), "{}", host.shown());
    assert!(phase("remove-etcd-member", &["10.0.0.1"]).plan().unwrap().is_empty());
    has(&phase("cleanup-node", &["10.0.0.1"]), "move the cluster's data from /var/lib/etcd");

    let mut one_of_two = phase("cleanup-node", &["10.0.0.1", "10.0.0.2"]);
    has(&one_of_two, "refused: cannot leave etcd");
    one_of_two.reset.abandon_etcd = true;
    has(&one_of_two, "move the cluster's data from /var/lib/etcd");
    (one_of_two.reset.abandon_etcd, one_of_two.reset.destroy_cluster) = (false, true);
    has(&one_of_two, "delete the cluster's data in /var/lib/etcd");
}

#[test]
fn a_member_that_stays_listed_stops_only_if_the_others_can_do_without_it() {
    let plan = |healthy: u64, abandon_etcd| {
        let addresses = ["10.0.0.1", "10.0.0.2", "10.0.0.3"];
        let mut host = Host::control_plane(OWN_ETCD).with_etcd(&addresses);
        let members = host.facts.etcd.on_disk.clone().and_then(|disk| disk.members);
        let probed = |member: Member| Probed {
            health: if member.id.0 <= healthy {
                Health::Healthy
            } else {
                Health::Unreachable("off".into())
            },
            member: Member { learner: false, ..member },
        };
        host.facts.etcd.status = Fact::Known(MemberStatus {
            cluster: ClusterId(7),
            members: members.into_iter().flatten().map(probed).collect(),
            confirmed: true,
            leader: None,
            lock: LockState::Free,
            joining: None,
        });
        host.reset.config.skip_phases = vec!["remove-etcd-member".into()];
        host.reset.abandon_etcd = abandon_etcd;
        host.shown()
    };
    let (safe, unsafe_stop) = (plan(3, false), plan(2, false));
    assert!(safe.contains("membership lock") && safe.contains("keeps its quorum"), "{safe}");
    assert!(
        unsafe_stop.starts_with("refused: removing cp1 would cost etcd its quorum"),
        "{unsafe_stop}"
    );
    assert!(!plan(2, true).starts_with("refused"));
}
