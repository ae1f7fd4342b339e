//! Signing certificates. Every parameter is set here, since none of rcgen's defaults is fit for use.

use std::time::Duration;

use jiff::Timestamp;
use kubetide_core::Problem;
use kubetide_core::render::certs::CertSpec;
use rcgen::{
    BasicConstraints, CertificateParams, CustomExtension, DistinguishedName, DnType,
    ExtendedKeyUsagePurpose, IsCa, KeyUsagePurpose, SanType, SerialNumber, SigningKey,
};
use time::OffsetDateTime;
use x509_parser::der_parser::asn1_rs::{Any, FromDer};
use x509_parser::oid_registry::{
    OID_X509_EXT_EXTENDED_KEY_USAGE, OID_X509_EXT_KEY_USAGE, OID_X509_EXT_SUBJECT_ALT_NAME,
};

use super::read::{der_blocks, parse};
use super::{Key, failed, no_certificate, to_pem};
use crate::crypto;

const SIGN: &str = "sign a certificate";
const SEQUENCE: u8 = 0x30;
/// Certificates start a little in the past, for hosts whose clocks are behind.
const BACKDATE: Duration = Duration::from_mins(5);

pub fn self_signed(
    common_name: &str,
    key: &Key,
    now: Timestamp,
    validity: Duration,
) -> Result<String, Problem> {
    let mut params = base(common_name, now, validity)?;
    params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
    params.key_usages.push(KeyUsagePurpose::KeyCertSign);
    params.subject_alt_names = vec![dns_name(common_name)?];
    let certificate = params.self_signed(&key.pair).map_err(failed(SIGN))?;
    Ok(to_pem("CERTIFICATE", certificate.der().to_vec()))
}

/// A signing request. As in kubeadm's, the uses of the key are left to the signer.
pub fn request(spec: &CertSpec, key: &Key) -> Result<String, Problem> {
    const ACTION: &str = "make a signing request";
    if spec.organizations.len() > 1 {
        return Err(failed(ACTION)("it has more than one organization"));
    }
    let mut params = CertificateParams::default();
    describe(&mut params, spec)?;
    let request = params.serialize_request(&key.pair).map_err(failed(ACTION))?;
    Ok(to_pem("CERTIFICATE REQUEST", request.der().to_vec()))
}

/// A CA that can sign.
pub struct Issuer {
    signer: rcgen::Issuer<'static, rcgen::KeyPair>,
    subject: Vec<u8>,
}

impl Issuer {
    /// The first certificate of `certificate_pem` is the one that `key_pem` belongs to.
    pub fn new(certificate_pem: &str, key_pem: &str) -> Result<Self, Problem> {
        let der = der_blocks(certificate_pem)?.swap_remove(0);
        let subject = parse(&der)?.subject().as_raw().to_vec();
        let signer = rcgen::Issuer::from_ca_cert_der(&der.into(), Key::parse(key_pem)?.pair);
        Ok(Self { signer: signer.map_err(failed("use the CA"))?, subject })
    }

    pub fn sign(
        &self,
        spec: &CertSpec,
        key: &Key,
        now: Timestamp,
        validity: Duration,
    ) -> Result<String, Problem> {
        self.sign_for(spec, &key.pair, now, validity)
    }

    /// The same for the key of `old_pem`, from which nothing else is taken.
    pub fn sign_key_of(
        &self,
        spec: &CertSpec,
        old_pem: &str,
        now: Timestamp,
        validity: Duration,
    ) -> Result<String, Problem> {
        let der = der_blocks(old_pem)?.swap_remove(0);
        let key = rcgen::SubjectPublicKeyInfo::from_der(parse(&der)?.public_key().raw)
            .map_err(failed(SIGN))?;
        self.sign_for(spec, &key, now, validity)
    }

