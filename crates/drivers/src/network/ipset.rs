//! ipsets, through the host's `ipset`.

use kubetide_core::Problem;
use kubetide_core::network::{Hidden, Ipset, Tool, ipvs};

use super::{LIMIT, all, nfnetlink};
use crate::program;

pub async fn observe(hidden: &mut Vec<Hidden>) -> Result<Option<Vec<Ipset>>, Problem> {
    let in_kernel = nfnetlink::ipsets();
    if in_kernel.as_ref().is_some_and(Vec::is_empty) {
        return Ok(None);
    }
    if !program::is_installed("ipset") {
        hidden.push(Hidden { tool: Tool::Ipset, names: in_kernel });
        return Ok(None);
    }
    let mut sets = Vec::new();
    for name in names().await? {
        let mut members = Vec::new();
        if ipvs::names_services(&name) {
            let saved = program::run(&["ipset", "save", &name], "", LIMIT).await?;
            let entries =
                saved.lines().filter_map(|line| line.strip_prefix("add ")?.split(' ').nth(1));
            members.extend(entries.map(str::to_owned));
        }
        sets.push(Ipset { name, members });
    }
    Ok(Some(sets))
}

/// The kernel refuses to destroy a set that a rule refers to. It also refuses while a list of sets
/// holds it, or for a moment after an nft rule is deleted, hence the further passes.
pub async fn destroy(planned: &[String]) -> Result<(), Problem> {
    const PASSES: u32 = 5;
    const PAUSE: std::time::Duration = std::time::Duration::from_millis(200);
    let mut outcome = Ok(());
    for pass in 0..PASSES {
        tokio::time::sleep(PAUSE * pass).await;
        let mut results = Vec::new();
        for name in names().await?.into_iter().filter(|name| planned.contains(name)) {
            let result = program::run(&["ipset", "destroy", &name], "", LIMIT).await;
            results.push(result.map(drop).map_err(Problem::from));
        }
        outcome = all(results);
        if outcome.is_ok() {
            break;
        }
    }
    outcome
}

async fn names() -> Result<Vec<String>, Problem> {
    let listing = program::run(&["ipset", "list", "-name"], "", LIMIT).await?;
    Ok(listing.lines().map(str::to_owned).collect())
}
