# customize.sh ROOT: turn a fresh Debian tree into the guest. A change here rebuilds the image.
set -eu
root=${1:?}

echo underwood-guest > "$root/etc/hostname"
chroot "$root" useradd --create-home --shell /bin/bash user
ln -s /python/bin/python "$root/usr/local/bin/python"
echo /python/lib > "$root/etc/ld.so.conf.d/zz-python.conf"
touch "$root/root/.hushlogin" "$root/home/user/.hushlogin"

# Emulation is slow, so the initramfs holds only what mounts the root, and no timer or getty runs.
printf '%s\n' virtio_pci virtio_blk virtio_rng ext4 crc32c_generic >> "$root/etc/initramfs-tools/modules"
echo MODULES=list > "$root/etc/initramfs-tools/conf.d/guest"
chroot "$root" update-initramfs -u
chroot "$root" systemctl --quiet mask timers.target getty.target e2scrub_reap.service

mkdir "$root/python" "$root/scratch"
cat > "$root/etc/fstab" <<END
/dev/disk/by-id/virtio-python /python ext4 ro 0 0
/dev/disk/by-id/virtio-scratch /scratch ext4 noatime,noinit_itable 0 0
END

cat > "$root/etc/systemd/system/job.service" <<END
[Unit]
RequiresMountsFor=/python /scratch
After=systemd-user-sessions.service systemd-logind.service
SuccessAction=poweroff-force
FailureAction=poweroff-force

[Service]
ExecStart=/bin/sh /scratch/boot.sh
StandardOutput=journal+console
END
chroot "$root" systemctl --quiet add-wants multi-user.target job.service
