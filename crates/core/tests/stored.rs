//! What a release has stored opens whole in every later one. Never edit a sample: add another.
#![cfg(test)]

use kubetide_core::agent::Settings;
use kubetide_core::agent::lease::{Lease, State};
use kubetide_core::fleet::rotation::RotationRecord;
use kubetide_core::render::objects::agent::{config_map, read_config_map};
use kubetide_core::render::objects::applied;
use kubetide_core::state::{self, Journal, Record, Rollout};
use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::Value;

fn sample(name: &str) -> String {
    std::fs::read_to_string(format!("{}/tests/stored/{name}", env!("CARGO_MANIFEST_DIR"))).unwrap()
}

fn json(text: &str) -> Value {
    serde_json::from_str(text).unwrap()
}

/// A later release may add fields, and must lose none.
fn is_within(old: &Value, new: &Value) -> bool {
    match (old, new) {
        (Value::Object(old), _) => old.iter().all(|(key, value)| is_within(value, &new[key])),
        (Value::Array(old), Value::Array(new)) => {
            old.len() == new.len() && old.iter().zip(new).all(|(old, new)| is_within(old, new))
        }
        _ => old == new,
    }
}

fn assert_opens_whole<T: Serialize + DeserializeOwned>(name: &str) {
    let text = sample(name);
    let again = state::encode(&state::decode::<T>(name, &text).unwrap()).unwrap();
    assert!(is_within(&json(&text), &json(&again)), "{name} came back as {again}");
    let newer = text.replace("\"formatVersion\": 1", "\"formatVersion\": 99");
    assert!(state::decode::<T>(name, &newer).err().unwrap().summary.contains("has format 99"));
}

#[test]
fn the_files_of_a_host() {
    assert_opens_whole::<Record>("record-1.json");
    for intent in ["init", "join", "reset"] {
        assert_opens_whole::<Journal>(&format!("journal-{intent}-1.json"));
    }
    assert_opens_whole::<Rollout>("rollout-1.json");
    assert_opens_whole::<state::upgrade::Attempt>("upgrade-1.json");
    assert_opens_whole::<Settings>("agent-1.json");
    assert_opens_whole::<kubetide_core::agent::balancer::ApiServers>("api-servers-1.json");
    assert_opens_whole::<state::moving::Move>("move-1.json");
    for keys in ["ca", "tokens", "encryption"] {
        assert_opens_whole::<RotationRecord>(&format!("rotation-{keys}-1.json"));
    }
    assert_opens_whole::<state::prepared::Prepared>("prepared-1.json");
    assert_opens_whole::<kubetide_core::bundle::Index>("bundle-1.json");
    assert_opens_whole::<state::maintenance::MaintenanceRecord>("maintenance-1.json");
    assert_opens_whole::<kubetide_core::backup::Metadata>("backup-metadata-1.json");
    assert_opens_whole::<state::recovery::Superseded>("superseded-1.json");
}

#[test]
fn the_objects_of_a_cluster() {
    let mut map = json(&sample("kubetide-config-1.json"));
    assert_eq!(config_map(&read_config_map(&map).unwrap()).value()["data"], map["data"]);
    map["data"]["formatVersion"] = "99".into();
    assert!(read_config_map(&map).unwrap_err().summary.contains("has format 99"));

    let map = json(&sample("kubetide-applied-1.json"));
    let record = applied::read(&map).unwrap();
    assert_eq!(applied::config_map(&record).value()["data"], map["data"]);
    assert_eq!(Vec::from_iter(record.labels(&"w1".parse().unwrap())), ["disk"]);

    let lease = Lease::from_object(&json(&sample("lease-1.json")));
    assert_eq!(lease.serving_node(), "cp1".parse().ok().as_ref());
    assert_eq!(lease.holder.unwrap().duration.as_millis(), 3400);
    assert_eq!(
        Vec::from_iter(lease.roster.iter().map(|entry| entry.state)),
        [State::Holding, State::Active]
    );
}
