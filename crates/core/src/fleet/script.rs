//! The file's `installKubelet`.

use serde::{Deserialize, Serialize};

use crate::{Problem, Secret, problem};

/// It starts with a line that names its interpreter. It may hold a repository's password.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(transparent)]
pub struct Script(Secret);

impl Script {
    pub fn parse(bytes: &[u8]) -> Result<Self, Problem> {
        let text = std::str::from_utf8(bytes).map_err(|_| {
            problem!(InvalidConfig, "it is not text")
                .next("name a script, which may fetch what it needs")
        })?;
        if text.split('\n').next().is_some_and(|line| line.ends_with('\r')) {
            return Err(
                problem!(InvalidConfig, "its lines end in CR LF").next("save it with LF alone")
            );
        }
        let script = Self(Secret::new(text));
        if !script.interpreter().first().is_some_and(|program| program.starts_with('/')) {
            return Err(problem!(InvalidConfig, "its first line names no interpreter")
                .next("start it with a line such as #!/bin/sh"));
        }
        Ok(script)
    }

    pub fn text(&self) -> &str {
        self.0.expose()
    }

    /// The shebang's interpreter, and the rest of that line as one argument, as Linux passes it.
    pub fn interpreter(&self) -> Vec<&str> {
        let line = self.text().lines().next().and_then(|line| line.strip_prefix("#!"));
        let words = line.unwrap_or_default().trim().splitn(2, [' ', '\t']);
        words.map(str::trim).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_script_must_say_what_runs_it() {
        let script = Script::parse(b"#! /usr/bin/env  -S bash -e \ntrue\n").unwrap();
        assert_eq!(script.interpreter(), ["/usr/bin/env", "-S bash -e"]);
        for bad in [&b""[..], b"true\n", b"#!\n", b"#!sh\n", b"#!/bin/sh\r\n", b"\x7fELF\xff"] {
            assert!(Script::parse(bad).is_err(), "{bad:?}");
        }
    }
}
