# What each pod network leaves on a node with one pod. The names are upstream's.
PORTMAP='{"type": "portmap", "capabilities": {"portMappings": true}}'

calico_parts() {
    echo token >$CNI/calico-kubeconfig
    state $CNI/calico-tls /var/lib/calico /run/calico /run/nodeagent
    ipset create cali40masq-ipam-pools hash:net
    chain filter cali-INPUT INPUT cali:Cz_u1IQiXIMmKD4c
    chain filter cali-tw-cali0123456789a
    chain nat cali-POSTROUTING POSTROUTING cali:O3lYWMrLQYEMJtB5
    $IPT -t nat -A cali-POSTROUTING -m set --match-set cali40masq-ipam-pools src -j MASQUERADE
    $IPT -A FORWARD -m comment --comment cali:S93hcgKJrXEqnTfs -m mark --mark 0x10000/0x10000 -j ACCEPT
}

calico() {
    config 10-calico.conflist k8s-pod-network '{"type": "calico", "ipam": {"type": "calico-ipam"},
        "kubernetes": {"kubeconfig": "/etc/cni/net.d/calico-kubeconfig"}}, '"$PORTMAP"
    calico_parts
    attach pod 10-calico.conflist cali0123456789a 10.244.2.5/32 uid
    host_port pod k8s-pod-network 10.244.2.5 8080
    tunnel vxlan.calico
    ip route add 10.244.2.5 dev cali0123456789a
    ip route add blackhole 10.244.2.0/26 proto bird
    ip route add 10.244.3.0/26 via 198.18.0.3 proto bird
    ip route add 10.99.0.0/26 via 198.18.0.4 proto 80
}

flannel_parts() {
    tunnel flannel.1
    ip address add 10.244.2.0/32 dev flannel.1
    ip route add 10.244.3.0/24 via 10.244.3.0 dev flannel.1 onlink
    state /run/flannel
    chain filter FLANNEL-FWD FORWARD "flanneld forward"
    chain nat FLANNEL-POSTRTG POSTROUTING "flanneld masq"
    nft add table ip flannel-ipv4
}

flannel() {
    config 10-flannel.conflist cbr0 '{"type": "flannel", "delegate": {"isDefaultGateway": true}}, '"$PORTMAP"
    flannel_parts
    state /var/lib/cni/flannel
    bridge cni0 10.244.2.1/24
    attach pod 10-flannel.conflist veth0a1b2c3d 10.244.2.5/24 uid cni0
}

canal() {
    config 10-canal.conflist k8s-pod-network '{"type": "calico", "ipam": {"type": "host-local", "subnet": "usePodCidr"}}'
    calico_parts
    flannel_parts
    attach pod 10-canal.conflist cali0123456789a 10.244.2.5/32 uid
}

