#!/bin/bash
# A real one-node Kubernetes, which lasts until this script's input closes. It needs root and cgroup v1.
#
#   one_node.sh ADDRESS CORES CNI_PLUGINS
#
# The node has its own network (with no route out), mounts, process ids, host name and cgroups, so it can see and signal
# only its own processes. The script prints the file of the network namespace, in which the API server is at ADDRESS.
#
# Its state is in the current folder, where node.py has put admin.kubeconfig, tokens.csv, container.json and images/.
set -euo pipefail

NODE=$1 CORES=$2 CNI_PLUGINS=$3
STATE=$PWD
MEMORY=10G # for the whole node
# Pods reach the API server at the first Service address. The node has that address, so it needs no kube-proxy.
SERVICES=${NODE%.*}.0/24
PODS=10.88.0.0/24 GATEWAY=10.88.0.1

wait_for() {
    local end=$((SECONDS + 120))
    until "$@" &>/dev/null; do
        ((SECONDS < end)) || { echo "Gave up on: $*" >&2 && return 1; }
        sleep 0.2
    done
}

# One self-signed certificate is the authority, the API server's identity, and its login at the kubelet.
configure() {
    mkdir -p lib log cni
    openssl req -x509 -newkey rsa:2048 -nodes -days 2 -subj /O=system:masters/CN=admin \
        -keyout apiserver.key -out apiserver.crt -addext "subjectAltName=IP:$NODE,IP:127.0.0.1" 2>/dev/null
    cat >containerd.toml <<END
version = 2
disabled_plugins = ["io.containerd.internal.v1.opt", "io.containerd.snapshotter.v1.aufs"]
[plugins."io.containerd.grpc.v1.cri"]
sandbox_image = "localhost/pause:1"
restrict_oom_score_adj = true # no pod is safer from the OOM killer than the machine's other processes
cni = {bin_dir = "$CNI_PLUGINS", conf_dir = "$STATE/cni"}
[plugins."io.containerd.grpc.v1.cri".containerd.runtimes.runc]
runtime_type = "io.containerd.runc.v2"
base_runtime_spec = "$STATE/container.json"
END
    cat >cni/pods.conflist <<END
{"cniVersion": "1.0.0", "name": "pods", "plugins": [{"type": "bridge", "bridge": "pods",
  "ipam": {"type": "host-local", "subnet": "$PODS", "gateway": "$GATEWAY", "routes": [{"dst": "$SERVICES"}]}}]}
END
    cat >kubelet.yaml <<END
apiVersion: kubelet.config.k8s.io/v1beta1
kind: KubeletConfiguration
address: $GATEWAY
authentication: {x509: {clientCAFile: "$STATE/apiserver.crt"}}
containerRuntimeEndpoint: unix:///run/containerd/containerd.sock
clusterDNS: [$GATEWAY]
clusterDomain: cluster.local
resolvConf: ""
volumePluginDir: /var/lib/volume-plugins
volumeStatsAggPeriod: 2s # how soon a full emptyDir is noticed
protectKernelDefaults: true
makeIPTablesUtilChains: false
oomScoreAdj: 0
maxOpenFiles: $(ulimit -Hn)
failSwapOn: false
evictionHard: {memory.available: 100Mi} # no disk thresholds: the disk is shared
imageGCHighThresholdPercent: 100 # a collected image could not be pulled again
END
    cat >Corefile <<END
. {
    bind $GATEWAY
    errors
    kubernetes cluster.local in-addr.arpa {
        kubeconfig $STATE/admin.kubeconfig admin
    }
}
END
    echo "nameserver $GATEWAY" >resolv.conf
}

# Joins new cgroups below the caller's, so that the caller's limits still hold.
join_cgroups() {
    local lines line controllers path folder parent group key
    mapfile -t lines </proc/self/cgroup
    for line in "${lines[@]}"; do
        IFS=: read -r _ controllers path <<<"$line"
        folder=${controllers#name=}
        parent=/sys/fs/cgroup/${folder:-unified}${path%/}
        [[ -d $parent ]] || continue
        group=$parent/cdnet-node-$$
        mkdir "$group"
        echo "$group" >>cgroups
        case $controllers in
            cpuset) for key in cpus mems; do cat "$parent/cpuset.$key" >"$group/cpuset.$key"; done ;;
            memory) echo $MEMORY >"$group/memory.limit_in_bytes" ;;
        esac
        echo $BASHPID >"$group/cgroup.procs"
    done
}

