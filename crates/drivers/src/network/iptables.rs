//! iptables, through the host's `-save` and `-restore` programs.

use std::path::Path;

use kubetide_core::Fact;
use kubetide_core::network::iptables::{Backend, Edit, Flavor, Ruleset};
use kubetide_core::network::{Hidden, Tool};

use super::{LIMIT, NetworkError, nfnetlink};
use crate::files;
use crate::program::{self, ProgramError};

pub async fn observe(hidden: &mut Vec<Hidden>) -> Vec<Fact<Ruleset>> {
    let mut rulesets = Vec::new();
    for (backend, tool) in
        [(Backend::Legacy, Tool::IptablesLegacy), (Backend::Nft, Tool::IptablesNft)]
    {
        let mut lacks_program = false;
        for ipv6 in [false, true] {
            match read(Flavor { backend, ipv6 }).await {
                Err(NetworkError::Program(ProgramError::Missing { .. })) => lacks_program = true,
                Ok(ruleset) if ruleset.tables.is_empty() => {}
                result => rulesets.push(Fact::from_result(result)),
            }
        }
        if lacks_program {
            let names = (backend == Backend::Nft).then(nfnetlink::nft_chains).flatten();
            hidden.push(Hidden { tool, names });
        }
    }
    rulesets
}

pub async fn edit(flavor: Flavor, edits: &[Edit]) -> Result<(), NetworkError> {
    let script = read(flavor).await?.script(edits);
    if !script.is_empty() {
        let restore = format!("{}-restore", program_name(flavor).await?);
        program::run(&[&restore, "--wait", "--noflush"], &script, LIMIT).await?;
    }
    Ok(())
}

async fn read(flavor: Flavor) -> Result<Ruleset, NetworkError> {
    if !has_tables(flavor)? {
        return Ok(Ruleset::parse(flavor, ""));
    }
    let save = format!("{}-save", program_name(flavor).await?);
    let saved = program::run(&[&save], "", LIMIT).await?;
    // It leaves out a table that holds a rule in nft's own form, and still succeeds.
    if let Some(line) =
        saved.lines().find(|line| line.starts_with('#') && line.contains("incompatible"))
    {
        let cause = line.trim_start_matches(['#', ' ']).to_owned();
        return Err(NetworkError::Output { program: "iptables-nft-save", cause });
    }
    Ok(Ruleset::parse(flavor, &saved))
}

/// Asked first, so that no program is run, or missed, for a backend that is not in use.
fn has_tables(flavor: Flavor) -> Result<bool, NetworkError> {
    Ok(match flavor.backend {
        Backend::Legacy => {
            let list = if flavor.ipv6 { "ip6_tables_names" } else { "ip_tables_names" };
            let names = files::read_optional(&Path::new("/proc/thread-self/net").join(list))?;
            names.is_some_and(|names| !names.trim().is_empty())
        }
        Backend::Nft => nfnetlink::nft_tables().is_none_or(|tables| !tables.is_empty()),
    })
}

async fn program_name(flavor: Flavor) -> Result<String, ProgramError> {
    let plain = if flavor.ipv6 { "ip6tables" } else { "iptables" };
    let specific = match flavor.backend {
        Backend::Legacy => format!("{plain}-legacy"),
        Backend::Nft => format!("{plain}-nft"),
    };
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
