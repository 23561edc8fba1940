#!/bin/sh
# Puts Debian's nginx at $1/nginx/nginx. The package is only unpacked, so no service starts and no root is needed.
set -eu
mkdir -p "$1/nginx"
cd "$1/nginx"
[ ! -x nginx ] || exit 0

if command -v nginx >/dev/null; then
  ln -sf "$(command -v nginx)" nginx
  exit 0
fi
command -v apt-get >/dev/null || { echo "The gateway tests need nginx on the PATH." >&2; exit 1; }
apt-get download -qq nginx || { apt-get update -qq && apt-get download -qq nginx; }
dpkg -x nginx_*.deb package
rm nginx_*.deb
ln -sf package/usr/sbin/nginx nginx