mount_cgroups() {
    local controllers folder
    mount -t tmpfs tmpfs /sys/fs/cgroup
    for controllers in $(cut -d: -f2 /proc/self/cgroup); do
        folder=${controllers#name=}
        grep -q "^/sys/fs/cgroup/$folder/" cgroups || continue # only those in which the node has a cgroup of its own
        mkdir "/sys/fs/cgroup/$folder"
        mount -t cgroup -o "${controllers/name=/none,name=}" cgroup "/sys/fs/cgroup/$folder"
    done
}

isolate() {
    local name
    hostname one-node
    mount -n -t tmpfs tmpfs /run
    umount -R /sys
    mount -t sysfs -o ro sysfs /sys
    mount_cgroups
    # Some paths under these, as under /run, are fixed in the programs.
    mount --bind lib /var/lib
    mount --bind log /var/log
    mount --bind resolv.conf /etc/resolv.conf
    # The kubelet would set these for the whole machine. It reads plain files instead, and cannot write the rest.
    for name in vm kernel fs; do mount --bind -o ro /proc/sys/$name /proc/sys/$name; done
    for name in vm/overcommit_memory=1 vm/panic_on_oom=0 kernel/panic=10 kernel/panic_on_oops=1 \
        kernel/keys/root_maxkeys=1000000 kernel/keys/root_maxbytes=25000000; do
        echo "${name#*=}" >"/run/${name//\//.}"
        mount --bind "/run/${name//\//.}" "/proc/sys/${name%=*}"
    done
    # The kubelet counts these folders. So the scheduler has the same cores to give on any machine.
    mount -t tmpfs tmpfs /sys/devices/system
    for name in $(seq 0 $((CORES - 1))); do mkdir -p "/sys/devices/system/cpu/cpu$name"; done
    mount --make-rshared / # among the node's own mounts: unshare has cut the link to the machine's

    ip link set lo up
    ip link add pods address 02:00:00:00:00:01 type bridge
    ip address add "$GATEWAY/24" dev pods
    ip address add "$NODE/32" dev pods
    ip link set pods up
}

start() { "$@" &>"log/$1.log" & }

# Process 1 of the new namespaces. When it ends, the kernel ends the rest and drops the mounts.
boot() {
    local login=--kubeconfig=$STATE/admin.kubeconfig image
    isolate
    start containerd --config containerd.toml
    start etcd --data-dir=lib/etcd --{listen,advertise}-client-urls=http://127.0.0.1:2379 \
        --{listen,initial-advertise}-peer-urls=http://127.0.0.1:2380 --initial-cluster=default=http://127.0.0.1:2380
    start kube-apiserver --etcd-servers=http://127.0.0.1:2379 --{bind,advertise}-address="$NODE" --secure-port=443 \
        --{tls-cert-file,kubelet-client-certificate}=apiserver.crt --client-ca-file=apiserver.crt \
        --{tls-private-key-file,kubelet-client-key,service-account-{key,signing-key}-file}=apiserver.key \
        --token-auth-file=tokens.csv --authorization-mode=RBAC --service-account-issuer=https://kubernetes.default.svc \
        --service-cluster-ip-range="$SERVICES" --kubelet-preferred-address-types=InternalIP \
        --enable-admission-plugins=OwnerReferencesPermissionEnforcement
    wait_for test -S /run/containerd/containerd.sock
    for image in images/*.tar; do ctr --namespace k8s.io images import "$image"; done
    wait_for test -e installed # by node.py, so that the garbage collector knows Trainer's types from its start
    start kube-controller-manager "$login" --leader-elect=false --secure-port=0 --root-ca-file=apiserver.crt \
        --service-account-private-key-file=apiserver.key --flex-volume-plugin-dir=/var/lib/volume-plugins
    start kube-scheduler "$login" --leader-elect=false --secure-port=0
    start kubelet "$login" --config=kubelet.yaml --node-ip=$GATEWAY
    start coredns -conf Corefile
    exec catatonit -P
}

down() {
    local group
    trap '' INT TERM PIPE
    { kill -KILL "$unshare" && wait "$unshare"; } 2>/dev/null || true
    while read -r group; do wait_for find "$group" -depth -type d -delete; done <cgroups
    rm -rf --one-file-system lib
}

if [[ $$ == 1 && ${4:-} == boot ]]; then boot; fi

configure
touch cgroups
trap down EXIT
# Even if this script is killed, unshare gets SIGKILL and passes it on.
(
    join_cgroups
    exec setpriv --pdeathsig KILL \
        unshare --net --mount --pid --uts --ipc --cgroup --kill-child --mount-proc bash "$0" "$@" boot
) >&2 &
unshare=$!
wait_for test -e log/kube-apiserver.log
echo "/proc/$unshare/ns/net"
read -r || true
