//! What in a Corefile keeps the official CoreDNS image from starting.

use std::collections::BTreeSet;

/// Those that are built into the images of the supported releases, and the directive `import`.
const PLUGINS: &str = "acl any auto autopath azure bind bufsize cache cancel chaos clouddns debug \
    dns64 dnssec dnstap erratic errors etcd file forward geoip grpc grpc_server header health \
    hosts https https3 import k8s_external kubernetes loadbalance local log loop metadata minimal \
    multisocket nomad nsid on pprof prometheus proxyproto quic ready reload rewrite root route53 \
    secondary sign template timeouts tls trace transfer tsig view whoami";
const REMOVED_OPTIONS: [(&str, &str); 3] =
    [("kubernetes", "resyncperiod"), ("kubernetes", "transfer"), ("kubernetes", "upstream")];

/// A plugin starts a line of a server's block, and an option a line of its plugin's.
pub fn unsupported(corefile: &str) -> BTreeSet<String> {
    let (mut found, mut depth, mut plugin) = (BTreeSet::new(), 0_usize, "");
    for line in corefile.lines() {
        let words = Vec::from_iter(line.split_whitespace().take_while(|it| !it.starts_with('#')));
        match (depth, words.first().copied()) {
            (_, None | Some("{" | "}")) => {}
            // It may be a variable, such as {$EXTRA}.
            (1, Some(name)) if !name.starts_with('{') => {
                plugin = name;
                if !PLUGINS.split_whitespace().any(|known| known == name) {
                    found.insert(format!("the plugin {name}"));
                }
            }
            (2, Some(option)) if REMOVED_OPTIONS.contains(&(plugin, option)) => {
                found.insert(format!("the option {option} of {plugin}"));
            }
            _ => {}
        }
        let count = |brace| words.iter().filter(|word| **word == brace).count();
        depth = (depth + count("{")).saturating_sub(count("}"));
    }
    found
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_what_the_image_lacks_is_named() {
        let corefile = "(common) {\n  errors\n}\n.:53 {\r\n  import common # proxy\n  {$MORE}\n  # federation\n  \
            kubernetes cluster.local {\n    upstream\n    pods insecure\n  }\n  hosts {\n    10.0.0.1 upstream\n  }\n  \
            template IN A {\n    answer \"{{ .Name }} 60 IN A 10.0.0.1\"\n  }\n  proxy . 10.0.0.2\n}\nother.test {\n  alternate\n}\n";
        let named =
            ["the option upstream of kubernetes", "the plugin alternate", "the plugin proxy"];
        assert_eq!(Vec::from_iter(unsupported(corefile)), named);
    }
}
