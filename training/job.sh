#!/bin/bash
# Train on one node, and then score the run. From the repository's root:
#
#     sbatch training/job.sh out/paper [flags for train.py]
#
# Each start goes on from where the last one stopped, so the job can be requeued or submitted again as it is.
# EVAL_FLAGS replaces eval.py's flags. Give sbatch your own account and partition, before this file's name.

#SBATCH --job-name=regular
#SBATCH --nodes=1
#SBATCH --ntasks=1
#SBATCH --gpus-per-node=4
#SBATCH --cpus-per-task=24
#SBATCH --mem=200G
#SBATCH --time=12:00:00
#SBATCH --requeue
#SBATCH --open-mode=append
# Ten minutes before the time is up, SLURM warns this script, and no other process.
#SBATCH --signal=B:USR1@600

warned=
trap 'warned=yes' USR1

if [[ $# == 0 || $1 == -* ]]; then
    echo "usage: sbatch training/job.sh OUT [flags for train.py]" >&2
    exit 2
fi
out=$1
shift

source training/node.sh || exit

# The `deepspeed` command starts a launcher, which starts the ranks. This prints the process id of rank 0.
first_rank_of() {
    local launcher
    launcher=$(pgrep -d, -P "$1") && pgrep -P "$launcher" -f -- --local_rank=0
}

# Run a script on all the GPUs, and fail if it does.
on_all_gpus() {
    deepspeed --master_port "$PORT" "$@" &
    local command=$! rank= passed_on= orphaned=
    while kill -0 "$command" 2> /dev/null; do
        rank=${rank:-$(first_rank_of "$command")}
        if [[ $warned && $rank && ! $passed_on ]]; then
            kill -USR1 "$rank"  # the command and its launcher would die of the warning
            passed_on=yes
        fi
        sleep 1
    done
    # If a signal kills the launcher, the command exits with status 0. The ranks then save, which the job must outlast.
    while [[ $rank && $(ps -ww -o args= -p "$rank") == *--local_rank=0* ]]; do
        orphaned=yes
        sleep 1
    done
    wait "$command" && [[ ! $orphaned ]]
}

# By now train.py has saved, and eval.py saves as it goes. The limit ends a job that is too short to get anywhere.
requeue_or_fail() {
    if [[ $warned && ${SLURM_RESTART_COUNT:-0} -lt 20 ]]; then
        echo "requeuing job $SLURM_JOB_ID" >&2
        scontrol requeue "$SLURM_JOB_ID" && exit
    fi
    echo "the job has not finished" >&2
    exit 1
}

on_all_gpus train.py --config ds_zero3.json --resume-or-start "$@" --out "$out" || requeue_or_fail
grep -qs '"finished": true' "$out/run.json" || requeue_or_fail  # the ranks may have been killed with their launcher
on_all_gpus eval.py --checkpoint "$out" ${EVAL_FLAGS:---benchmark all} || requeue_or_fail
