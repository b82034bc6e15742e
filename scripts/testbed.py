#!/usr/bin/env python3
"""Install the programs that Joiner's tests run, and print the folder that holds each.

Everything goes into .testbed/ at the root of the checkout, or into $JOINER_TESTBED.
Several runs at once are safe, and an install that was cut short starts afresh.
"""

from __future__ import annotations

import argparse
import asyncio
import fcntl
import importlib
import os
import shutil
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Tool:
    """Pinned packages that are installed into one folder."""

    conda: tuple[str, ...] = ()
    pypi: tuple[str, ...] = ()
    cargo: tuple[str, ...] = ()


TOOLS = {
    "kubernetes": Tool(conda=("etcd==3.4.16", "kubernetes-server==1.34.3", "kubernetes-client==1.34.3")),
    "moto": Tool(pypi=("moto[server]==5.2.7",)),
    "tracing-sdks": Tool(pypi=("aws-opentelemetry-distro==0.22.0", "aws-xray-sdk==2.16.0", "flask==3.1.3")),
    "aws-cli": Tool(pypi=("awscli==1.46.2",)),
    "cfn-lint": Tool(pypi=("cfn-lint==1.64.0",)),
    "linters": Tool(pypi=("ruff==0.17.8", "mypy==2.5.0")),
    "helm": Tool(conda=("kubernetes-helm==4.2.0", "helmfile==1.5.2")),
    "actionlint": Tool(conda=("actionlint==1.7.11",)),
    "cargo-deny": Tool(conda=("cargo-deny==0.19.0",)),
    "cargo-hakari": Tool(cargo=("cargo-hakari@0.9.39",)),
    "curl": Tool(conda=("curl==8.23.0",)),
    "powershell": Tool(conda=("powershell==7.6.6",)),
    # Must match the toolchain: the standard library for Windows is built from it.
    "rust-src": Tool(conda=("rust-src==1.95.0",)),
    # Must match the LLVM of the toolchain, whose coverage counts it reads.
    "llvm-tools": Tool(conda=("llvm-tools==22.1.2",)),
    # Installs the conda-forge packages above.
    "rattler": Tool(pypi=("py-rattler==0.30.0",)),
}


def root() -> Path:
    default = Path(__file__).resolve().parent.parent / ".testbed"
    return Path(os.environ.get("JOINER_TESTBED") or default).resolve()


def run(*command: str | Path) -> None:
    # Standard output is kept for the folders.
    subprocess.run(command, check=True, stdout=sys.stderr)


def install(name: str) -> Path:
    """Return the tool's bin folder, installing the tool first if need be."""
    tool, prefix = TOOLS[name], root() / name
    stamp = prefix / ".installed"
    # Installed scripts hold absolute paths, so a moved folder is installed again.
    wanted = "\n".join((str(prefix), *tool.conda, *tool.pypi, *tool.cargo))
    root().mkdir(parents=True, exist_ok=True)
    with (root() / f"{name}.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not stamp.exists() or stamp.read_text() != wanted:
            print(f"installing {name} into {prefix}", file=sys.stderr)
            shutil.rmtree(prefix, ignore_errors=True)
            if tool.conda:
                run(install("rattler") / "python", __file__, "--in-rattler", name)
            elif tool.cargo:
                # An unoptimised build takes a fraction of the time, and is fast enough.
                build = prefix / "build"
                options = ("--quiet", "--locked", "--debug", "--config", "profile.dev.debug=false")
                run("cargo", "install", *options, "--root", prefix, "--target-dir", build, *tool.cargo)
                shutil.rmtree(build)
            else:
                run(sys.executable, "-m", "venv", prefix)
                run(prefix / "bin/python", "-m", "pip", "install", "--quiet", *tool.pypi)
            stamp.write_text(wanted)
    return prefix / "bin"


async def install_from_conda_forge(name: str) -> None:
    """Runs in the interpreter that has py-rattler."""
    rattler = importlib.import_module("rattler")
    cache = root() / "cache"
    records = await rattler.solve(
        ["conda-forge"],
        list(TOOLS[name].conda),
        gateway=rattler.Gateway(cache_dir=cache / "repodata"),
        virtual_packages=rattler.VirtualPackage.detect(),
    )
    await rattler.install(records, root() / name, cache_dir=cache / "packages", show_progress=False)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tools", nargs="+", choices=sorted(TOOLS))
    parser.add_argument("--in-rattler", action="store_true", help=argparse.SUPPRESS)
    args = parser.parse_args()
    for name in args.tools:
        if args.in_rattler:
            asyncio.run(install_from_conda_forge(name))
            continue
        try:
            print(install(name))
        except (subprocess.CalledProcessError, OSError) as error:
            print(f"cannot install {name}: {error}", file=sys.stderr)
            return 1
    return 0


if __name__ == "__main__":
    sys.exit(main())
