//! From the text of a template to its parts.

use std::cmp::Ordering::{self, Equal, Greater, Less};

use serde_json::Value;

use super::{Expression, Part, Step};
use crate::{Problem, problem};

/// Of ranges and brackets together. Parsing and evaluating both recurse.
const MAX_NESTING: usize = 16;

/// An operator comes before any that it starts with.
const OPERATORS: [(&str, &[Ordering]); 6] = [
    ("==", &[Equal]),
    ("!=", &[Less, Greater]),
    ("<=", &[Less, Equal]),
    (">=", &[Greater, Equal]),
    ("<", &[Less]),
    (">", &[Greater]),
];

type Parsed<T> = Result<T, &'static str>;

pub(super) fn template(text: &str) -> Result<Vec<Part>, Problem> {
    if text.is_empty() {
        return Err(problem!(Usage, "the JSONPath template is empty"));
    }
    let mut parser = Parser { rest: text, nesting: 0 };
    parser.parts().map_err(|why| {
        let column = text.chars().count() - parser.rest.chars().count() + 1;
        problem!(Usage, "invalid JSONPath template at character {column}: {why}")
    })
}

struct Parser<'a> {
    rest: &'a str,
    nesting: usize,
}

impl<'a> Parser<'a> {
    /// Up to the next `{end}`. Like kubectl, it lets the end of the text close a range.
    fn parts(&mut self) -> Parsed<Vec<Part>> {
        let mut parts = Vec::new();
        loop {
            let text = self.take_while(|c| c != '{');
            if !text.is_empty() {
                parts.push(Part::Print(Expression::Literal(text.into())));
            }
            if !self.eat("{") {
                return Ok(parts);
            }
            if self.keyword("end") {
                self.expect("}", "expected } after end")?;
                return if self.nesting == 0 { Err("an end without a range") } else { Ok(parts) };
            }
            let is_range = self.keyword("range");
            let expression = self.expression(false)?;
            self.expect("}", "expected a step such as .name or [0], or the closing }")?;
            parts.push(if is_range {
                Part::Range(expression, self.nested(Self::parts)?)
            } else {
                Part::Print(expression)
            });
        }
    }

    fn expression(&mut self, in_filter: bool) -> Parsed<Expression> {
        let literal = if self.keyword("true") {
            true.into()
        } else if self.keyword("false") {
            false.into()
        } else if self.rest.starts_with(['"', '\'']) {
            self.quoted()?.into()
        } else if self.rest.starts_with(|c: char| c.is_ascii_digit() || c == '-' || c == '+') {
            let text = self.take_while(|c| c.is_ascii_digit() || "+-.".contains(c));
            let float = || text.parse::<f64>().ok().filter(|it| it.is_finite()).map(Value::from);
            text.parse::<i64>().ok().map(Value::from).or_else(float).ok_or("not a number")?
        } else if self.rest.starts_with(char::is_alphabetic) {
            return Err("a field needs a dot before it, and text needs quotes");
        } else {
            return self.steps(in_filter).map(Expression::Path);
        };
        Ok(Expression::Literal(literal))
    }

    fn steps(&mut self, in_filter: bool) -> Parsed<Vec<Step>> {
        let mut steps = Vec::new();
        loop {
            self.take_while(|c| " \t@$".contains(c));
            if self.eat("..") {
                if matches!(steps.last(), Some(Step::Descend)) {
                    return Err("one .. follows another");
                }
                steps.push(Step::Descend);
                if self.rest.starts_with(|c: char| c.is_alphanumeric() || c == '_') {
                    steps.push(self.field(in_filter));
                }
            } else if self.eat(".") {
                steps.push(self.field(in_filter));
            } else if self.eat("[?(") {
                steps.push(self.nested(Self::filter)?);
            } else if self.eat("[") {
                steps.push(self.nested(Self::selectors)?);
            } else {
                return Ok(steps);
            }
        }
    }

    fn field(&mut self, in_filter: bool) -> Step {
        let mut is_escaped = false;
        let name = self.take_while(|c| {
            let ends = " \t\r\n.,[]$@{}".contains(c) || (in_filter && "!<>=)".contains(c));
            let belongs = is_escaped || !ends;
            is_escaped = !is_escaped && c == '\\';
            belongs
        });
        if name == "*" { Step::Children } else { Step::Field(name.replace('\\', "")) }
    }

    fn filter(&mut self) -> Parsed<Step> {
        let left = self.expression(true)?;
        self.skip_spaces();
        let step = match OPERATORS.into_iter().find(|(operator, _)| self.eat(operator)) {
            Some((_, accepted)) => {
                self.skip_spaces();
                if self.rest.starts_with(')') {
                    return Err("expected something to compare with");
                }
                Step::Compare(left, accepted, self.expression(true)?)
            }
            None => Step::Exists(left),
        };
        self.expect(")]", "a filter has at most one of == != < <= > >=, and ends with )]")?;
        Ok(step)
    }

