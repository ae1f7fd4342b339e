//! iptables, through the host's `-save` and `-restore` commands.

use std::path::Path;

use kubetide_core::network::iptables::{Backend, Edit, Flavor, Ruleset};
use kubetide_core::network::{Hidden, Tool, known};
use kubetide_core::{Fact, Problem};

use super::{LIMIT, nfnetlink};
use crate::files::{self, FileError};
use crate::program::{self, ProgramError};

pub async fn observe(hidden: &mut Vec<Hidden>) -> Vec<Fact<Ruleset>> {
    let mut rulesets = Vec::new();
    let mut skipped = None;
    for (backend, tool) in
        [(Backend::Legacy, Tool::IptablesLegacy), (Backend::Nft, Tool::IptablesNft)]
    {
        let mut lacks_tool = false;
        for ipv6 in [false, true] {
            let flavor = Flavor { backend, ipv6 };
            let saved = match has_tables(flavor) {
                Ok(true) => read(flavor).await,
                Ok(false) => continue,
                Err(error) => {
                    rulesets.push(Fact::Unknown(error.to_string()));
                    continue;
                }
            };
            match saved {
                Err(ProgramError::Missing { .. }) => lacks_tool = true,
                Err(error) => rulesets.push(Fact::Unknown(error.to_string())),
                Ok((ruleset, remark)) => {
                    skipped = skipped.or(remark);
                    rulesets.extend((!ruleset.tables.is_empty()).then_some(Fact::Known(ruleset)));
                }
            }
        }
        if lacks_tool {
            let names = (backend == Backend::Nft).then(nfnetlink::nft_chains).flatten();
            hidden.push(Hidden { tool, names });
        }
    }
    if let Some(remark) = skipped.filter(|_| misses_a_chain(&rulesets)) {
        rulesets.push(Fact::Unknown(format!("iptables-nft-save says: {remark}")));
    }
    rulesets
}

pub async fn edit(flavor: Flavor, edits: &[Edit]) -> Result<(), Problem> {
    if !has_tables(flavor)? {
        return Ok(());
    }
    let script = read(flavor).await?.0.script(edits);
    if !script.is_empty() {
        let restore = format!("{}-restore", tool_name(flavor).await?);
        program::run(&[&restore, "--wait", "--noflush"], &script, LIMIT).await?;
    }
    Ok(())
}

/// `iptables-nft-save` skips a table that holds a rule in nft's own form, and still succeeds. Its
/// remark about that is returned too.
async fn read(flavor: Flavor) -> Result<(Ruleset, Option<String>), ProgramError> {
    let save = format!("{}-save", tool_name(flavor).await?);
    let saved = program::run(&[&save], "", LIMIT).await?;
    let skipped =
        saved.lines().find(|line| line.starts_with("# Table") && line.contains("incompatible"));
    let remark = skipped.map(|line| line.trim_start_matches("# ").to_owned());
    Ok((Ruleset::parse(flavor, &saved), remark))
}

/// Whether the kernel has a chain of the cluster's that none of the rulesets shows.
fn misses_a_chain(rulesets: &[Fact<Ruleset>]) -> bool {
    let Some(in_kernel) = nfnetlink::nft_chains() else { return true };
    let shown = (rulesets.iter().filter_map(Fact::known))
        .filter(|ruleset| ruleset.flavor.backend == Backend::Nft)
        .flat_map(|ruleset| &ruleset.tables)
        .flat_map(|table| &table.chains);
    in_kernel.iter().filter(|name| known::lists_chain(name)).count()
        > shown.filter(|name| known::lists_chain(name)).count()
}

/// Checked first, so that an unused backend's tools are neither run nor reported missing.
fn has_tables(flavor: Flavor) -> Result<bool, FileError> {
    Ok(match flavor.backend {
        Backend::Legacy => {
            let list = if flavor.ipv6 { "ip6_tables_names" } else { "ip_tables_names" };
            let names = files::read_optional(&Path::new("/proc/thread-self/net").join(list))?;
            names.is_some_and(|names| !names.trim().is_empty())
        }
        Backend::Nft => nfnetlink::nft_tables().is_none_or(|tables| !tables.is_empty()),
    })
}

async fn tool_name(flavor: Flavor) -> Result<String, ProgramError> {
    let plain = if flavor.ipv6 { "ip6tables" } else { "iptables" };
    let specific = format!("{plain}-{}", flavor.backend);
    if program::is_installed(&format!("{specific}-save")) {
        return Ok(specific);
    }
    let version = program::run(&[plain, "--version"], "", LIMIT).await?;
    if version.contains("nf_tables") == (flavor.backend == Backend::Nft) {
        Ok(plain.to_owned())
    } else {
        Err(ProgramError::Missing { program: specific })
    }
}
