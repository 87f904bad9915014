#!/bin/sh
# apt-install.sh PACKAGE...
# APT_MIRROR, if set, becomes the server of Debian's and Ubuntu's own archives.
set -eu

etc='' lists=''
eval "$(apt-config shell etc Dir::Etc/d lists Dir::State::lists/d)"

if [ -n "${APT_MIRROR:-}" ]; then
  case $APT_MIRROR in
    *[[:space:]\#\&\\]* | */debian | */debian/ | */ubuntu | */ubuntu/) valid=no ;;
    http://?* | https://?*) valid=yes ;;
    *) valid=no ;;
  esac
  if [ $valid = no ]; then
    echo "error: APT_MIRROR must be a URL under which debian/ or ubuntu/ lies," \
      "such as http://mirror.example.com" >&2
    exit 1
  fi
  for name in sources.list sources.list.d/debian.sources sources.list.d/ubuntu.sources; do
    [ ! -f "$etc$name" ] || sed -E -i \
      "s#https?://[^ ]+(/(debian|debian-security|ubuntu)/?( |\$))#${APT_MIRROR%/}\\1#" \
      "$etc$name"
  done
fi

apt-get update -qq
DEBIAN_FRONTEND=noninteractive apt-get install -qq --no-install-recommends "$@"
apt-get clean
find "$lists" -type f -delete