    fn selectors(&mut self) -> Parsed<Step> {
        let mut choices = Vec::new();
        loop {
            self.skip_spaces();
            choices.push(if self.eat("'") { self.key()? } else { vec![self.slice()?] });
            self.skip_spaces();
            if !self.eat(",") {
                self.expect("]", "expected an index, a slice, * or a 'key', and then ]")?;
                return Ok(Step::Union(choices));
            }
        }
    }

    /// kubectl reads `['a.b']` as `.a.b`, so a dot in a key needs its backslash here too.
    fn key(&mut self) -> Parsed<Vec<Step>> {
        let key = self.take_while(|c| c != '\'');
        self.expect("'", "a key lacks its closing quote")?;
        let mut previous = ' ';
        let names = key.split(|c| std::mem::replace(&mut previous, c) != '\\' && c == '.');
        let step = |name: &str| match name {
            "*" => Step::Children,
            _ => Step::Field(name.replace('\\', "")),
        };
        Ok(names.map(step).collect())
    }

    fn slice(&mut self) -> Parsed<Step> {
        if self.eat("*") {
            return Ok(Step::Slice { start: None, end: None, stride: 1 });
        }
        let start = self.integer()?;
        if !self.eat(":") {
            return Ok(Step::Index(start.unwrap_or(0)));
        }
        let end = self.integer()?;
        let stride = if self.eat(":") { self.integer()? } else { None };
        let stride = usize::try_from(stride.unwrap_or(1)).ok().filter(|stride| *stride > 0);
        Ok(Step::Slice { start, end, stride: stride.ok_or("a slice's step must be above 0")? })
    }

    fn integer(&mut self) -> Parsed<Option<i64>> {
        match self.take_while(|c| c.is_ascii_digit() || c == '-') {
            "" => Ok(None),
            digits => digits.parse().map(Some).map_err(|_| "not an index"),
        }
    }

    /// With Go's escapes, in which `\xc3\xa9` is two bytes of one character.
    fn quoted(&mut self) -> Parsed<String> {
        let quote = self.next_char();
        let mut bytes = Vec::new();
        loop {
            match self.next_char().ok_or("text lacks its closing quote")? {
                c if Some(c) == quote => return Ok(String::from_utf8_lossy(&bytes).into_owned()),
                '\\' => bytes.extend(self.escape().ok_or("an unknown escape")?),
                c => bytes.extend(c.to_string().bytes()),
            }
        }
    }

    fn escape(&mut self) -> Option<Vec<u8>> {
        let byte = |code: u32| u8::try_from(code).ok().map(|byte| vec![byte]);
        if self.rest.starts_with(|c: char| c.is_digit(8)) {
            return byte(self.digits(3, 8)?);
        }
        let character = match self.next_char()? {
            'x' => return byte(self.digits(2, 16)?),
            'u' => char::from_u32(self.digits(4, 16)?)?,
            'U' => char::from_u32(self.digits(8, 16)?)?,
            'a' => '\x07',
            'b' => '\x08',
            'f' => '\x0c',
            'n' => '\n',
            'r' => '\r',
            't' => '\t',
            'v' => '\x0b',
            itself @ ('\\' | '"' | '\'') => itself,
            _ => return None,
        };
        Some(character.to_string().into_bytes())
    }

    fn digits(&mut self, count: usize, radix: u32) -> Option<u32> {
        (0..count).try_fold(0, |code, _| Some(code * radix + self.next_char()?.to_digit(radix)?))
    }

    fn nested<T>(&mut self, parse: fn(&mut Self) -> Parsed<T>) -> Parsed<T> {
        if self.nesting == MAX_NESTING {
            return Err("too deeply nested");
        }
        self.nesting += 1;
        let parsed = parse(self);
        self.nesting -= 1;
        parsed
    }

    fn keyword(&mut self, word: &str) -> bool {
        self.skip_spaces();
        let after = self.rest.strip_prefix(word);
        after.is_some_and(|after| !after.starts_with(char::is_alphanumeric)) && self.eat(word)
    }

    fn expect(&mut self, text: &str, otherwise: &'static str) -> Parsed<()> {
        self.skip_spaces();
        self.eat(text).then_some(()).ok_or(otherwise)
    }

    fn eat(&mut self, text: &str) -> bool {
        self.rest.strip_prefix(text).map(|rest| self.rest = rest).is_some()
    }

    fn skip_spaces(&mut self) {
        self.take_while(|c| c == ' ' || c == '\t');
    }

    fn next_char(&mut self) -> Option<char> {
        let mut characters = self.rest.chars();
        let next = characters.next();
        self.rest = characters.as_str();
        next
    }

    fn take_while(&mut self, mut belongs: impl FnMut(char) -> bool) -> &'a str {
        let length = self.rest.find(|c| !belongs(c)).unwrap_or(self.rest.len());
        let (taken, rest) = self.rest.split_at(length);
        self.rest = rest;
        taken
    }
}
