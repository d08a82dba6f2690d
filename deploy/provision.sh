#!/usr/bin/env bash
# Installs the dlrt in /opt/dlrt on a Deep Learning AMI, with the worker's unit. Run it as root.
#   provision.sh [WHEELS]
# WHEELS is a prefix in S3. The first worker builds dlrt and leaves it there for the later ones.
set -euo pipefail
wheels=${1:-}
pip=(/opt/pytorch/bin/python -m pip --no-cache-dir --disable-pip-version-check)

if command -v dnf >/dev/null; then
  dnf install -y gcc-c++ git libjpeg-turbo-devel libpng-devel libwebp-devel
else
  # Ubuntu's own updates hold apt's locks just after a boot.
  for _ in {1..30}; do
    apt-get update && break
    sleep 10
  done
  DEBIAN_FRONTEND=noninteractive apt-get -o DPkg::Lock::Timeout=600 install -y \
    g++ git python3-dev libjpeg-dev libpng-dev libwebp-dev
fi

mkdir -p /opt/dlrt/dist
[[ -z $wheels ]] || aws s3 cp --quiet --recursive "$wheels/" /opt/dlrt/dist
wheel=$(echo /opt/dlrt/dist/*.whl)
if [[ -e $wheel ]]; then
  wheels=
else
  "${pip[@]}" wheel --no-deps --verbose --wheel-dir /opt/dlrt/dist /opt/dlrt
  wheel=$(echo /opt/dlrt/dist/*.whl)
fi
"${pip[@]}" install "${wheel}[aws]"
/opt/pytorch/bin/python -I -c "import dlrt"
[[ -z $wheels ]] || aws s3 cp --quiet "$wheel" "$wheels/"
/opt/pytorch/bin/dlrt tune --apply

useradd --system --create-home dlrt
install -m 644 /opt/dlrt/deploy/dlrt-worker.service /etc/systemd/system
