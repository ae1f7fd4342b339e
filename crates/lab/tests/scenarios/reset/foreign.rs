//! Things on a worker that are not the cluster's.

use anyhow::Result;
use kubetide_lab::Host;

const PLANT: &str = r#"
    config() {
        echo '{"cniVersion": "1.0.0", "name": "'$1'", "type": "bridge", "bridge": "'$2'",
            "isGateway": true, "ipMasq": true, "ipam": {"type": "host-local", "subnet": "'$3'"}}'
    }
    package=/root/podman-$name
    mkdir -p $package/DEBIAN $package/etc/cni/net.d
    config podman-$name pm-$name 10.88.$number.0/24 >$package/etc/cni/net.d/87-podman-$name.conf
    printf '%s\n' "Package: podman-$name" 'Version: 1' 'Architecture: all' 'Maintainer: lab' \
        'Description: a CNI config' >$package/DEBIAN/control
    dpkg-deb --build $package $package.deb
    dpkg --install $package.deb

    config shop-$name br-$name 10.89.$number.0/24 >/etc/cni/net.d/90-shop-$name.conf
    ip netns add shop-$name
    CNI_COMMAND=ADD CNI_CONTAINERID=shop-$name CNI_NETNS=/run/netns/shop-$name CNI_IFNAME=eth0 \
        CNI_PATH=/opt/cni/bin /opt/cni/bin/bridge </etc/cni/net.d/90-shop-$name.conf
    # The witness would take the plugin's name for a pod's.
    port=$(ip -br link show master br-$name | cut -d@ -f1)
    ip link set $port down
    ip link set $port name port-$name up

    ctr -n k8s.io run --detach --null-io lab.local/busybox:1 job-$name sleep 2147483647

    iptables -A $chain -p tcp --dport 22 -m comment --comment ssh-$name -j ACCEPT
    iptables -A $chain -m conntrack --ctstate ESTABLISHED -m comment --comment replies-$name -j ACCEPT
    iptables -A $chain -i lo -m comment --comment local-$name -j ACCEPT
    iptables -P $chain DROP

    mkdir -p /var/lib/etcd/member/snap /srv/$name/{busy,spaced,linked}
    for file in /var/lib/etcd/member/snap/$name /srv/$name/{busy,spaced,linked}/$name; do
        head -c 4096 /dev/urandom >$file
    done
    root=/var/lib/kubelet
    mkdir -p $root/plugins/busy-$name "$root/with a space $name"
    mount --bind /srv/$name/busy $root/plugins/busy-$name
    mount --bind /srv/$name/spaced "$root/with a space $name"
    ln -s /srv/$name/linked $root/plugins/link-$name
    cd $root/plugins/busy-$name
    setsid sleep infinity </dev/null &>/dev/null &
"#;

const FINGERPRINT: &str = r#"
    files=$(find /etc/cni/net.d /var/lib/etcd /var/lib/cni /srv -type f -path "*$name*" | sort)
    sha256sum $files
    stat -c '%n %i %a %y' $files
    ip -4 -br address show br-$name
    ip -4 route show dev br-$name
    ip -br link show master br-$name
    ip -n shop-$name -4 -br address
    ctr -n k8s.io tasks ls | awk -v job=job-$name '$1 == job { print $1, $2, $3 }' | grep RUNNING
    iptables-save | grep -e "-$name"
    iptables -S $chain | grep -e '^-P.* DROP'
"#;

pub struct Planted {
    variables: String,
    fingerprint: String,
}

impl Planted {
    /// `name` and `number` tell one planting from another, and `chain` gets the DROP policy.
    pub fn on(host: &Host, name: &str, number: u8, chain: &str) -> Result<Self> {
        let variables = format!("name={name} number={number} chain={chain}");
        host.sh(&format!("{variables}{PLANT}"))?;
        let fingerprint = host.sh(&format!("{variables}{FINGERPRINT}"))?;
        Ok(Self { variables, fingerprint })
    }

    pub fn assert_untouched(&self, host: &Host) -> Result<()> {
        assert_eq!(host.sh(&format!("{}{FINGERPRINT}", self.variables))?, self.fingerprint);
        Ok(())
    }
}

/// Starts a host-network sandbox as a CRI client other than the kubelet would.
pub fn run_sandbox(host: &Host, name: &str) -> Result<()> {
    // Protobuf, for fields of under 128 bytes.
    let field = |number: u8, parts: &[&[u8]]| {
        let body = parts.concat();
        [&[number << 3 | 2, body.len() as u8], &body[..]].concat()
    };
    let text = |number, text: &str| field(number, &[text.as_bytes()]);
    let metadata = field(1, &[&text(1, name), &text(2, "its-uid"), &text(3, "tools")]);
    let network_of_node = [1 << 3, 2];
    let security = field(2, &[&field(1, &[&network_of_node])]);
    let request = field(1, &[&metadata, &field(8, &[&text(1, "system.slice"), &security])]);
    let call = "curl -sS --http2-prior-knowledge --unix-socket /run/containerd/containerd.sock \
        -H 'content-type: application/grpc' -H 'te: trailers' --data-binary @- -D - -o /dev/null \
        http://localhost/runtime.v1.RuntimeService/RunPodSandbox";
    let frame = [&[0, 0, 0, 0, request.len() as u8], &request[..]].concat();
    super::assert_has(&host.sh_with_stdin(call, frame)?, &["grpc-status: 0"]);
    Ok(())
}
