//! Reading a signing request.

use std::net::IpAddr;

use kubetide_core::planner::maintain::serving::Asked;
use x509_parser::prelude::{FromDer, GeneralName, ParsedExtension, X509CertificationRequest};

pub fn asked_in(pem: &[u8]) -> Option<Asked> {
    let block = pem::parse(pem).ok()?;
    let (_, request) = X509CertificationRequest::from_der(block.contents()).ok()?;
    let subject = &request.certification_request_info.subject;
    let mut asked = Asked {
        // Go takes the last.
        common_name: subject.iter_common_name().last()?.as_str().ok()?.into(),
        organizations: subject
            .iter_organization()
            .map(|it| it.as_str().map(String::from))
            .collect::<Result<_, _>>()
            .ok()?,
        ..Asked::default()
    };
    for extension in request.requested_extensions()? {
        let ParsedExtension::SubjectAlternativeName(names) = extension else { return None };
        for name in &names.general_names {
            match name {
                GeneralName::DNSName(name) => asked.dns_names.push((*name).into()),
                GeneralName::IPAddress(bytes) => {
                    let v4 = <[u8; 4]>::try_from(*bytes).map(IpAddr::from);
                    asked
                        .ips
                        .push(v4.or_else(|_| <[u8; 16]>::try_from(*bytes).map(IpAddr::from)).ok()?);
                }
                _ => asked.has_other_names = true,
            }
        }
    }
    // A second list of extensions could hide more names.
    (request.certification_request_info.attributes().len() == 1).then_some(asked)
}
