//! The manual's example for BIRD.

use anyhow::Result;
use kubetide_lab::bgp::Site;
use kubetide_lab::{Traffic, cluster};

use crate::scenario;

#[test]
#[ignore = "needs the lab"]
fn the_route_follows_the_api_servers_across_subnets() -> Result<()> {
    scenario("bgp", |lab| {
        let site = Site::create(lab)?;
        let mut client = Traffic::writes(lab, &site.control_planes[0])?;
        let hung = site.settle()?;
        hung.sh("pkill -STOP -x kube-apiserver")?;
        site.await_withdrawal(hung)?;
        client.await_answer()?;
        hung.sh("pkill -CONT -x kube-apiserver")?;

        let dead = site.settle()?;
        dead.power_off()?;
        site.await_withdrawal(dead)?;
        client.await_answer()?;
        assert_eq!(cluster::nodes(site.target()?)?, "cp1 cp2 cp3");
        client.assert_no_write_lost(site.target()?).map(drop)
    })
}
