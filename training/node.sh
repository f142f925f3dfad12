# Prepare a shell on a GPU node for `deepspeed --master_port $PORT`. From the repository's root:
#
#     source training/node.sh

if [[ -z $VIRTUAL_ENV && -d .venv ]]; then
    source .venv/bin/activate
fi
export HF_HUB_OFFLINE=${HF_HUB_OFFLINE:-1}  # everything was fetched on the login node
PORT=$((20000 + ${SLURM_JOB_ID:-$$} % 10000))  # another job on this node may have DeepSpeed's default

# SLURM may name the job's GPUs by their UUIDs, but DeepSpeed reads only numbers.
if [[ $CUDA_VISIBLE_DEVICES == GPU-* ]]; then
    if ! gpu_numbers=$(nvidia-smi --id="$CUDA_VISIBLE_DEVICES" --query-gpu=index --format=csv,noheader); then
        echo "nvidia-smi cannot find the GPUs in CUDA_VISIBLE_DEVICES: $gpu_numbers" >&2
        return 1
    fi
    export CUDA_VISIBLE_DEVICES=${gpu_numbers//$'\n'/,}
    export CUDA_DEVICE_ORDER=PCI_BUS_ID  # so that CUDA numbers them as nvidia-smi does
fi