    fn sign_for(
        &self,
        spec: &CertSpec,
        key: &impl rcgen::PublicKeyData,
        now: Timestamp,
        validity: Duration,
    ) -> Result<String, Problem> {
        let mut params = base(&spec.common_name, now, validity)?;
        describe(&mut params, spec)?;
        let usages = &mut params.extended_key_usages;
        usages.extend(spec.server_auth.then_some(ExtendedKeyUsagePurpose::ServerAuth));
        usages.extend(spec.client_auth.then_some(ExtendedKeyUsagePurpose::ClientAuth));
        let subject = (spec.organizations.len() > 1).then(|| encoded_subject(spec));
        self.issue(params, key, subject.as_deref())
    }

    /// A certificate for `key` with the subject, names and uses of `old_pem`, byte for byte.
    pub fn renew(
        &self,
        old_pem: &str,
        key: &Key,
        now: Timestamp,
        validity: Duration,
    ) -> Result<String, Problem> {
        let der = der_blocks(old_pem)?.swap_remove(0);
        let old = parse(&der)?;
        let mut params = base("", now, validity)?;
        params.key_usages.clear();
        let kept = [
            OID_X509_EXT_KEY_USAGE,
            OID_X509_EXT_EXTENDED_KEY_USAGE,
            OID_X509_EXT_SUBJECT_ALT_NAME,
        ];
        for extension in old.extensions().iter().filter(|it| kept.contains(&it.oid)) {
            let oid = Vec::from_iter(extension.oid.iter().into_iter().flatten());
            let mut copy = CustomExtension::from_oid_content(&oid, extension.value.to_vec());
            copy.set_criticality(extension.critical);
            params.custom_extensions.push(copy);
        }
        self.issue(params, &key.pair, Some(old.subject().as_raw()))
    }

    /// Signs a leaf. `subject`, in DER, replaces that of `params`.
    fn issue(
        &self,
        mut params: CertificateParams,
        key: &impl rcgen::PublicKeyData,
        subject: Option<&[u8]>,
    ) -> Result<String, Problem> {
        params.is_ca = IsCa::ExplicitNoCa;
        params.use_authority_key_identifier_extension = true;
        let certificate = params.signed_by(key, &self.signer).map_err(failed(SIGN))?;
        Ok(to_pem("CERTIFICATE", self.with_exact_names(certificate.der(), subject)?))
    }

    /// rcgen keeps one attribute of each type, so a CA named `DC=com, DC=example` would sign
    /// certificates that do not verify, and a user would lose all groups but one. This puts the
    /// right names in, and signs again.
    fn with_exact_names(&self, der: &[u8], subject: Option<&[u8]>) -> Result<Vec<u8>, Problem> {
        const ISSUER_FIELD: usize = 3;
        const SUBJECT_FIELD: usize = 5;
        const BIT_STRING: u8 = 0x03;
        let signed = parse(der)?;
        if signed.issuer().as_raw() == self.subject && subject.is_none() {
            return Ok(der.to_vec());
        }
        let [body, algorithm, _] = elements(der)?[..] else { return Err(no_certificate()) };
        let (mut fields, subject) = (elements(body)?, subject.unwrap_or(signed.subject().as_raw()));
        *fields.get_mut(ISSUER_FIELD).ok_or_else(no_certificate)? = &self.subject;
        *fields.get_mut(SUBJECT_FIELD).ok_or_else(no_certificate)? = subject;
        let body = encode(SEQUENCE, &fields);
        let signature = self.signer.key().sign(&body).map_err(failed(SIGN))?;
        let unused_bits = [0];
        Ok(encode(SEQUENCE, &[&body, algorithm, &encode(BIT_STRING, &[&unused_bits, &signature])]))
    }
}

/// The elements of a DER sequence, each with its header.
fn elements(sequence: &[u8]) -> Result<Vec<&[u8]>, Problem> {
    let read = |bytes| Any::from_der(bytes).map_err(|_| no_certificate());
    let mut unread = read(sequence)?.1.data;
    let mut found = Vec::new();
    while !unread.is_empty() {
        let rest = read(unread)?.0;
        found.push(&unread[..unread.len() - rest.len()]);
        unread = rest;
    }
    Ok(found)
}

