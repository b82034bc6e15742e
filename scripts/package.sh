#!/usr/bin/env bash
# Builds both programs for this machine, and packs them with their completions and the manual.
set -euo pipefail

usage() {
  cat >&2 << 'USAGE'
usage: package.sh [--output DIR] [--binaries DIR | -- CARGO_FLAGS...]

Writes DIR/joiner-VERSION-SYSTEM-ARCH.tar.gz and its .sha256, and prints the archive's path. DIR is target/dist unless
given. The programs are built with `cargo install` and any CARGO_FLAGS, such as --no-default-features or --debug.
With --binaries, nothing is built, and joiner and joiner-agent are taken from that folder.
USAGE
  exit 2
}

checkout=$(cd "$(dirname "$0")/.." && pwd)
target=${CARGO_TARGET_DIR:-$checkout/target}
output=$target/dist binaries=''
while [ $# -gt 0 ] && [ "$1" != -- ]; do
  [ $# -gt 1 ] || usage
  case $1 in
    --output) output=$2 ;;
    --binaries) binaries=$2 ;;
    *) usage ;;
  esac
  shift 2
done
[ $# -eq 0 ] || shift
[ -z "$binaries" ] || [ $# -eq 0 ] || usage

folder=$(mktemp -d)
trap 'rm -r "$folder"' EXIT
if [ -z "$binaries" ]; then
  binaries=$folder/built/bin
  for crate in joiner/cli agent/cli; do
    # With the folder on the PATH, cargo does not advise adding it.
    PATH=$PATH:$binaries "${CARGO:-cargo}" install --locked --path "$checkout/crates/$crate" --target-dir "$target" \
      --root "$folder/built" "$@" >&2
  done
fi

version=$("$binaries/joiner" --version)
name=joiner-${version#* }-$(uname -s | tr '[:upper:]' '[:lower:]')-$(uname -m)
root=$folder/$name
mkdir -p "$root"/{bin,share/{bash-completion/completions,zsh/site-functions,fish/vendor_completions.d,doc/joiner}}
for program in joiner joiner-agent; do
  install -m 755 "$binaries/$program" "$root/bin"
  "$binaries/$program" completions bash > "$root/share/bash-completion/completions/$program"
  "$binaries/$program" completions zsh > "$root/share/zsh/site-functions/_$program"
  "$binaries/$program" completions fish > "$root/share/fish/vendor_completions.d/$program.fish"
done
cp -R "$checkout"/{LICENSE,README.md,ARCHITECTURE.md,docs,examples,charts,deploy} "$root/share/doc/joiner"

mkdir -p "$output"
tar --create --owner=0 --group=0 --mode=go=rX --sort=name --directory "$folder" "$name" | gzip -n > "$output/$name.tar.gz"
(cd "$output" && sha256sum "$name.tar.gz" > "$name.tar.gz.sha256")
echo "$output/$name.tar.gz"
