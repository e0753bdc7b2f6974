#!/bin/bash
# A real Slurm with two nodes and no accounting, which lasts until this script's input closes. It needs root.
#
#   two_nodes.sh UNPACKED_PACKAGES
#
# Slurm's daemons listen on every address. So cluster.py starts this in its own network, which has only loopback, and
# with its own mounts, host name and process ids. When this script ends, the kernel ends every process in there.
#
# Its state is in the current folder. The nodes cannot see what the tests put in the folder `login-only`.
set -euo pipefail

PACKAGES=$1 STATE=$PWD
mkdir -p state login-only links/sbin etc/slurm
chmod 700 .

# Debian's programs look for each other under /usr, by the names that update-alternatives would give them.
for name in slurmctld slurmd slurmstepd; do ln -s $name-wlm links/sbin/$name; done
echo "127.0.0.1 localhost login node1 node2" >hosts
cat >etc/slurm/slurm.conf <<END
ClusterName=tests
SlurmctldHost=login
SlurmUser=root
AuthInfo=cred_expire=5 # A requeued job waits this long.
StateSaveLocation=$STATE/state
SlurmdSpoolDir=/run/slurmd-%n
SlurmdPidFile=/run/slurmd-%n.pid
SlurmctldLogFile=$STATE/slurmctld.log
SlurmdLogFile=$STATE/%n.log
MinJobAge=86400 # The tests count jobs that ended long ago.
MailProg=/bin/true
ProctrackType=proctrack/linuxproc
SelectType=select/cons_tres
SelectTypeParameters=CR_Core_Memory
SchedulerParameters=batch_sched_delay=0,sched_interval=1
SlurmdParameters=config_overrides
PreemptType=preempt/partition_prio
PreemptMode=REQUEUE
GresTypes=gpu
NodeName=node1 Port=6821 CPUs=2 RealMemory=8000 Gres=gpu:mock:1
NodeName=node2 Port=6822 CPUs=2 RealMemory=8000
PartitionName=DEFAULT Nodes=node[1-2] MaxTime=12:00:00
PartitionName=batch Default=YES
PartitionName=gpu Nodes=node1
PartitionName=graceful GraceTime=60
PartitionName=scavenger PreemptMode=CANCEL
PartitionName=urgent PriorityTier=2 PreemptMode=OFF
END
echo "NodeName=node1 Name=gpu Type=mock File=/dev/zero" >etc/slurm/gres.conf

mount -t overlay overlay -o "lowerdir=$STATE/links:$PACKAGES/usr:/usr" /usr
mount -t overlay overlay -o "lowerdir=$STATE/etc:/etc" /etc
mount --bind hosts /etc/hosts
mount -t tmpfs -o mode=755 tmpfs /run
hostname login
ip link set lo up
ip address add 127.0.0.2/8 dev lo # With only 127.0.0.1, getaddrinfo finds no IPv4 address for Slurm.

mkdir /run/munge
mungekey --keyfile /run/munge/key
munged --force --key-file /run/munge/key --log-file "$STATE/munged.log" --seed-file /run/munge/seed
slurmctld
for node in node1 node2; do
    unshare --mount --uts sh -c "hostname $node && mount -t tmpfs tmpfs login-only && slurmd -N $node"
done

echo started
read -r || true