fn encode(tag: u8, parts: &[&[u8]]) -> Vec<u8> {
    const LONG_FORM: u8 = 0x80;
    let contents = parts.concat();
    let digits: Vec<_> = contents.len().to_be_bytes().into_iter().skip_while(|b| *b == 0).collect();
    let length = match u8::try_from(contents.len()) {
        Ok(short) if short < LONG_FORM => vec![short],
        _ => [vec![LONG_FORM | digits.len() as u8], digits].concat(),
    };
    [vec![tag], length, contents].concat()
}

fn base(
    common_name: &str,
    now: Timestamp,
    validity: Duration,
) -> Result<CertificateParams, Problem> {
    let now = OffsetDateTime::from_unix_timestamp(now.as_second()).map_err(failed(SIGN))?;
    let end = validity.try_into().ok().and_then(|validity| now.checked_add(validity));
    let mut serial = crypto::random::<8>();
    serial[0] = serial[0] & 0x7f | 0x40;
    let mut params = CertificateParams::default();
    params.not_before = now - BACKDATE;
    params.not_after = end.ok_or_else(|| failed(SIGN)("its validity is too long"))?;
    params.serial_number = Some(SerialNumber::from_slice(&serial));
    params.key_usages = vec![KeyUsagePurpose::DigitalSignature, KeyUsagePurpose::KeyEncipherment];
    params.distinguished_name = DistinguishedName::new();
    params.distinguished_name.push(DnType::CommonName, common_name);
    Ok(params)
}

/// Sets the subject, with only the first group, and the SANs.
fn describe(params: &mut CertificateParams, spec: &CertSpec) -> Result<(), Problem> {
    params.distinguished_name = DistinguishedName::new();
    if let Some(group) = spec.organizations.first() {
        params.distinguished_name.push(DnType::OrganizationName, group.as_str());
    }
    params.distinguished_name.push(DnType::CommonName, spec.common_name.as_str());
    params.subject_alt_names =
        spec.dns_names.iter().map(|it| dns_name(it)).collect::<Result<_, _>>()?;
    params.subject_alt_names.extend(spec.ips.iter().copied().map(SanType::IpAddress));
    Ok(())
}

fn encoded_subject(spec: &CertSpec) -> Vec<u8> {
    const SET: u8 = 0x31;
    const OID: u8 = 0x06;
    const UTF8_STRING: u8 = 0x0c;
    const ORGANIZATION: &[u8] = &[0x55, 4, 10];
    const COMMON_NAME: &[u8] = &[0x55, 4, 3];
    let attribute = |kind, text: &String| {
        let pair = [encode(OID, &[kind]), encode(UTF8_STRING, &[text.as_bytes()])].concat();
        encode(SET, &[&encode(SEQUENCE, &[&pair])])
    };
    let groups =
        Vec::from_iter(spec.organizations.iter().flat_map(|it| attribute(ORGANIZATION, it)));
    encode(SEQUENCE, &[&groups, &attribute(COMMON_NAME, &spec.common_name)])
}

fn dns_name(name: &str) -> Result<SanType, Problem> {
    Ok(SanType::DnsName(name.try_into().map_err(failed(SIGN))?))
}

#[cfg(test)]
mod tests {
    use kubetide_core::config::KeyAlgorithm;
    use kubetide_core::facts::KeyState;

    use super::*;
    use crate::pki::{certificates, is_signed_by, observe_pair};

    const YEAR: Duration = Duration::from_hours(365 * 24);

    fn spec(organizations: &[&str]) -> CertSpec {
        CertSpec {
            common_name: "leaf".into(),
            organizations: organizations.iter().map(|group| (*group).to_owned()).collect(),
            dns_names: vec!["*.example".into()],
            ips: vec!["fd00::1".parse().unwrap()],
            server_auth: true,
            client_auth: false,
        }
    }

