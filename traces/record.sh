#!/usr/bin/env bash
# Records the shipped traces again, or only those that are named. It needs the `test` extra and Linux user namespaces,
# which give the job a host name and a folder that say nothing of this machine.
set -euo pipefail
traces=$(cd "$(dirname "$0")" && pwd)
if [ "$(hostname)" != node0 ]; then
  exec unshare --map-root-user --uts --mount bash -c 'hostname node0 && exec "$@"' - "$0" "$@"
fi
mount -t tmpfs none /mnt
echo "127.0.0.1 localhost node0" >/mnt/hosts
mount --bind /mnt/hosts /etc/hosts
cp "$traces"/../examples/*.* /mnt
cd /mnt
export OMP_NUM_THREADS=1 GLOO_SOCKET_IFNAME=lo
wanted=" $* "

record() {
  local name=$1
  shift
  [[ $wanted == "  " || $wanted == *" $name "* ]] || return 0
  tracediff run -o "$name" --run-id "$name" --stall-after 15 --on-stall kill ${numbers:+--numbers} -- "$@" || true
  rm -rf "${traces:?}/$name"
  cp -r "$name"/* "$traces/$name"
}

torchrun=(torchrun --master-addr 127.0.0.1 --nproc-per-node)
record skipped-loss "${torchrun[@]}" 4 skipped_loss.py
record nan-continue "${torchrun[@]}" 4 nan_continue.py
record early-stopping "${torchrun[@]}" 3 early_stopping.py
record cpu-metric "${torchrun[@]}" 3 cpu_metric.py
record padded-validation "${torchrun[@]}" 3 validation.py
record local-plateau "${torchrun[@]}" 3 local_plateau.py
record one-gpu-id accelerate launch --config_file one_gpu_id.yaml validation.py
record trainer-alone python trainer.py
record healthy "${torchrun[@]}" 4 ddp.py
record healthy-with-norm "${torchrun[@]}" 4 ddp.py --norm
record lucky-stop "${torchrun[@]}" 2 lucky_stop.py
record slow-loader "${torchrun[@]}" 2 slow_loader.py
numbers=1 record one-rank python two_layouts.py
numbers=1 record two-ranks "${torchrun[@]}" 2 two_layouts.py
