#!/usr/bin/env bash
# Usage: scripts/coverage.sh [ARGUMENTS OF cargo test...]
#
# Runs the tests, and prints the share of each crate's lines that ran. Only the workspace's own crates are instrumented,
# so the dependencies of a debug build are used as they are. The lines of each file go to target/coverage/lcov.info.
set -euo pipefail

# cargo calls this script in place of rustc for the workspace's own crates.
if [[ ${1:-} == *rustc ]]; then
  exec "$@" -Cinstrument-coverage -Cllvm-args=-runtime-counter-relocation "-Clink-arg=$COVERAGE/name.o" \
    -Clink-arg=-Wl,--defsym=__llvm_profile_filename=profile_name
fi

script=$(realpath "$0")
cd "$(dirname "$script")/.."
llvm=$(python3 scripts/testbed.py llvm-tools)
COVERAGE=$(realpath -m "${CARGO_TARGET_DIR:-target}/coverage")
export COVERAGE RUSTC_WORKSPACE_WRAPPER=$script
mkdir -p "$COVERAGE"
rm -f "$COVERAGE"/*.profraw
# Tests start the programs with an empty environment and end them with SIGKILL. So the file's name is linked in, and %c
# has counters written as they change.
cc -c -fPIC -xc - -o "$COVERAGE/name.o" <<< "const char profile_name[] = \"$COVERAGE/%m%c.profraw\";"

cargo test --workspace --no-run --message-format json-render-diagnostics "$@" > "$COVERAGE/built.json"
mapfile -t programs < <(grep -oP '"executable":"\K[^"]+' "$COVERAGE/built.json")
status=0
cargo test --workspace --tests --no-fail-fast "$@" >&2 || status=$?

"$llvm/llvm-profdata" merge --sparse "$COVERAGE"/*.profraw --output "$COVERAGE/merged"
"$llvm/llvm-cov" export --format lcov --instr-profile "$COVERAGE/merged" "${programs[@]/#/--object=}" \
  --sources crates/*/*/src > "$COVERAGE/lcov.info"
awk -F: '
  /^SF:/ { sub(/\/src\/.*/, ""); sub(/.*crates\//, ""); crate = $0 }
  /^DA:/ && crate !~ /^dev\// { ran = $2 !~ /,0$/; lines[crate]++; hit[crate] += ran; all++; hits += ran }
  END {
    for (crate in lines) printf "%-20s %6d lines %5.1f%%\n", crate, lines[crate], 100 * hit[crate] / lines[crate] | "sort"
    close("sort")
    printf "%-20s %6d lines %5.1f%%\n", "all", all, 100 * hits / all
  }' "$COVERAGE/lcov.info"
exit $status
