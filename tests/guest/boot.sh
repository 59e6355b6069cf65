# Runs as root once the guest is up: logs each account in on the second serial port, and packs what it leaves.
set -eu
[ "$(cat /etc/hostname)" = underwood-guest ]
ldconfig

cat > /usr/local/bin/underwood <<'END'
#!/usr/local/bin/python
from harness.cli import main
raise SystemExit(main())
END
chmod +x /usr/local/bin/underwood

cat > /etc/profile.d/job.sh <<'END'
cd "/scratch/$USER/underwood"
export PYTHONPATH="$PWD" TMPDIR="/scratch/$USER/tmp" INPUT=/scratch/input RESULTS="/scratch/results/$USER"
echo "guest: $USER on Linux $(uname -r), in $(tail -n 1 /proc/self/cgroup)"
bash /scratch/job < /dev/null
echo $? > "$RESULTS/status"
exit
END

chmod -R a+rX /scratch
SPARE=/dev/disk/by-id/virtio-swap bash -e /scratch/setup > /dev/ttyS1 2>&1

for account in $(cat /scratch/accounts); do
    mkdir -p "/scratch/$account/tmp" "/scratch/results/$account"
    cp -a /scratch/source "/scratch/$account/underwood"
    chown -R "$account:" "/scratch/$account" "/scratch/results/$account"
    systemd-run --quiet --wait --setenv=TERM=dumb -p TTYPath=/dev/ttyS1 -p StandardInput=tty -p StandardOutput=tty \
        /bin/login -f "$account" || true
done

tar -C /scratch/results -cf /dev/disk/by-id/virtio-results .
sync