cilium() {
    config 10-flannel.conflist cbr0 '{"type": "flannel"}'
    for file in $CNI/*; do mv "$file" "$file.cilium_bak"; done
    config 05-cilium.conflist cilium '{"type": "cilium-cni"}'
    ip link add cilium_host up type veth peer name cilium_net
    tunnel cilium_vxlan
    ip link add lxc_health type veth peer name lxc0123456789ff
    attach pod 05-cilium.conflist lxc0123456789ab 10.0.0.5/32 uid
    state /run/cilium /var/lib/cilium /sys/fs/bpf/cilium
    chain filter CILIUM_INPUT INPUT "cilium-feeder: CILIUM_INPUT"
    chain nat CILIUM_POST_nat POSTROUTING "cilium-feeder: CILIUM_POST_nat"
    ipset create cilium_node_set_v4 hash:ip
    ip rule add fwmark 0x200/0xf00 lookup 2004 priority 9
    ip route add local default dev lo table 2004 proto kernel
}

weave() {
    config 10-weave.conflist weave '{"type": "weave-net"}'
    bridge weave 10.32.0.1/12
    tunnel datapath
    tunnel vxlan-6784
    ip link add vethwe-bridge master weave type veth peer name vethwe-datapath
    attach pod 10-weave.conflist vethwepl0123456 10.32.0.5/12 uid weave
    state /var/lib/weave
    chain nat WEAVE POSTROUTING
    chain filter WEAVE-NPC FORWARD "NOTE: this must go before '-j KUBE-FORWARD'"
    chain mangle WEAVE-CANARY
    ipset create 'weave-;rGqyMIl1HN^cfDki~Z$3]6!N' hash:ip
    ipset create weave-all list:set
    ipset add weave-all 'weave-;rGqyMIl1HN^cfDki~Z$3]6!N'
    $IPT -A WEAVE-NPC -m set --match-set 'weave-;rGqyMIl1HN^cfDki~Z$3]6!N' dst -j ACCEPT
    $IPT -A FORWARD -o weave -j DROP
    $IPT -A FORWARD -i weave ! -o weave -j ACCEPT
    $IPT -A FORWARD -o weave -m conntrack --ctstate RELATED,ESTABLISHED -j ACCEPT
}

kube_router() {
    config 10-kuberouter.conflist mynet \
        '{"type": "bridge", "bridge": "kube-bridge", "ipam": {"type": "host-local", "subnet": "10.244.2.0/24"}}'
    bridge kube-bridge 10.244.2.1/24
    attach pod 10-kuberouter.conflist veth0a1b2c3d 10.244.2.5/24 uid kube-bridge
    tunnel kube-dummy-if
    tunnel tun-0a1b2c3d4e5
    state /var/lib/kube-router
    ipset create kube-router-pod-subnets hash:net
    chain filter KUBE-ROUTER-FORWARD FORWARD "kube-router netpol - TEMCG2JMHZYE7H7T"
    chain filter KUBE-POD-FW-4MKDWQBHZ6VQ3TOX
    $IPT -A FORWARD -i kube-bridge -m comment --comment "allow outbound traffic from pods" -j ACCEPT
    $IPT -t nat -A POSTROUTING -m set --match-set kube-router-pod-subnets src -j MASQUERADE
    ip route add 10.244.3.0/24 via 198.18.0.3 proto 17
    ip rule add from 10.244.2.0/24 lookup 77
}

antrea() {
    config 10-antrea.conflist antrea '{"type": "antrea", "ipam": {"type": "host-local"}}'
    tunnel antrea-gw0
    tunnel antrea-egress0
    attach pod 10-antrea.conflist coredns--0a1b2c 10.244.2.5/24 uid
    state /run/antrea
    ipset create ANTREA-POD-IP hash:net
    chain nat ANTREA-POSTROUTING POSTROUTING "Antrea: jump to Antrea postrouting rules"
    $IPT -t nat -A ANTREA-POSTROUTING -m set ! --match-set ANTREA-POD-IP dst -j MASQUERADE
}

multus() {
    config 10-flannel.conflist.old cbr0 '{"type": "flannel"}'
    flannel_parts
    bridge cni0 10.244.2.1/24
    config 00-multus.conflist multus-cni-network \
        '{"type": "multus", "kubeconfig": "/etc/cni/net.d/multus.d/multus.kubeconfig"}'
    state $CNI/multus.d /var/lib/cni/multus /run/multus
    echo token >$CNI/multus.d/multus.kubeconfig
    attach pod 00-multus.conflist veth0a1b2c3d 10.244.2.5/24 uid cni0
}

drained_unlisted() {
    config 10-sitenet.conflist sitenet \
        '{"type": "sitenet", "bridge": "cni0", "ipam": {"type": "host-local", "subnet": "10.244.2.0/24"}}, '"$PORTMAP"
    bridge cni0 10.244.2.1/24
    mkdir -p /var/lib/cni/networks/sitenet
    touch /var/lib/cni/networks/sitenet/{lock,last_reserved_ip.0}
    for n in 3 4 5; do ip route add 10.244.$n.0/24 via 198.18.0.$n metric 100; done
    ip -6 route add fd00:10:244:3::/64 via fe80::3 dev eth0
}

unlisted() {
    drained_unlisted
    for n in 5 6 7; do
        attach pod$n 10-sitenet.conflist veth0000000$n 10.244.2.$n/24 uid cni0
        masquerade pod$n sitenet 10.244.2.$n
        host_port pod$n sitenet 10.244.2.$n 808$n
    done
}

kube_proxy_nftables() {
    for family in ip ip6; do nft "add table $family kube-proxy; add chain $family kube-proxy services"; done
}

kube_proxy_ipvs() {
    tunnel kube-ipvs0
    ipset create KUBE-CLUSTER-IP hash:ip,port
    ipset add KUBE-CLUSTER-IP 10.96.0.1,tcp:443
    $IPT -t nat -A KUBE-SERVICES -m set --match-set KUBE-CLUSTER-IP dst,dst -j ACCEPT
}
