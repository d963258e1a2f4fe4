#!/usr/bin/env bash
# Puts Highway's source into .prepared, for a build on a machine with no network. Being source, it
# suits that machine whatever this one's processor is.
set -euo pipefail
cd "$(dirname "$0")/.."
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT

# The release that this system packages, and so the one that `make test` builds with. The lists of
# source packages are kept apart from the system's own.
from_apt() {
  local address suite
  read -r address suite _ < <(apt-cache madison libhwy-dev 2>/dev/null | cut -d '|' -f 3) || return
  echo "deb-src $address ${suite%/*} ${suite##*/}" >"$work/sources.list"
  mkdir -p "$work/lists/partial" "$work/highway"
  local apt=(apt-get -qq -o "Dir::Etc::SourceList=$work/sources.list" -o Dir::Etc::SourceParts=-
    -o "Dir::State::Lists=$work/lists" -o "Dir::Cache=$work" -o APT::Sandbox::User="$(id -un)")
  (cd "$work" && "${apt[@]}" update && "${apt[@]}" source --download-only highway >/dev/null) &&
    tar -xf "$work"/highway_*.orig.tar.* -C "$work/highway" --strip-components 1
}

# The release that CMake would fetch.
from_git() {
  local address tag
  read -r _ address _ tag _ < <(grep GIT_REPOSITORY cmake/highway.cmake)
  rm -rf "$work/highway"
  git clone --quiet --depth 1 --branch "$tag" "$address" "$work/highway"
}

from_apt || from_git
rm -rf .prepared/highway "$work"/highway/hwy/{contrib,examples,tests}
mkdir -p .prepared/highway
cp -R "$work"/highway/{hwy,LICENSE*} .prepared/highway
echo "Take .prepared ($(du -sh .prepared | cut -f 1)) with the checkout, and run make test-gpu."
