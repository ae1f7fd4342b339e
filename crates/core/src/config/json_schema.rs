//! A JSON Schema for editors, generated from the tables that files are checked against.

use serde_json::{Map, Value, json};

use super::document::ApiVersion::{self, V1beta3, V1beta4};
use super::file::{Kind, OWN_API};
use super::schema::{ARG_LIST, Shape};

/// It fits each document of a cluster's file. The kubelet's and kube-proxy's pass unchecked.
pub fn cluster_file() -> Value {
    let rule = |kind: Kind, name: String, version| {
        let marks = json!({"apiVersion": {"const": name}, "kind": {"const": kind.name()}});
        json!({"if": {"properties": marks}, "then": of(kind.shape(), version)})
    };
    let mut own = rule(Kind::Own, OWN_API.into(), V1beta4);
    own["then"]["properties"]["hosts"]["items"]["required"] = json!(["name", "address", "role"]);
    let kubeadms = [V1beta4, V1beta3].into_iter().flat_map(|version| {
        [Kind::Cluster, Kind::Init, Kind::Join].map(|kind| rule(kind, version.to_string(), version))
    });
    json!({
        "$schema": "http://json-schema.org/draft-07/schema#",
        "title": "A document of the file for kubetide apply",
        "type": "object",
        "required": ["apiVersion", "kind"],
        "allOf": Vec::from_iter([own].into_iter().chain(kubeadms)),
    })
}

fn of(shape: Shape, version: ApiVersion) -> Value {
    let typed = |name: &str| json!([name, "null"]);
    match shape {
        Shape::Text => json!({"type": typed("string")}),
        Shape::Bool => json!({"type": typed("boolean")}),
        Shape::Integer => json!({"type": typed("integer")}),
        Shape::Any => json!({}),
        Shape::Words(words) => json!({"enum": words}),
        Shape::List(item) => json!({"type": typed("array"), "items": of(*item, version)}),
        Shape::Map(item) => {
            json!({"type": typed("object"), "additionalProperties": of(*item, version)})
        }
        Shape::Args if version == V1beta3 => of(Shape::Map(&Shape::Text), version),
        Shape::Args => of(ARG_LIST, version),
        Shape::Only(_, inner) => of(*inner, version),
        Shape::TextOr(inner) => {
            let mut schema = of(*inner, version);
            schema["type"] = json!(["string", "object"]);
            schema
        }
        Shape::About(text, inner) => {
            let mut schema = of(*inner, version);
            schema["description"] = text.into();
            schema
        }
        Shape::Object(fields) => {
            let exists = |shape: &Shape| !matches!(shape, Shape::Only(only, _) if *only != version);
            let fields = fields.iter().filter(|(_, shape)| exists(shape));
            let properties =
                Map::from_iter(fields.map(|(name, shape)| ((*name).into(), of(*shape, version))));
            json!({"type": typed("object"), "properties": properties, "additionalProperties": false})
        }
    }
}
