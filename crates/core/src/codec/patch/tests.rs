//! The expected results are those of kubeadm and `kubectl patch --local` 1.34.

use super::*;

fn read(files: &[(&str, &str)]) -> Result<(Patches, Vec<String>), Problem> {
    Patches::read(files.iter().map(|(name, text)| (name.into(), text.as_bytes().into())).collect())
}

fn pod() -> Value {
    json!({
        "apiVersion": "v1",
        "kind": "Pod",
        "metadata": {"name": "etcd", "finalizers": ["a", "b"], "labels": {"tier": "one"}},
        "spec": {
            "containers": [{
                "name": "etcd",
                "command": ["etcd", "--a", "--b"],
                "env": [{"name": "A"}, {"name": "B"}, {"name": "C"}],
                "ports": [{"containerPort": 53, "name": "udp"}, {"containerPort": 53, "name": "tcp"}],
            }],
            "volumes": [{"name": "data", "hostPath": {"path": "/data"}}],
        },
    })
}

fn patched(name: &str, text: &str) -> Result<Value, Problem> {
    read(&[(name, text)])?.0.apply(Target::Etcd, pod())
}

#[test]
fn files_apply_in_the_order_of_a_walk() {
    let append = |word| format!("[{{op: add, path: /metadata/finalizers/-, value: {word}}}]\n");
    let (patches, warnings) = read(&[
        ("p/etcd0+json.yaml", &(append("e") + "---\n# nothing\n---\n" + &append("f"))),
        ("p/etcd+json.json", &append("d")),
        ("p/etcd/etcd9+json.yaml", &append("c")),
        ("p/kube-scheduler+json.yaml", &append("other")),
        ("p/etcd.yml", "["),
        ("p/kubelet.yaml", "["),
        ("p/etcd1.yaml", ""),
    ])
    .unwrap();
    let result = patches.apply(Target::Etcd, pod()).unwrap();
    assert_eq!(result["metadata"]["finalizers"], json!(["a", "b", "c", "d", "e", "f"]));
    assert_eq!(warnings.len(), 3, "{warnings:?}");
    assert!(Patches::concerns("p/etcd.old.yaml".as_ref()));
    assert!(!Patches::concerns("etcd/etcd.yml".as_ref()));
}

#[test]
fn merged_lists_come_in_the_order_of_kubernetes() {
    for (change, expected) in [
        ("env: [{name: X}]", "XABC"),
        ("env: [{name: B}, {name: X}]", "ABXC"),
        ("env: [{name: X}, {name: B}]", "XABC"),
        ("env: [{name: C}, {name: A}]", "BCA"),
        ("env: [{name: B, $patch: delete}, {name: X}]", "XAC"),
        ("env: [{name: B, $patch: delete}, {name: B}]", "BAC"),
        ("env: [{name: X}, {$patch: replace}]", "X"),
        ("env: []", "ABC"),
        ("$setElementOrder/env: [{name: C}, {name: A}]", "BCA"),
        ("$setElementOrder/env: [{name: C}, {name: X}], env: [{name: X}]", "ABCX"),
    ] {
        let patch = format!("spec: {{containers: [{{name: etcd, {change}}}]}}");
        let result = patched("etcd.yaml", &patch).unwrap();
        let env = result["spec"]["containers"][0]["env"].as_array().unwrap();
        let names: String = env.iter().filter_map(|it| it["name"].as_str()).collect();
        assert_eq!(names, expected, "{change}");
    }
}

#[test]
fn each_type_does_what_it_does_in_kubeadm() {
    let container = |change| format!("spec: {{containers: [{{name: etcd, {change}}}]}}");
    for (name, patch, pointer, expected) in [
        ("", "metadata: {labels: {tier: null, a: b}}", "/metadata/labels", "{a: b}"),
        ("", "metadata: {labels: {$patch: replace, a: b}}", "/metadata/labels", "{a: b}"),
        ("", "metadata: {labels: {$patch: delete}}", "/metadata/labels", "{}"),
        ("", "metadata: {annotations: {a: b, c: null}}", "/metadata/annotations", "{a: b}"),
        ("", "metadata: {annotations: {$patch: replace, a: b}}", "/metadata/annotations", ""),
        ("", "metadata: {finalizers: [c, b]}", "/metadata/finalizers", "[c, a, b]"),
        ("", "metadata: {$deleteFromPrimitiveList/finalizers: [a]}", "/metadata/finalizers", "[b]"),
        ("", &container("command: [sh]"), "/spec/containers/0/command", "[sh]"),
        (
            "",
            &container("$deleteFromPrimitiveList/command: [--a]"),
            "/spec/containers/0/command",
            "[etcd, --b]",
        ),
        (
            "",
            &container("ports: [{containerPort: 53, name: dns}]"),
            "/spec/containers/0/ports",
            "[{containerPort: 53, name: dns}, {containerPort: 53, name: tcp}]",
        ),
        (
            "+strategic",
            "spec: {volumes: [{name: data, emptyDir: {}, $retainKeys: [name, emptyDir]}]}",
            "/spec/volumes",
            "[{name: data, emptyDir: {}}]",
        ),
        (
            "",
            "spec: {tolerations: [{key: a}]}\n---\nspec: {tolerations: [{key: b, $patch: delete}]}",
            "/spec/tolerations",
            "[{key: b}]",
        ),
        ("+merge", "spec: {volumes: [{name: x}]}", "/spec/volumes", "[{name: x}]"),
        (".x+merge", "metadata: {finalizers: [c]}", "/metadata/finalizers", "[c, a, b]"),
        ("+json", "[{op: replace, path: /spec/hostname, value: x}]", "/spec/hostname", "x"),
        ("+json", "[{op: remove, path: /metadata/finalizers/-1}]", "/metadata/finalizers", "[a]"),
        (
            "+json",
            "[{op: add, path: /metadata/finalizers/-2, value: x}]",
            "/metadata/finalizers",
            "[a, x, b]",
        ),
        ("+json", "[{op: test, path: /spec/hostname, value: null}]", "/spec/hostname", ""),
    ] {
        let result = patched(&format!("etcd{name}.yaml"), patch).unwrap();
        let found = result.pointer(pointer).cloned().unwrap_or_default();
        assert_eq!(Ok(found), yaml::parse(expected), "{patch}");
    }
}

