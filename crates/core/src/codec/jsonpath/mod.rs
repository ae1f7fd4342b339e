//! Templates in the dialect of kubectl's and kubeadm's `-o jsonpath=`.

mod evaluate;
mod parse;
mod print;
#[cfg(test)]
mod tests;

use std::cmp::Ordering;
use std::str::FromStr;

use serde_json::Value;

use crate::{Problem, problem};

const MAX_OUTPUT_BYTES: usize = 16 << 20;

#[derive(Clone, Debug)]
pub struct Template(Vec<Part>);

#[derive(Clone, Debug)]
enum Part {
    Print(Expression),
    Range(Expression, Vec<Part>),
}

#[derive(Clone, Debug)]
enum Expression {
    /// Also the text outside braces.
    Literal(Value),
    /// From the current value, which inside a range is the item, even after a `$`.
    Path(Vec<Step>),
}

#[derive(Clone, Debug)]
enum Step {
    Field(String),
    Children,
    Descend,
    Index(i64),
    Slice {
        start: Option<i64>,
        end: Option<i64>,
        stride: usize,
    },
    Union(Vec<Vec<Step>>),
    Exists(Expression),
    /// Keeps the items for which the left side stands to the right in one of these ways.
    Compare(Expression, &'static [Ordering], Expression),
}

impl FromStr for Template {
    type Err = Problem;

    fn from_str(text: &str) -> Result<Self, Problem> {
        parse::template(text).map(Self)
    }
}

impl Template {
    /// Adds no newline of its own.
    pub fn render(&self, document: &Value, allow_missing_keys: bool) -> Result<String, Problem> {
        self.render_with(document, allow_missing_keys, |results, output| {
            for (index, result) in results.iter().enumerate() {
                output.push(if index == 0 { "" } else { " " })?;
                output.push(&print::as_text(result))?;
            }
            Ok(())
        })
    }

    /// For `-o jsonpath-as-json=`: an indented array and a newline for each expression.
    pub fn render_as_json(
        &self,
        document: &Value,
        allow_missing_keys: bool,
    ) -> Result<String, Problem> {
        self.render_with(document, allow_missing_keys, |results, output| {
            output.push("[")?;
            for (index, result) in results.iter().enumerate() {
                output.push(if index == 0 { "\n" } else { ",\n" })?;
                output.push(&print::as_array_item(result))?;
            }
            output.push(if results.is_empty() { "]\n" } else { "\n]\n" })
        })
    }

    fn render_with(
        &self,
        document: &Value,
        allow_missing_keys: bool,
        write: fn(&[&Value], &mut Output) -> Result<(), Problem>,
    ) -> Result<String, Problem> {
        let mut output = Output(String::new());
        let mut emit = |results: &[&Value]| write(results, &mut output);
        evaluate::run(&self.0, document, allow_missing_keys, &mut emit)
            .map_err(|problem| problem.of("cannot apply the JSONPath template"))?;
        Ok(output.0)
    }
}

struct Output(String);

impl Output {
    fn push(&mut self, text: &str) -> Result<(), Problem> {
        if self.0.len() + text.len() > MAX_OUTPUT_BYTES {
            return Err(problem!(Usage, "its output exceeds the limit of 16 MiB"));
        }
        self.0.push_str(text);
        Ok(())
    }
}
