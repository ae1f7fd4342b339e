//! Dumps of iptables and IPVS read back, and a reset deletes only rules that the dump showed.
#![no_main]

use std::net::IpAddr;

use kubetide_core::Fact;
use kubetide_core::network::iptables::{Backend, Flavor, Ruleset, Table};
use kubetide_core::network::{Action, Evidence, Inventory, Sandboxes, ipvs, judge};

const FLAVOR: Flavor = Flavor { backend: Backend::Nft, ipv6: false };

fn saved(table: &Table) -> String {
    let chains = table.chains.iter().map(|chain| format!(":{chain} - [0:0]\n"));
    let rules = table.rules.iter().map(|rule| format!("-A {} {}\n", rule.chain, rule.spec));
    format!("*{}\n{}COMMIT\n", table.name, chains.chain(rules).collect::<String>())
}

fn listed(service: &ipvs::Service) -> String {
    let host = match service.address.ip() {
        IpAddr::V4(ip) => format!("{:08X}", ip.to_bits()),
        IpAddr::V6(ip) => format!("[{ip}]"),
    };
    let protocol = service.protocol.name().to_uppercase();
    format!("{protocol}  {host}:{:04X} rr\n", service.address.port())
}

libfuzzer_sys::fuzz_target!(|text: &str| {
    let services = ipvs::parse(text);
    assert_eq!(ipvs::parse(&services.iter().map(listed).collect::<String>()), services);

    let ruleset = Ruleset::parse(FLAVOR, text);
    let dump: String = ruleset.tables.iter().map(saved).collect();
    assert_eq!(Ruleset::parse(FLAVOR, &dump), ruleset);

    // Only judging splits a rule into its words.
    let iptables = vec![Fact::Known(ruleset.clone())];
    let inventory = Inventory { iptables, ..Inventory::default() };
    let evidence = Evidence::gather(&inventory, &Sandboxes::default());
    for removal in judge(&inventory, &evidence, None).removals {
        let Action::EditIptables { edits, .. } = removal.action else { continue };
        let script = ruleset.script(&edits);
        for rule in script.split('\n').filter_map(|line| line.strip_prefix("-D ")) {
            assert!(dump.contains(&format!("\n-A {rule}\n")));
        }
    }
});