#[test]
fn refusals_give_the_file_and_line_and_no_value() {
    let doubling: String =
        (0..99).map(|n| format!("---\n[{{op: copy, from: /spec, path: /spec/k{n}}}]\n")).collect();
    let sinking = "- {op: add, path: /a, value: {}}\n- {op: move, from: /spec, path: /a/a}\n\
                   - {op: move, from: /a, path: /spec}\n";
    for (name, patch, place, why) in [
        ("+jsn", "a: hunter2", "", "no known type"),
        ("", "hunter2", ":1", "must be a mapping"),
        ("", "- {op: remove, path: /hunter2}", ":1", "needs +json"),
        ("", "a: 1\nkind: hunter2", ":2", "the kind of the target"),
        ("", "$patch: delete", ":1", "the apiVersion of the target"),
        ("", "spec:\n  $patch: hunter2", ":2", "replace or delete"),
        ("", "spec:\n  containers:\n  - image: hunter2", ":3", "needs its name"),
        ("", "spec:\n  containers: {name: hunter2}", ":2", "must be a list"),
        ("", "spec:\n  $retainKeys: [a]\n  b: hunter2", ":2", "lacks b"),
        (
            "",
            "metadata:\n  $setElementOrder/finalizers: [a]\n  finalizers: [b]",
            ":2",
            "leaves out",
        ),
        ("+json", "a: hunter2", ":1", "must be a list"),
        ("+json", "\n- {op: hunter2}", ":2", "needs an op"),
        ("+json", "- {op: test, path: /kind, value: hunter2}", ":1", "tests for a value"),
        ("+json", "- {op: remove, path: /hunter2}", ":1", "does not exist"),
        ("+json", "- {op: replace, path: '', value: hunter2}", ":1", "not be a mapping"),
        ("+json", &doubling, "", "4 MiB"),
        ("+json", &sinking.repeat(99), "", "too deeply"),
    ] {
        let file = format!("etcd{name}.yaml");
        let message = patched(&file, patch).unwrap_err().to_string();
        assert!(message.starts_with(&format!("{file}{place}:")), "{message}");
        assert!(message.contains(why) && !message.contains("hunter2"), "{message}");
    }
    assert!(!format!("{:?}", read(&[("etcd.yaml", "a: hunter2")])).contains("hunter2"));
}

#[test]
fn the_digest_follows_meaning_alone() {
    let digest = |name, text| read(&[(name, text)]).unwrap().0.digest();
    let first = digest("a/etcd.yaml", "a: 1 # why\nb: x\n");
    assert_eq!(first, digest("b/etcd5+strategic.json", "\u{feff}{\r\n\t\"b\": \"x\", \"a\": 1}"));
    assert_ne!(first, digest("a/etcd.yaml", "a: 2\nb: x\n"));
    assert_ne!(first, digest("a/etcd+merge.yaml", "a: 1\nb: x\n"));
    assert_ne!(first, digest("a/kube-scheduler.yaml", "a: 1\nb: x\n"));
    assert_eq!(digest("a/etcd.yaml", "# nothing\n"), None);
}

#[test]
fn a_merged_list_holds_what_was_kept_or_given_once() {
    let mut random = fastrand::Rng::with_seed(1);
    for _ in 0..300 {
        let (mut changes, mut expected) = (Vec::new(), Vec::new());
        for name in ["A", "B", "C", "X", "Y"] {
            let set = json!({"name": name, "value": "set"});
            match random.u8(..3) {
                0 => changes.push(json!({"name": name, "$patch": "delete"})),
                1 => {
                    changes.push(set.clone());
                    expected.push(set);
                }
                _ => expected.extend((name < "X").then(|| json!({"name": name}))),
            }
        }
        random.shuffle(&mut changes);
        let patch = json!({"spec": {"containers": [{"name": "etcd", "env": changes}]}});
        let result = patched("etcd.json", &patch.to_string()).unwrap();
        let mut env = result["spec"]["containers"][0]["env"].as_array().unwrap().clone();
        let given = changes.iter().filter(|item| item["value"] == "set");
        assert!(env.iter().filter(|item| item["value"] == "set").eq(given), "{patch}");
        env.sort_by_key(|item| item["name"].to_string());
        assert_eq!(env, expected, "{patch}");
    }
}
