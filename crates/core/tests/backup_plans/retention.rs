//! Which archives are kept, and which one a directory stands for.

use super::*;

#[test]
fn pruning() {
    assert_snapshot!(shown(&[
        ("with room to spare", |it| it.keep(3, &[1, 2])),
        ("with too many", |it| it.keep(2, &[1, 2, 3])),
        ("after the clock went back", |it| it.keep(1, &[-1, 1])),
        ("the look that follows", |it| {
            it.keep(2, &[0, 1]);
            it.facts.backup_conditions.existing_file =
                index(b"ours", now()).map(|it| Metadata::of(&it));
        }),
        ("beside what is not of the series", |it| {
            it.keep(1, &[1]);
            it.add(Kind::Whole, "cp1", 2, index(b"theirs", now()));
            it.add(Kind::Whole, "cp1", 3, Fact::Unknown("it is a symlink".into()));
            it.add(Kind::Whole, "cp1-b", 4, index(b"ours", now()));
            it.add(Kind::BeforeUpgrade, "cp1", 5, index(b"ours", now()));
            let renamed = "kubetide-backup-cp1-20260101T000000.000Z-good.tar";
            it.facts
                .series
                .insert(renamed.into(), index(b"ours", now()).map(|it| Metadata::of(&it)));
        }),
        ("when no new one can be taken", |it| {
            it.keep(1, &[1]);
            it.facts.backup_conditions.snapshot_source = Fact::Unknown("refused".into());
        }),
    ]));
}

/// As the node's timer would have left it, with etcd of this cluster ID.
fn scheduled(case: &mut Case, node: &str, age: i64, etcd: u64) {
    let snapshot = Some(Snapshot {
        cluster: ClusterId(etcd),
        revision: 1,
        members: Vec::new(),
        had_quorum: true,
    });
    let archive =
        index(b"ours", now()).map(|it| Index { snapshot, node: node.parse().unwrap(), ..it });
    case.add(Kind::Scheduled, node, age, archive);
    (case.is_scheduled, case.settings.keep) = (true, NonZeroUsize::new(2).unwrap());
}

#[test]
fn the_timer_and_encryption() {
    fn bucket(name: &str) -> Destination {
        Destination::File(format!("s3://ops/{name}").parse().unwrap())
    }
    assert_snapshot!(shown(&[
        ("after three nodes took turns", |it| {
            [("cp2", 1), ("cp3", 2), ("cp1", 3)]
                .into_iter()
                .for_each(|(node, age)| scheduled(it, node, age, 7));
            it.add(Kind::Whole, "cp1", 9, index(b"ours", now()));
        }),
        ("with an age to keep", |it| {
            (1..5).for_each(|age| scheduled(it, "cp1", age, 7));
            it.settings.keep_for = std::time::Duration::from_hours(72);
        }),
        ("as a restored copy", |it| (1..3).for_each(|age| scheduled(it, "cp1", age, 8))),
        ("onto a mount of another machine", |it| (
            it.is_scheduled,
            it.facts.backup_conditions.is_remote
        ) = (true, true)),
        ("there, with a recipient", |it| {
            (it.is_scheduled, it.facts.backup_conditions.is_remote) = (true, true);
            it.settings.recipients = vec!["age1x".parse().unwrap()];
        }),
        ("there by hand", |it| it.facts.backup_conditions.is_remote = true),
        ("into a bucket by hand", |it| (it.to, it.facts.backup_conditions.is_remote) =
            (bucket("a.tar"), true)),
        ("encrypted for nobody", |it| it.to = bucket("a.tar.zst.age")),
    ]));
}

#[test]
fn a_directory_stands_for_its_newest_archive_unless_that_is_ambiguous() {
    let mut case = Case::new();
    assert!(backup::newest(&case.facts.series).is_err());
    [("cp3", 2), ("cp1", 1), ("cp2", 3)]
        .into_iter()
        .for_each(|(node, age)| scheduled(&mut case, node, age, 7));
    assert!(backup::newest(&case.facts.series).unwrap().contains("-cp1-"));
    scheduled(&mut case, "cp1", 0, 8);
    assert!(backup::newest(&case.facts.series).is_ok(), "it has been recovered");
    scheduled(&mut case, "cp2", 4, 8);
    assert!(backup::newest(&case.facts.series).unwrap_err().summary.contains("several clusters"));
}

#[test]
fn a_degraded_archive_never_displaces_a_whole_one() {
    let taken = |had_quorum| {
        let snapshot =
            Some(Snapshot { cluster: ClusterId(7), revision: 1, members: Vec::new(), had_quorum });
        let key = Entry::new(Role::Pki, Some("/srv/pki/ca.key".into()), 0, 0o600, String::new());
        index(b"ours", days_ago(1)).map(|index| Index { snapshot, entries: vec![key], ..index })
    };
    let degradations: [Change; 4] = [
        |it| {
            it.facts.backup_conditions.snapshot_source = Fact::Known(SnapshotSource {
                database_bytes: 1,
                has_quorum: false,
                cluster: ClusterId(7),
            })
        },
        |it| it.facts.backup_conditions.is_api_down = true,
        |it| it.sources.gathered.omitted = ["/a is gone".into()].into(),
        |it| it.sources.gathered.files.retain(|path, _| path != "/srv/pki/ca.key"),
    ];
    for degrade in degradations {
        let mut case = Case::new();
        case.keep(1, &[]);
        case.add(Kind::Whole, "cp1", 2, taken(true));
        assert!(case.shown().contains("it deletes"));
        degrade(&mut case);
        assert!(
            !case.shown().contains("it deletes") && case.shown().contains("stays: "),
            "{}",
            case.shown()
        );
        case.onto(taken(true));
        assert!(case.shown().contains("will not be replaced"), "{}", case.shown());
    }
    let mut healed = Case::new();
    healed.keep(2, &[]);
    let whole = taken(true).map(|mut index| {
        index.entries = Vec::from_iter(
            healed
                .sources
                .gathered
                .files
                .keys()
                .map(|path| Entry::new(Role::Pki, Some(path.clone()), 0, 0, String::new())),
        );
        index
    });
    healed.add(Kind::Whole, "cp1", 2, whole);
    healed.add(Kind::Whole, "cp1", 1, taken(false));
    assert!(
        healed.shown().contains("it deletes kubetide-backup-cp1-20260309T120000.250Z.tar.zst\n"),
        "{}",
        healed.shown()
    );
}
