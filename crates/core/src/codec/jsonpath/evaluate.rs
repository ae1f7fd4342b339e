//! Finding what a template selects. No message from here shows a value: it may be a token.

use std::cmp::Ordering;

use serde_json::Value;

use super::{Expression, Part, Step};
use crate::{Problem, problem};

/// Values looked at. Each union, descent or range can multiply them, and print nothing for it.
const MAX_WORK: usize = 2_000_000;

type Emit<'e> = dyn FnMut(&[&Value]) -> Result<(), Problem> + 'e;
type Found<'v> = Result<Vec<&'v Value>, Problem>;

/// Calls `emit` with the results of each expression in turn.
pub(super) fn run(
    parts: &[Part],
    document: &Value,
    allow_missing_keys: bool,
    emit: &mut Emit,
) -> Result<(), Problem> {
    Search { allow_missing_keys, work: 0 }.parts(parts, document, emit)
}

struct Search {
    allow_missing_keys: bool,
    work: usize,
}

impl Search {
    fn parts(&mut self, parts: &[Part], current: &Value, emit: &mut Emit) -> Result<(), Problem> {
        for part in parts {
            match part {
                Part::Print(expression) => emit(&self.expression(expression, current)?)?,
                Part::Range(expression, body) => {
                    for item in self.expression(expression, current)? {
                        self.parts(body, item, emit)?;
                    }
                }
            }
        }
        Ok(())
    }

    fn expression<'v>(&mut self, expression: &'v Expression, current: &'v Value) -> Found<'v> {
        self.spend(1)?;
        match expression {
            Expression::Literal(value) => Ok(vec![value]),
            Expression::Path(steps) => self.steps(steps, &[current]),
        }
    }

    fn steps<'v>(&mut self, steps: &[Step], start: &[&'v Value]) -> Found<'v> {
        steps.iter().try_fold(start.to_vec(), |values, step| self.step(step, &values))
    }

    fn step<'v>(&mut self, step: &Step, values: &[&'v Value]) -> Found<'v> {
        self.spend(1 + values.len())?;
        let mut found = Vec::new();
        if let Step::Union(choices) = step {
            // Choice by choice, not value by value: all names, then all ages.
            for choice in choices {
                found.extend(self.steps(choice, values)?);
            }
            return Ok(found);
        }
        for value in values {
            let selected = self.select(step, value)?;
            self.spend(selected.len())?;
            found.extend(selected);
        }
        match step {
            Step::Field(name)
                if found.is_empty() && !values.is_empty() && !self.allow_missing_keys =>
            {
                Err(problem!(Usage, "the field {name:?} is not found"))
            }
            _ => Ok(found),
        }
    }

    fn select<'v>(&mut self, step: &Step, value: &'v Value) -> Found<'v> {
        match (step, value) {
            (Step::Field(name), _) => Ok(Vec::from_iter(value.get(name))),
            (Step::Children, _) => Ok(children(value)),
            (Step::Descend, _) => self.descend(value),
            (Step::Union(_), _) => self.step(step, &[value]),
            (Step::Index(_) | Step::Slice { .. }, Value::Null) => Ok(Vec::new()),
            (Step::Index(index), Value::Array(items)) => {
                let item = place(*index, items).and_then(|place| items.get(place));
                item.map(|item| vec![item]).ok_or_else(|| outside(&format!("index {index}"), items))
            }
            (Step::Slice { start, end, stride }, Value::Array(items)) => {
                let start = start.map_or(Some(0), |start| place(start, items));
                let end = end.map_or(Some(items.len()), |end| place(end, items));
                let slice = start.zip(end).and_then(|(start, end)| match start == end {
                    true => Some(&[][..]),
                    false => items.get(start..end),
                });
                let slice = slice.ok_or_else(|| outside("a slice", items))?;
                Ok(slice.iter().step_by(*stride).collect())
            }
            (Step::Exists(expression), Value::Array(items)) => {
                let found = items.iter().filter(|item| {
                    self.expression(expression, item).is_ok_and(|found| !found.is_empty())
                });
                let found = found.collect();
                // A failed look-up only means "no", unless it hit the work limit.
                self.spend(0).map(|()| found)
            }
            (Step::Compare(left, accepted, right), Value::Array(items)) => {
                let mut found = Vec::new();
                for item in items {
                    let Some(left) = self.operand(left, item)? else { continue };
                    let Some(right) = self.operand(right, item)? else { continue };
                    found.extend(
                        accepted.contains(&compare(left, right, accepted)?).then_some(item),
                    );
                }
                Ok(found)
            }
            _ => Err(problem!(Usage, "{} cannot be indexed or filtered", kind(value))),
        }
    }

    /// The value and everything in it, parents first. kubectl leaves out what has no parts, and
    /// takes text to have them.
    fn descend<'v>(&mut self, value: &'v Value) -> Found<'v> {
        let (mut found, mut pending) = (Vec::new(), vec![value]);
        while let Some(value) = pending.pop() {
            self.spend(1)?;
            let inside = children(value);
            if !inside.is_empty() || value.as_str().is_some_and(|text| !text.is_empty()) {
                found.push(value);
            }
            pending.extend(inside.into_iter().rev());
        }
        Ok(found)
    }

    fn operand<'v>(
        &mut self,
        expression: &'v Expression,
        item: &'v Value,
    ) -> Result<Option<&'v Value>, Problem> {
        match self.expression(expression, item)?[..] {
            [] => Ok(None),
            [only] => Ok(Some(only)),
            _ => Err(problem!(Usage, "one side of a comparison selects several values")),
        }
    }

    fn spend(&mut self, work: usize) -> Result<(), Problem> {
        self.work += work;
        if self.work > MAX_WORK {
            return Err(problem!(Usage, "it selects too many values"));
        }
        Ok(())
    }
}

fn children(value: &Value) -> Vec<&Value> {
    match value {
        Value::Array(items) => items.iter().collect(),
        Value::Object(members) => members.values().collect(),
        _ => Vec::new(),
    }
}

/// A negative index counts from the end.
fn place(index: i64, items: &[Value]) -> Option<usize> {
    let distance = usize::try_from(index.unsigned_abs()).ok()?;
    if index < 0 { items.len().checked_sub(distance) } else { Some(distance) }
}

fn outside(what: &str, items: &[Value]) -> Problem {
    problem!(Usage, "{what} does not fit a list of length {}", items.len())
}

fn compare(left: &Value, right: &Value, accepted: &[Ordering]) -> Result<Ordering, Problem> {
    let asks_for_order =
        accepted.contains(&Ordering::Less) != accepted.contains(&Ordering::Greater);
    let ordering = match (left, right) {
        (Value::String(left), Value::String(right)) => Some(left.cmp(right)),
        (Value::Bool(left), Value::Bool(right)) if !asks_for_order => Some(left.cmp(right)),
        (Value::Number(left), Value::Number(right)) => match left.as_i128().zip(right.as_i128()) {
            Some((left, right)) => Some(left.cmp(&right)),
            None => left.as_f64().partial_cmp(&right.as_f64()),
        },
        _ => None,
    };
    ordering.ok_or_else(|| {
        problem!(Usage, "this operator cannot compare {} with {}", kind(left), kind(right))
    })
}

fn kind(value: &Value) -> &'static str {
    match value {
        Value::Null => "null",
        Value::Bool(_) => "a boolean",
        Value::Number(_) => "a number",
        Value::String(_) => "text",
        Value::Array(_) => "a list",
        Value::Object(_) => "a mapping",
    }
}
