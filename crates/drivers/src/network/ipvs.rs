//! IPVS services: read from `/proc`, deleted through the host's `ipvsadm`.

use std::path::Path;

use kubetide_core::Problem;
use kubetide_core::network::ipvs::{self, Service};
use kubetide_core::network::{Hidden, Tool};

use super::LIMIT;
use crate::{files, program};

pub fn observe(hidden: &mut Vec<Hidden>) -> Result<Option<Vec<Service>>, Problem> {
    let services = services()?;
    if services.is_some() && !program::is_installed("ipvsadm") {
        hidden.push(Hidden { tool: Tool::Ipvsadm, names: None });
    }
    Ok(services)
}

pub async fn delete(planned: &[Service]) -> Result<(), Problem> {
    for service in services()?.into_iter().flatten().filter(|service| planned.contains(service)) {
        let (kind, address) =
            (format!("--{}-service", service.protocol.name()), service.address.to_string());
        program::run(&["ipvsadm", "--delete-service", &kind, &address], "", LIMIT).await?;
    }
    Ok(())
}

fn services() -> Result<Option<Vec<Service>>, Problem> {
    Ok(files::read_optional(Path::new("/proc/thread-self/net/ip_vs"))?.as_deref().map(ipvs::parse))
}
