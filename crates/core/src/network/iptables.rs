//! The text of `iptables-save` and `iptables-restore`.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;

use crate::codec::text::keywords;

keywords!(Backend { Legacy = "legacy", Nft = "nft" });

/// One of the kernel's four independent sets of iptables tables.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Flavor {
    pub backend: Backend,
    pub ipv6: bool,
}

/// Baselines hold this text, so it must not change.
impl fmt::Display for Flavor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}, {}", self.backend, if self.ipv6 { "IPv6" } else { "IPv4" })
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct Ruleset {
    pub flavor: Flavor,
    pub tables: Vec<Table>,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Table {
    pub name: String,
    /// Without the built-in ones.
    pub chains: BTreeSet<String>,
    pub rules: Vec<Rule>,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Rule {
    pub chain: String,
    /// Exactly as it was printed, which is how `-D` takes it.
    pub spec: String,
}

/// What to remove from one table.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Edit {
    pub table: String,
    pub rules: Vec<Rule>,
    pub chains: BTreeSet<String>,
    /// Chains that lose their rules but remain, because someone else's rule jumps to them.
    pub emptied: BTreeSet<String>,
}

impl Ruleset {
    pub fn parse(flavor: Flavor, saved: &str) -> Self {
        let mut tables: Vec<Table> = Vec::new();
        // Not `lines`, which drops a final carriage return: `-D` needs the rule exactly.
        for line in saved.split('\n') {
            if let Some(name) = line.strip_prefix('*') {
                tables.push(Table { name: name.to_owned(), ..Table::default() });
            }
            let Some(table) = tables.last_mut() else { continue };
            if let Some((name, policy)) =
                line.strip_prefix(':').and_then(|rest| rest.split_once(' '))
            {
                if policy.starts_with('-') {
                    table.chains.insert(name.to_owned());
                }
            } else if let Some(rule) = line.strip_prefix("-A ") {
                let (chain, spec) = rule.split_once(' ').unwrap_or((rule, ""));
                table.rules.push(Rule { chain: chain.to_owned(), spec: spec.to_owned() });
            }
        }
        Self { flavor, tables }
    }

    /// Input for `iptables-restore --noflush` that applies the edits that are still pending. It
    /// declares no chain, since declaring a built-in one would set its policy.
    pub fn script(&self, edits: &[Edit]) -> String {
        let mut script = String::new();
        for edit in edits {
            let Some(table) = self.tables.iter().find(|table| table.name == edit.table) else {
                continue;
            };
            let mut wanted = BTreeMap::new();
            for rule in &edit.rules {
                *wanted.entry(rule).or_insert(0_usize) += 1;
            }
            let mut lines = Vec::new();
            for rule in &table.rules {
                if let Some(count) = wanted.get_mut(rule).filter(|count| **count > 0) {
                    *count -= 1;
                    lines.push(format!("-D {} {}\n", rule.chain, rule.spec));
                }
            }
            let present = |chain: &&String| table.chains.contains(*chain);
            let flushed = edit.chains.union(&edit.emptied).filter(present);
            lines.extend(flushed.map(|chain| format!("-F {chain}\n")));
            lines.extend(edit.chains.iter().filter(present).map(|chain| format!("-X {chain}\n")));
            if !lines.is_empty() {
                script += &format!("*{}\n{}COMMIT\n", table.name, lines.concat());
            }
        }
        script
    }
}

impl Rule {
    /// The values of an option. Text inside a comment is never taken for an option.
    pub(super) fn values(&self, options: &[&str]) -> Vec<String> {
        let mut words = words(&self.spec).into_iter();
        let mut values = Vec::new();
        while let Some(word) = words.next() {
            if options.contains(&word.as_str()) {
                values.extend(words.next());
            } else if word == "--comment" {
                words.next();
            }
        }
        values
    }

    pub(super) fn target(&self) -> Option<String> {
        self.values(&["-j", "-g"]).pop()
    }

    /// The network and container that the reference CNI plugins name in their comments.
    pub(super) fn container(&self) -> Option<(String, String)> {
        self.values(&["--comment"]).iter().find_map(|comment| {
            let comment =
                comment.strip_prefix("dnat ").or(comment.strip_prefix("snat ")).unwrap_or(comment);
            let (network, id) = comment.strip_prefix("name: \"")?.split_once("\" id: \"")?;
            Some((network.to_owned(), id.strip_suffix('"')?.to_owned()))
        })
    }
}

fn words(spec: &str) -> Vec<String> {
    let mut words = Vec::new();
    let mut word = String::new();
    let mut quoted = false;
    let mut characters = spec.chars();
    while let Some(character) = characters.next() {
        match character {
            '\\' if quoted => word.extend(characters.next()),
            '"' => quoted = !quoted,
            ' ' if !quoted => words.push(std::mem::take(&mut word)),
            _ => word.push(character),
        }
    }
    words.push(word);
    words
}

#[cfg(test)]
mod tests {
    use super::*;

    const FLAVOR: Flavor = Flavor { backend: Backend::Nft, ipv6: false };

    #[test]
    fn a_carriage_return_is_part_of_its_rule() {
        let ruleset = Ruleset::parse(FLAVOR, "*nat\n-A INPUT -i eth0\r\nCOMMIT\n");
        assert_eq!(ruleset.tables[0].rules[0].spec, "-i eth0\r");
    }

    #[test]
    fn no_comment_changes_what_a_rule_does_or_how_it_is_deleted() {
        let pieces = [" ", "\"", "'", "\\", "-j", "-g", "DROP", "--comment", "*", ":", "-A ", "é"];
        let mut random = fastrand::Rng::with_seed(1);
        for _ in 0..2000 {
            let comment: String =
                (0..random.usize(..6)).map(|_| pieces[random.usize(..pieces.len())]).collect();
            let escaped = comment.replace('\\', r"\\").replace('"', "\\\"").replace('\'', r"\'");
            let spec = format!("-m comment --comment \"{escaped}\" -j OWN");
            let saved =
                format!("*nat\n:INPUT ACCEPT [0:0]\n:OWN - [0:0]\n-A INPUT {spec}\nCOMMIT\n");
            let ruleset = Ruleset::parse(FLAVOR, &saved);
            let Table { name, chains, rules } = ruleset.tables[0].clone();
            assert_eq!(rules[0].values(&["-j", "-g"]), ["OWN"], "{spec}");
            assert_eq!(rules[0].values(&["--comment"]), [comment]);
            let script = ruleset.script(&[Edit { table: name, rules, chains, ..Edit::default() }]);
            assert_eq!(script, format!("*nat\n-D INPUT {spec}\n-F OWN\n-X OWN\nCOMMIT\n"));
        }
    }
}
