//! kubeadm's `-o` formats, for the commands that have its schemas.

use std::path::Path;
use std::str::FromStr;

use kubetide_core::codec::jsonpath::Template;
use kubetide_core::codec::yaml;
use kubetide_core::engine::Failure;
use kubetide_core::{Problem, problem};
use kubetide_drivers::files;
use serde_json::Value;

use super::Progress;

pub const API_VERSION: &str = "output.kubeadm.k8s.io/v1alpha3";

#[derive(clap::Args)]
#[group(id = "structured")]
pub struct Args {
    /// text, json, yaml, jsonpath=, jsonpath-as-json=, jsonpath-file=, go-template= or go-template-file=
    #[arg(short, long, value_name = "FORMAT", default_value = "text")]
    output: Format,
    /// Whether a template may name a field that is not there
    #[arg(long, value_name = "BOOL", default_value = "true", default_missing_value = "true", num_args = 0..=1, require_equals = true, action = clap::ArgAction::Set)]
    allow_missing_template_keys: bool,
    /// For kubeadm's scripts; these results have no managed fields
    #[arg(long)]
    show_managed_fields: bool,
}

#[derive(Clone)]
enum Format {
    Text,
    Json,
    Yaml,
    Template(Template),
    TemplateAsJson(Template),
}

impl FromStr for Format {
    type Err = Problem;

    fn from_str(text: &str) -> Result<Self, Problem> {
        let read = |path| files::read(Path::new(path));
        Ok(match text.split_once('=').unwrap_or((text, "")) {
            ("text", "") => Self::Text,
            ("json", "") => Self::Json,
            ("yaml", "") => Self::Yaml,
            (_, "") => {
                return Err(problem!(Usage, "it is not text, json, yaml or KIND=TEMPLATE"));
            }
            ("jsonpath", template) => Self::Template(template.parse()?),
            ("jsonpath-as-json", template) => Self::TemplateAsJson(template.parse()?),
            ("jsonpath-file", path) => Self::Template(read(path)?.parse()?),
            ("go-template" | "template", template) => Self::Template(from_go(template)?),
            ("go-template-file" | "templatefile", path) => Self::Template(from_go(&read(path)?)?),
            _ => return Err(problem!(Usage, "there is no such kind of template")),
        })
    }
}

/// Fields, quoted text, `range`, `index` and `println` are all that is used on these flat results, and JSONPath has them.
fn from_go(template: &str) -> Result<Template, Problem> {
    let is_path = |text: &str| {
        text.starts_with('.') && text.chars().all(|c| c == '.' || c.is_ascii_alphanumeric())
    };
    let literal = |text: &str| {
        if text.is_empty() { String::new() } else { format!("{{{}}}", Value::from(text)) }
    };
    let field = |path: &str| format!("{{{}}}", if path == "." { "@" } else { path });
    let unsupported = || {
        problem!(
            Unsupported,
            "of Go templates, only fields, quoted text, range, index and println are supported"
        )
        .next("use -o jsonpath= or -o json")
    };
    let mut pieces = template.split("{{");
    let mut path = literal(pieces.next().unwrap_or_default());
    for piece in pieces {
        let (action, text) = piece.split_once("}}").ok_or_else(unsupported)?;
        path += &match Vec::from_iter(action.split_whitespace())[..] {
            ["end"] => "{end}".into(),
            ["range", list] if is_path(list) => format!("{{range {list}[*]}}"),
            ["index", list, place] if is_path(list) && place.parse::<usize>().is_ok() => {
                format!("{{{list}[{place}]}}")
            }
            ["println", path] if is_path(path) => field(path) + &literal("\n"),
            [path] if is_path(path) => field(path),
            _ if action.trim().starts_with('"') => format!("{{{}}}", action.trim()),
            _ => return Err(unsupported()),
        };
        path += &literal(text);
    }
    path.parse()
}

impl Args {
    /// A template is applied to each document in turn, and adds no line end of its own.
    pub fn print(
        &self,
        documents: &[Value],
        text: &str,
        progress: &Progress,
    ) -> Result<(), Failure> {
        if self.show_managed_fields {
            progress.warn("--show-managed-fields has no effect: this result has none");
        }
        let is_lenient = self.allow_missing_template_keys;
        let render = |document: &Value| match &self.output {
            Format::Text => Ok(String::new()),
            Format::Json => Ok(format!("{document:#}\n")),
            Format::Yaml => Ok(yaml::to_string(document)),
            Format::Template(template) => template.render(document, is_lenient),
            Format::TemplateAsJson(template) => template.render_as_json(document, is_lenient),
        };
        let rendered = documents.iter().map(render).collect::<Result<Vec<_>, _>>()?;
        super::print_data(&match self.output {
            Format::Text => text.to_owned(),
            Format::Yaml => rendered.join("---\n"),
            _ => rendered.concat(),
        })
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_simple_go_template_is_rendered_and_any_other_refused() {
        let document = json!({"kind": "Images", "images": ["a", "b"]});
        let template = from_go(r#"{x} {{ .kind }}:{{range .images}}{{.}}{{"\n"}}{{end}}"#).unwrap();
        assert_eq!(template.render(&document, true).unwrap(), "{x} Images:a\nb\n");
        assert!(from_go("{{len .images}}").is_err() && from_go("{{.kind").is_err());
    }
}