    #[test]
    fn a_leaf_verifies_against_its_own_ca_only() {
        let now = Timestamp::from_second(1_800_000_000).unwrap();
        for (algorithm, label) in [
            (KeyAlgorithm::Rsa2048, "-----BEGIN RSA PRIVATE KEY-----\n"),
            (KeyAlgorithm::EcdsaP256, "-----BEGIN EC PRIVATE KEY-----\n"),
            (KeyAlgorithm::EcdsaP384, "-----BEGIN EC PRIVATE KEY-----\n"),
        ] {
            let [key, other] = [(); 2].map(|()| Key::generate(algorithm).unwrap());
            assert!(key.pem().expose().starts_with(label));
            let [ca, namesake] =
                [&key, &other].map(|key| self_signed("ca", key, now, YEAR).unwrap());
            let issuer = Issuer::new(&ca, key.pem().expose()).unwrap();
            let [leaf, again] =
                [(); 2].map(|()| issuer.sign(&spec(&["a"]), &other, now, YEAR).unwrap());
            assert!(is_signed_by(&leaf, &ca) && !is_signed_by(&leaf, &namesake));
            let serial = |pem| parse(&der_blocks(pem).unwrap()[0]).unwrap().raw_serial_as_string();
            assert_ne!(serial(&leaf), serial(&again));
            let read = certificates(&leaf).unwrap().remove(0);
            assert_eq!((read.not_before, read.not_after), (now - BACKDATE, now + YEAR));
            assert_eq!((read.dns_names, read.ips), (spec(&[]).dns_names, spec(&[]).ips));
            let in_groups = issuer.sign(&spec(&["a", "b", "c"]), &other, now, YEAR).unwrap();
            let subject = parse(&der_blocks(&in_groups).unwrap()[0]).unwrap().subject().to_string();
            assert_eq!(
                (subject.as_str(), is_signed_by(&in_groups, &ca)),
                ("O=a, O=b, O=c, CN=leaf", true)
            );
        }
    }

    #[test]
    fn a_renewal_changes_only_the_key_the_serial_and_the_dates() {
        let [ca_key, old_key, new_key] =
            [(); 3].map(|()| Key::generate(KeyAlgorithm::EcdsaP256).unwrap());
        let (then, now) = (Timestamp::UNIX_EPOCH, Timestamp::UNIX_EPOCH + 2 * YEAR);
        let ca = self_signed("ca", &ca_key, then, 10 * YEAR).unwrap();
        let issuer = Issuer::new(&ca, ca_key.pem().expose()).unwrap();
        let old = issuer.sign(&spec(&["a", "b"]), &old_key, then, YEAR).unwrap();
        let new = issuer.renew(&old, &new_key, now, YEAR).unwrap();
        let pair = observe_pair(&new, Some(new_key.pem().expose()), Some(&ca)).unwrap();
        assert_eq!((pair.key, pair.chains), (KeyState::Matches, true));
        assert_eq!(pair.certificate.not_after, now + YEAR);
        let says = |pem: &str| {
            let der = der_blocks(pem).unwrap().remove(0);
            let read = parse(&der).unwrap();
            let uses = (read.key_usage(), read.extended_key_usage(), read.basic_constraints());
            format!("{} {:?} {uses:?}", read.subject(), read.subject_alternative_name())
        };
        assert_eq!(says(&new), says(&old));
    }

    #[test]
    fn a_ca_whose_name_repeats_an_attribute_signs_under_that_name() {
        let key = Key::generate(KeyAlgorithm::EcdsaP256).unwrap();
        let mut params = base("corp", Timestamp::UNIX_EPOCH, YEAR).unwrap();
        params.distinguished_name.push(DnType::OrganizationName, "one");
        params.distinguished_name.push(DnType::CustomDnType(vec![2, 5, 4, 10]), "two");
        let ca = params.self_signed(&key.pair).unwrap().pem();
        let signed = Issuer::new(&ca, key.pem().expose())
            .and_then(|issuer| issuer.sign(&spec(&[]), &key, Timestamp::UNIX_EPOCH, YEAR));
        let leaf = signed.unwrap();
        assert!(is_signed_by(&leaf, &ca));
        let [leaf, ca] = [&leaf, &ca].map(|pem| der_blocks(pem).unwrap().remove(0));
        assert_eq!(parse(&leaf).unwrap().issuer().as_raw(), parse(&ca).unwrap().subject().as_raw());
    }
}
