#!/bin/sh
# Install Debian's Slurm, munge and iproute2 where they are missing, and leave no service running or enabled.
set -eu
PATH=$PATH:/usr/sbin

missing=
for pair in slurmctld:slurmctld slurmd:slurmd srun:slurm-client munged:munge ip:iproute2; do
    command -v "${pair%:*}" >/dev/null || missing="$missing ${pair#*:}"
done
[ -n "$missing" ] || exit 0

# Debian starts a service as it is installed, unless this file forbids that.
policy=/usr/sbin/policy-rc.d
if [ ! -e $policy ]; then
    trap 'rm -f $policy' EXIT
    printf '#!/bin/sh\nexit 101\n' >$policy
    chmod +x $policy
fi
apt-get update -qq
DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends $missing
for package in $missing; do
    case $package in
    slurmctld | slurmd | munge)
        update-rc.d "$package" disable
        if command -v systemctl >/dev/null; then systemctl disable "$package"; fi
        ;;
    esac
done
