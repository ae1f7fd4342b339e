//! A dual-stack control plane that never holds a CA's key, and whose components are not root.

use anyhow::Result;
use kubetide_lab::DEFAULT_RELEASE;
use kubetide_lab::Host;
use kubetide_lab::cluster::{self, CONFIG};
use kubetide_lab::fixtures::{KubeadmConfig, PodNetwork};

use super::{KUBECTL, NEW_KEY, assert_clean, copy, hosts};
use crate::operator::{assert_has, eventually, succeed};
use crate::scenario;

const EXTRAS: &str = "  serviceSubnet: 10.96.0.0/16,fd00:96::/112
encryptionAlgorithm: ECDSA-P256
featureGates: {RootlessControlPlane: true}
";
const REQUESTS: &str = "$(find /etc/kubernetes -name '*.csr')";

#[test]
#[ignore = "needs the lab"]
fn signed_elsewhere_dual_stack_and_rootless() -> Result<()> {
    scenario("external-ca", |lab| {
        let [cp1, signer] = &hosts(lab, [("cp1", 11), ("signer", 31)])?;
        let config = KubeadmConfig {
            version: DEFAULT_RELEASE,
            pod_subnet: "10.244.0.0/16,fd00:244::/56",
            extra: EXTRAS,
            ..KubeadmConfig::default()
        };
        cp1.write(CONFIG, config.yaml(), 0o600)?;
        succeed(cp1, &format!("kubeadm certs generate-csr --config {CONFIG}"))?;
        copy(cp1, signer, REQUESTS)?;
        sign(signer)?;
        copy(signer, cp1, "$(find /etc/kubernetes -name '*.crt')")?;
        complete_kubeconfigs(cp1)?;

        succeed(cp1, &format!("kubeadm init --config {CONFIG}"))?;
        cluster::add_pod_network(cp1, &PodNetwork::default())?;
        assert_eq!(cp1.sh("find /etc/kubernetes -name '*ca.key'")?, "");
        for component in ["etcd", "kube-apiserver", "kube-controller", "kube-scheduler"] {
            let user = eventually(cp1, &format!("ps -o uid= -p $(pgrep ^{component})"))?;
            assert_ne!(user.trim().parse::<u32>()?, 0, "{component} runs as root");
        }
        eventually(cp1, &format!("{KUBECTL} wait --for=condition=Ready node/cp1"))?;
        cluster::start_pods(cp1, "web", cp1, 1)?;
        cluster::await_pods(cp1, "web", 1)?;
        let ranges = cp1.kubectl(["get", "node/cp1", "servicecidr/kubernetes", "-oyaml"])?;
        assert_has(&ranges, &["10.244.0.0/24", "fd00:244::/64", "10.96.0.0/16", "fd00:96::/112"]);

        succeed(cp1, "kubeadm reset --force")?;
        // These are the operator's, and no tool's to remove.
        cp1.sh("rm /etc/kubernetes/*.conf.crt")?;
        assert_clean(cp1)
    })
}

fn sign(signer: &Host) -> Result<()> {
    signer.sh(&format!(
        "cd /etc/kubernetes/pki
        for ca in ca front-proxy-ca etcd/ca; do
            openssl req -x509 {NEW_KEY} -days 3650 -subj /CN=outside-${{ca//\\//-}} -keyout $ca.key -out $ca.crt
        done
        for request in {REQUESTS}; do
            case $request in
                *etcd*) ca=etcd/ca ;;
                *front-proxy*) ca=front-proxy-ca ;;
                *) ca=ca ;;
            esac
            openssl x509 -req -in $request -days 365 -CA $ca.crt -CAkey $ca.key -copy_extensions copy \
                -extfile <(echo extendedKeyUsage=serverAuth,clientAuth) -out ${{request%.csr}}.crt
        done"
    ))
    .map(drop)
}

/// Adds what `generate-csr` leaves to the operator: certificates, and the service accounts' key.
fn complete_kubeconfigs(host: &Host) -> Result<()> {
    host.sh("cd /etc/kubernetes
        for name in admin super-admin kubelet controller-manager scheduler; do
            export KUBECONFIG=$name.conf
            read -r cluster user < <(kubectl config view -ojsonpath='{.clusters[0].name} {.users[0].name}{\"\\n\"}')
            kubectl config set-cluster $cluster --certificate-authority=pki/ca.crt --embed-certs
            kubectl config set-credentials $user --client-certificate=$name.conf.crt --embed-certs
        done
        openssl ecparam -name prime256v1 -genkey -noout -out pki/sa.key
        openssl pkey -in pki/sa.key -pubout -out pki/sa.pub")
        .map(drop)
}
