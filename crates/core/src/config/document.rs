//! One document of settings, read field by field with errors that say where the field came from.
//!
//! Flags are turned into a document too, so that one reader defaults and checks both.

use std::collections::BTreeMap;
use std::fmt;
use std::path::PathBuf;
use std::str::FromStr;
use std::time::Duration;

use serde::Serialize;
use serde_json::{Value, json};

use crate::codec::text::keywords;
use crate::codec::{duration, yaml};
use crate::{Code, Problem, problem};

keywords!(
    #[derive(Default)]
    ApiVersion {
        V1beta3 = "kubeadm.k8s.io/v1beta3",
        #[default]
        V1beta4 = "kubeadm.k8s.io/v1beta4",
    }
);

#[derive(Clone, Default, PartialEq)]
pub(crate) struct Document {
    pub value: Value,
    pub api_version: ApiVersion,
    /// From JSON pointer to `file:line` or `--flag`.
    places: BTreeMap<String, String>,
}

/// Leaves out the values, among which are tokens and keys.
impl fmt::Debug for Document {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Document({})", self.value["kind"])
    }
}

impl Document {
    pub fn from_yaml(origin: &str, document: yaml::Document) -> Self {
        let lines = document.lines.into_iter();
        let places = lines.map(|(pointer, line)| (pointer, format!("{origin}:{line}"))).collect();
        Self { value: document.value, places, ..Self::default() }
    }

    /// Puts a flag's value at a JSON pointer, unless the flag was not given.
    pub fn set(&mut self, pointer: &str, flag: &str, value: impl Serialize) {
        let value = serde_json::to_value(value).unwrap_or_default();
        self.places.insert(pointer.to_owned(), flag.to_owned());
        if value.is_null() || value == json!([]) || value == false {
            return;
        }
        *pointer.split('/').skip(1).fold(&mut self.value, |parent, key| &mut parent[key]) = value;
    }

    pub fn is_from_file(&self) -> bool {
        self.places.contains_key("")
    }

    pub fn root(&self) -> Field<'_> {
        Field { document: self, value: &self.value, pointer: String::new() }
    }
}

/// A place in a document. An absent field reads as null.
#[derive(Clone)]
pub(crate) struct Field<'a> {
    document: &'a Document,
    pub value: &'a Value,
    pub pointer: String,
}

impl<'a> Field<'a> {
    fn child(&self, key: &str, value: &'a Value) -> Self {
        Self { document: self.document, value, pointer: yaml::child_pointer(&self.pointer, key) }
    }

    pub fn get(&self, key: &str) -> Self {
        self.child(key, &self.value[key])
    }

    pub fn items(&self) -> Vec<Self> {
        let items = self.value.as_array().into_iter().flatten().enumerate();
        items.map(|(index, item)| self.child(&index.to_string(), item)).collect()
    }

    pub fn entries(&self) -> Vec<(&'a str, Self)> {
        let entries = self.value.as_object().into_iter().flatten();
        entries.map(|(key, value)| (key.as_str(), self.child(key, value))).collect()
    }

    pub fn api_version(&self) -> ApiVersion {
        self.document.api_version
    }

    pub fn is_set(&self) -> bool {
        !self.value.is_null()
    }

    pub fn is_true(&self) -> bool {
        self.value == true
    }

    /// As in kubeadm, empty text is the same as none.
    pub fn text(&self) -> Option<&'a str> {
        self.value.as_str().filter(|text| !text.is_empty())
    }

    pub fn text_or(&self, default: &str) -> String {
        self.text().unwrap_or(default).to_owned()
    }

    pub fn texts(&self) -> Vec<String> {
        self.items().iter().filter_map(Self::text).map(str::to_owned).collect()
    }

    pub fn read<T>(
        &self,
        convert: impl FnOnce(&'a str) -> Result<T, Problem>,
    ) -> Result<Option<T>, Problem> {
        self.text().map(convert).transpose().map_err(|problem| self.locate(problem))
    }

    pub fn parse<T: FromStr<Err = Problem>>(&self) -> Result<Option<T>, Problem> {
        self.read(str::parse)
    }

    pub fn required<T: FromStr<Err = Problem>>(&self) -> Result<T, Problem> {
        self.parse()?.ok_or_else(|| self.problem("is required"))
    }

    pub fn required_text(&self) -> Result<String, Problem> {
        self.text().map(str::to_owned).ok_or_else(|| self.problem("is required"))
    }

    pub fn parse_each<T: FromStr<Err = Problem>>(&self) -> Result<Vec<T>, Problem> {
        self.items().iter().map(Self::required).collect()
    }

    pub fn duration(&self) -> Result<Option<Duration>, Problem> {
        self.read(duration::parse)
    }

    pub fn time(&self) -> Result<Option<jiff::Timestamp>, Problem> {
        self.read(|text| {
            text.parse()
                .map_err(|_| problem!(InvalidConfig, "must be a time such as 2030-01-31T12:00:00Z"))
        })
    }

    pub fn absolute_path(&self) -> Result<Option<PathBuf>, Problem> {
        self.read(|text| match text.starts_with('/') {
            true => Ok(PathBuf::from(text).components().collect()),
            false => Err(problem!(InvalidConfig, "{text:?} is not an absolute path")),
        })
    }

    pub fn problem(&self, summary: impl Into<String>) -> Problem {
        self.locate(Problem::new(Code::InvalidConfig, summary))
    }

    pub fn ensure(&self, holds: bool, rule: &str) -> Result<(), Problem> {
        if holds { Ok(()) } else { Err(self.problem(rule)) }
    }

    /// Puts the file, line and field, or the flag, before a problem's summary.
    pub fn locate(&self, mut problem: Problem) -> Problem {
        let prefix = match yaml::innermost(&self.document.places, &self.pointer) {
            Some(place)
                if self.document.is_from_file()
                    && !self.pointer.is_empty()
                    && !place.starts_with("--") =>
            {
                format!("{place}: {}", self.name())
            }
            Some(place) => place.clone(),
            None => self.name(),
        };
        // One parser reads both flags and files, so the value's origin decides between these codes.
        if matches!(problem.code, Code::Usage | Code::InvalidConfig) {
            let is_flag = !self.document.is_from_file() || prefix.starts_with("--");
            problem.code = if is_flag { Code::Usage } else { Code::InvalidConfig };
        }
        problem.summary = format!("{prefix}: {}", problem.summary);
        problem
    }

    /// As people write it: `bootstrapTokens[0].ttl`.
    fn name(&self) -> String {
        let part = |key: &str| match key.parse::<u16>() {
            Ok(index) => format!("[{index}]"),
            Err(_) => format!(".{}", yaml::shown_key(key)),
        };
        let name: String = self.pointer.split('/').skip(1).map(part).collect();
        name.trim_start_matches('.').to_owned()
    }
}
