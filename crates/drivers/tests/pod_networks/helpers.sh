# What the layouts are made with. $IPT is the iptables that the cluster uses.
CNI=/etc/cni/net.d
mkdir -p $CNI /var/lib/cni/results

id_of() { printf %s "$1" | sha256sum | cut -c1-64; }

# config FILE NETWORK PLUGINS
config() { echo "{\"cniVersion\": \"1.0.0\", \"name\": \"$2\", \"plugins\": [$3]}" >"$CNI/$1"; }

# bridge NAME ADDRESS
bridge() { ip link add "$1" up type bridge; ip address add "$2" dev "$1"; }

# Stands in for dummy, IPIP and WireGuard links too, which not every kernel has.
tunnel() { ip link add "$1" up type vxlan id $((0x$(id_of "$1" | cut -c1-5))) dstport 4789; }

state() { for folder; do mkdir -p "$folder"; echo state >"$folder/state"; done; }

# chain TABLE NAME [BUILT-IN CHAIN THAT JUMPS TO IT] [COMMENT]
chain() {
    $IPT -t "$1" -N "$2"
    if [ $# -gt 2 ]; then $IPT -t "$1" -A "$3" -m comment --comment "${4:-jump}" -j "$2"; fi
}

# attach CONTAINER CONFIG-FILE HOST-LINK ADDRESS POD-UID [BRIDGE]: what a CNI ADD leaves.
attach() {
    local id network
    id=$(id_of "$1")
    network=$(sed -n '1s/.*"name": "\([^"]*\)", "plugins.*/\1/p' "$CNI/$2")
    ip netns add "cni-$1"
    ip link add "$3" up ${6:+master $6} type veth peer name eth0 netns "cni-$1"
    cat >"/var/lib/cni/results/$network-$id-eth0" <<END
{"kind": "cniCacheV1", "containerId": "$id", "networkName": "$network", "ifName": "eth0",
 "config": "$(base64 -w0 "$CNI/$2")",
 "cniArgs": [["K8S_POD_NAME", "$1"], ["K8S_POD_UID", "$5"]],
 "result": {"ips": [{"address": "$4"}], "interfaces": [${6:+{\"name\": \"$6\"\},}
   {"name": "$3"}, {"name": "eth0", "sandbox": "/var/run/netns/cni-$1"}]}}
END
    if grep -q host-local "$CNI/$2" || [ "$network" = cbr0 ]; then
        mkdir -p "/var/lib/cni/networks/$network"
        printf '%s\r\neth0' "$id" >"/var/lib/cni/networks/$network/${4%/*}"
        touch "/var/lib/cni/networks/$network/"{lock,last_reserved_ip.0}
    fi
}

# masquerade CONTAINER NETWORK ADDRESS
masquerade() {
    local name comment=(-m comment --comment "name: \"$2\" id: \"$(id_of "$1")\"")
    name=CNI-$(id_of "masq$1" | cut -c1-24)
    $IPT -t nat -N "$name"
    $IPT -t nat -A "$name" ! -d 224.0.0.0/4 "${comment[@]}" -j MASQUERADE
    $IPT -t nat -A POSTROUTING -s "$3" "${comment[@]}" -j "$name"
}

# host_port CONTAINER NETWORK ADDRESS PORT
host_port() {
    local name
    name=CNI-DN-$(id_of "dnat$1" | cut -c1-21)
    if ! $IPT -t nat -S CNI-HOSTPORT-DNAT &>/dev/null; then
        chain nat CNI-HOSTPORT-MASQ POSTROUTING "CNI portfwd requiring masquerade"
        chain nat CNI-HOSTPORT-SETMARK
        chain nat CNI-HOSTPORT-DNAT PREROUTING
        $IPT -t nat -A CNI-HOSTPORT-SETMARK -j MARK --set-xmark 0x2000/0x2000
    fi
    $IPT -t nat -N "$name"
    $IPT -t nat -A "$name" -s 127.0.0.1 -j CNI-HOSTPORT-SETMARK
    $IPT -t nat -A "$name" -p tcp -j DNAT --to-destination "$3:80"
    $IPT -t nat -A CNI-HOSTPORT-DNAT -p tcp -m multiport --dports "$4" \
        -m comment --comment "dnat name: \"$2\" id: \"$(id_of "$1")\"" -j "$name"
}

kube_proxy() {
    local IPT=$IPT
    for IPT in "$IPT" "${IPT/ip/ip6}"; do
        chain nat KUBE-SERVICES PREROUTING "kubernetes service portals"
        chain nat KUBE-POSTROUTING POSTROUTING "kubernetes postrouting rules"
        chain filter KUBE-FORWARD FORWARD "kubernetes forwarding rules"
        chain filter KUBE-FIREWALL INPUT
        chain filter KUBE-EXTERNAL-SERVICES INPUT "kubernetes externally-visible service portals"
        chain mangle KUBE-IPTABLES-HINT
        for table in filter nat mangle; do chain $table KUBE-KUBELET-CANARY; chain $table KUBE-PROXY-CANARY; done
        for name in NODEPORTS MARK-MASQ SVC-NPX46M4PTMTKRN6Y SEP-IT2ZTR26TO4XFPTO; do chain nat KUBE-$name; done
        $IPT -t nat -A KUBE-SERVICES -m comment --comment "default/kubernetes:https cluster IP" -j KUBE-SVC-NPX46M4PTMTKRN6Y
        $IPT -t nat -A KUBE-SVC-NPX46M4PTMTKRN6Y -j KUBE-SEP-IT2ZTR26TO4XFPTO
        $IPT -t nat -A KUBE-SEP-IT2ZTR26TO4XFPTO -j KUBE-MARK-MASQ
    done
}

# A host with a firewall, Docker, and podman's config from a package.
host() {
    ip link add eth0 up type veth peer name uplink
    ip link set uplink up
    ip address add 198.18.0.2/24 dev eth0
    ip route add default via 198.18.0.1
    bridge docker0 172.17.0.1/16
    chain nat DOCKER PREROUTING
    $IPT -t nat -A POSTROUTING -s 172.17.0.0/16 ! -o docker0 -j MASQUERADE
    for program in "$IPT" "${IPT/ip/ip6}"; do
        $program -A INPUT -p tcp --dport 22 -m comment --comment "it's \"SSH\" -j KUBE-FIREWALL" -j ACCEPT
        $program -P INPUT DROP
        $program -t nat -N site
        $program -t mangle -N site
    done
    nft add table inet site
    ipset create blocked hash:ip

    mkdir -p /var/lib/dpkg/{info,updates} /run/deb/DEBIAN /run/deb$CNI
    touch /var/lib/dpkg/status
    printf 'Package: podman\nVersion: 1\nArchitecture: all\nMaintainer: test\nDescription: test\n' >/run/deb/DEBIAN/control
    CNI=/run/deb$CNI config 87-podman-bridge.conflist podman \
        '{"type": "bridge", "bridge": "cni-podman0", "ipam": {"type": "host-local", "subnet": "10.88.0.0/16"}}'
    dpkg-deb --build /run/deb /run/podman.deb
    dpkg --install /run/podman.deb
}

# What arrives after the join, with names that look like the cluster's.
latecomers() {
    bridge cni-podman0 10.88.0.1/16
    attach web 87-podman-bridge.conflist veth00000web 10.88.0.2/16 "" cni-podman0
    masquerade web podman 10.88.0.2
    config 90-own.conflist own '{"type": "bridge", "bridge": "lxcbr0"}'
    bridge lxcbr0 10.0.3.1/24
    tunnel calibre
    ip netns add vpn
    ip route add 10.50.0.0/24 via 198.18.0.9 proto bird
    ip rule add from 198.18.0.2 lookup 77
    chain filter KUBE-ADMINS INPUT
}

# Everything that reset could touch, as told by other programs.
witness() {
    ip -brief link | cut -d' ' -f1
    ip -oneline -4 address | awk '{print $2, $4}'
    ip -4 route show table all | sed 's/ linkdown//'
    ip -6 route show table all | { grep -E 'via|blackhole' || true; }
    ip rule
    ip netns | cut -d' ' -f1 | sort
    for program in ip{,6}tables-{legacy,nft}-save; do $program 2>/dev/null | sed '/^#/d; s/ \[[0-9:]*\]$//'; done
    nft list tables
    ipset list -name
    find /etc/cni /var/lib/cni -type f -exec sha256sum {} + | sort -k2
    find /etc/cni /var/lib /run -mindepth 1 -maxdepth 3 -type d \
        ! -path '/run/etc*' ! -path '/var/lib/kubetide*' ! -path '/var/lib/dpkg*' | sort
}
