#!/usr/bin/env bash
# Builds the images of this checkout with Docker's buildx, and pushes them.
set -euo pipefail
cd "$(dirname "$0")/.."

if [ $# -lt 1 ] || [ $# -gt 2 ] || [[ $1 == -* ]]; then
  cat >&2 << 'USAGE'
usage: publish-images.sh REGISTRY [TAG]

Pushes REGISTRY/joiner:TAG, REGISTRY/joiner:TAG-placeholder and REGISTRY/joiner-agent:TAG
for Linux on amd64 and arm64, and REGISTRY/joiner-agent:TAG-windows. TAG is 0-<commit> unless given.
USAGE
  exit 2
fi
registry=${1%/}
commit=$(git rev-parse HEAD)
tag=${2:-0-$commit}

push() {
  docker buildx build --file images/Dockerfile --target "$1" --platform "$2" --tag "$registry/$3" --push \
    --label "org.opencontainers.image.revision=$commit" --label "org.opencontainers.image.version=$tag" .
}

push joiner linux/amd64,linux/arm64 "joiner:$tag"
push placeholder linux/amd64,linux/arm64 "joiner:$tag-placeholder"
push agent linux/amd64,linux/arm64 "joiner-agent:$tag"
push agent-windows windows/amd64 "joiner-agent:$tag-windows"
