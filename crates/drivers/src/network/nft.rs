//! nftables, through the host's `nft`.

use kubetide_core::network::{Hidden, NftRule, NftTable, Tool, known};
use kubetide_core::{Problem, problem};
use serde_json::{Value, json};

use super::{LIMIT, nfnetlink};
use crate::program;

pub async fn observe(hidden: &mut Vec<Hidden>) -> Result<Option<Vec<NftTable>>, Problem> {
    let names = nfnetlink::nft_tables();
    if names.as_ref().is_some_and(Vec::is_empty) {
        return Ok(None);
    }
    if !program::is_installed("nft") {
        hidden.push(Hidden { tool: Tool::Nft, names });
        return Ok(None);
    }
    Ok(Some(tables().await?))
}

/// It lists no table's contents but the CNI plugins': an older `nft` can crash on the sets that
/// kube-proxy's newer one has made.
async fn tables() -> Result<Vec<NftTable>, Problem> {
    let mut tables = Vec::new();
    for line in program::run(&["nft", "list", "tables"], "", LIMIT).await?.lines() {
        if let Some((family, name)) =
            line.strip_prefix("table ").and_then(|rest| rest.split_once(' '))
        {
            let rules = match known::CNI_NFT_TABLES.contains(&name) {
                true => rules(family, name).await?,
                false => Vec::new(),
            };
            tables.push(NftTable { family: family.to_owned(), name: name.to_owned(), rules });
        }
    }
    Ok(tables)
}

async fn rules(family: &str, table: &str) -> Result<Vec<NftRule>, Problem> {
    let listing =
        program::run(&["nft", "--json", "list", "table", family, table], "", LIMIT).await?;
    let listing: Value = serde_json::from_str(&listing)
        .map_err(|error| problem!(CommandFailed, "cannot understand the output of nft: {error}"))?;
    let rule = |object: &Value| {
        let rule = &object["rule"];
        Some(NftRule {
            chain: rule["chain"].as_str()?.to_owned(),
            handle: rule["handle"].as_u64()?,
            comment: rule["comment"].as_str()?.to_owned(),
        })
    };
    Ok(listing["nftables"].as_array().into_iter().flatten().filter_map(rule).collect())
}

pub async fn delete_tables(planned: &[NftTable]) -> Result<(), Problem> {
    for table in tables().await?.iter().filter(|table| planned.contains(table)) {
        program::run(&["nft", "delete", "table", &table.family, &table.name], "", LIMIT).await?;
    }
    Ok(())
}

pub async fn delete_rules(planned: &NftTable) -> Result<(), Problem> {
    let NftTable { family, name, rules } = planned;
    let commands: Vec<_> = (tables().await?.iter())
        .filter(|table| table.family == *family && table.name == *name)
        .flat_map(|table| &table.rules)
        .filter(|rule| rules.contains(rule))
        .map(|NftRule { chain, handle, .. }| {
            json!({"delete": {"rule": {"family": family, "table": name, "chain": chain, "handle": handle}}})
        })
        .collect();
    if !commands.is_empty() {
        let batch = json!({"nftables": commands}).to_string();
        program::run(&["nft", "--json", "--file", "-"], &batch, LIMIT).await?;
    }
    Ok(())
}
