#!/usr/bin/env bash
# Run the demo through a real one-node SLURM, and compare its masks with a local run's.
set -euo pipefail

if [ "${1:-}" != inside ]; then
    work_directory=$(mktemp -d)
    coseg demo -o "$work_directory/local" # also fetches the weights: the namespace has no network
    # The daemons listen on every address, so isolate them in new network and mount namespaces.
    unshare --net --mount bash "$0" inside "$work_directory"
    rm -r "$work_directory"
    exit
fi

work_directory=$2
host=$(hostname -s)
cd "$work_directory"
chmod 755 .
mkdir etc state spool
ip link set lo up
ip address add 127.0.0.2/8 dev lo
cat >etc/slurm.conf <<CONF
ClusterName=test
SlurmctldHost=$host(127.0.0.1)
SlurmUser=root
AuthInfo=socket=$work_directory/munge.sock
StateSaveLocation=$work_directory/state
SlurmdSpoolDir=$work_directory/spool
SlurmctldPidFile=$work_directory/controller.pid
SlurmdPidFile=$work_directory/node.pid
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
SelectType=select/cons_tres
SelectTypeParameters=CR_Core
SlurmdParameters=config_overrides
SchedulerParameters=batch_sched_delay=0
ReturnToService=2
NodeName=$host NodeAddr=127.0.0.1 CPUs=2 RealMemory=8000
PartitionName=main Nodes=$host Default=YES State=UP
CONF
mount --bind etc /etc/slurm

trap 'kill $(jobs -p) 2>/dev/null; wait' EXIT
mungekey --create --keyfile munge.key
munged --foreground --force --key-file munge.key --socket "$work_directory/munge.sock" \
    --pid-file munge.pid --seed-file munge.seed >munge.log 2>&1 &
sleep 1
slurmctld -D -c >controller.log 2>&1 &
slurmd -D -N "$host" >node.log 2>&1 &

wait_until() { timeout 60 bash -c "until $1; do sleep 0.5; done"; }
wait_until 'sinfo --noheader --format=%T 2>/dev/null | grep -q idle'

run_command=(coseg run local/demo/photos -o cluster -- --profile slurm --slurm-no-account
    --slurm-status-command squeue --slurm-init-seconds-before-status-checks 2 --seconds-between-status-checks 2)

# Jobs that are still queued when the launcher dies must be cancelled.
scontrol update PartitionName=main State=DOWN
"${run_command[@]}" &
launcher_pid=$!
wait_until 'squeue --noheader | grep -q .'
kill -9 "$launcher_pid"
wait_until '! squeue --noheader | grep -q .'
echo "A killed launcher left no job in the queue."

scontrol update PartitionName=main State=UP
"${run_command[@]}"
grep -q "has been submitted with SLURM jobid" cluster/logs/snakemake.log
diff -r local/masks cluster/masks
echo "The cluster's masks equal the local run's."
