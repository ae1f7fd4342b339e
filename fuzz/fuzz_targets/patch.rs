//! A patched Pod is a Pod that can be written and read, whatever the file holds and whichever type
//! its name gives. Spelling changes nothing, and a merge patch has nothing to do a second time.
#![no_main]

use kubetide_core::codec::patch::{Patches, Target};
use kubetide_core::codec::yaml;
use serde_json::{Value, json};

fn pod() -> Value {
    json!({
        "apiVersion": "v1",
        "kind": "Pod",
        "metadata": {"finalizers": ["a", "b"], "labels": {"a": "b"}},
        "spec": {
            "containers": [{
                "name": "a",
                "command": ["a", "b"],
                "env": [{"name": "a"}, {"name": "b"}, {"name": "c"}],
                "ports": [{"containerPort": 1}, {"containerPort": 2}, {"containerPort": 1}],
            }],
            "volumes": [{"name": "a", "hostPath": {"path": "/a"}}],
        },
    })
}

fn read(format: &str, bytes: &[u8]) -> Option<Patches> {
    let file = (format!("etcd+{format}.yaml").into(), bytes.to_vec());
    Patches::read(vec![file]).ok().map(|(patches, _)| patches)
}

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let Ok(stream) = yaml::parse_stream("", bytes) else { return };
    let documents = stream.documents.iter().map(|document| yaml::to_string(&document.value));
    let respelled = documents.collect::<Vec<_>>().join("---\n");
    for format in ["strategic", "merge", "json"] {
        let Some(patches) = read(format, bytes) else { continue };
        let same = read(format, respelled.as_bytes()).expect("the same patches are accepted");
        assert_eq!(same.digest(), patches.digest());
        assert_eq!(patches.apply(Target::Scheduler, pod()), Ok(pod()));

        let Ok(result) = patches.apply(Target::Etcd, pod()) else { continue };
        assert!(result["apiVersion"] == "v1" && result["kind"] == "Pod");
        let written = yaml::to_string(&result);
        // The reader has limits of its own on size and on the number of values.
        if written.len() < 100_000 {
            assert_eq!(yaml::parse(&written).as_ref(), Ok(&result));
        }
        if format == "merge" {
            assert_eq!(patches.apply(Target::Etcd, result.clone()), Ok(result));
        }
    }
});
