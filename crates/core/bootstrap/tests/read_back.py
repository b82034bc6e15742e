"""Give each snapshot of user data to the program that reads it on a node, and compare what arrives."""

from __future__ import annotations

import importlib
import json
import os
import subprocess
import sys
import tempfile
import tomllib
import unittest
from pathlib import Path
from typing import Any

HERE = Path(__file__).parent
HOSTILE = (HERE / "hostile.txt").read_text(encoding="utf-8")
# For each case: the cluster's name, and the value of the label and the taint.
CASES = {"plain": ("demo", "web"), "merged": ("demo", "1_000"), "hostile": (HOSTILE, HOSTILE)}

PARSE = """
$errors = $null
[void][System.Management.Automation.Language.Parser]::ParseFile($env:SCRIPT, [ref]$null, [ref]$errors)
if ($errors) { $errors; exit 1 }
& $env:SCRIPT
"""
WINDOWS_BOOTSTRAP = """
[CmdletBinding()]
param($EKSClusterName, $APIServerEndpoint, $Base64ClusterCA, $ServiceCIDR, $DNSClusterIP, $KubeletExtraArgs)
$PSBoundParameters | ConvertTo-Json -Compress -EscapeHandling EscapeNonAscii
"""


def snapshot(family: str, case: str) -> str:
    path = HERE.parent / "src/snapshots" / f"joiner_bootstrap__tests__{family}-{case}.snap"
    return path.read_text(encoding="utf-8").split("\n---\n", 1)[1]


def parts(text: str) -> list[tuple[str, str]]:
    """The types and bodies that cloud-init hands to its handlers."""
    reader = importlib.import_module("cloudinit.user_data")
    util = importlib.import_module("cloudinit.util")
    leaves = [part for part in reader.UserDataProcessor(None).process(text.encode()).walk() if not part.is_multipart()]
    decoded = [(part.get_content_type(), util.fully_decoded_payload(part)) for part in leaves]
    return [(kind, body if isinstance(body, str) else body.decode(errors="replace")) for kind, body in decoded]


def output(*command: str, **variables: str) -> str:
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, env=os.environ | variables).stdout.decode()


def label_flag(value: str) -> str:
    return f"--node-labels=karpenter.sh/do-not-sync-taints=true,karpenter.sh/nodepool=default,team={value}"


def first_flags(value: str) -> str:
    taints = f"example.com/team={value}:NoSchedule,karpenter.sh/unregistered:NoExecute"
    return f"{label_flag(value)} --register-with-taints={taints} --max-pods=29"


class ReadBack(unittest.TestCase):
    def test_the_users_parts_come_first_and_whole(self) -> None:
        for family in ("al2", "al2023"):
            own = [
                ("text/cloud-config", "packages: [jq]\n"),
                ("text/x-shellscript", "#!/bin/bash\necho 'größe €'\n"),
                ("text/x-shellscript", "#!/bin/bash\ncat <<END\n--joiner\nEND\n"),
            ]
            self.assertEqual(parts(snapshot(family, "merged"))[:-1], own)

    def test_al2023(self) -> None:
        for case, (name, value) in CASES.items():
            text = snapshot("al2023", case)
            self.assertEqual(parts(text)[-1][0], "application/node.eks.aws")
            # nodeadm takes the part's bytes as they are.
            body = text.split("Content-Type: application/node.eks.aws\n\n")[1].rsplit("\n--", 1)[0]
            spec: dict[str, Any] = importlib.import_module("yaml").safe_load(body)["spec"]
            self.assertEqual(spec["cluster"]["name"], name)
            self.assertEqual(spec["kubelet"]["flags"], [label_flag(value)])
            self.assertEqual(spec["kubelet"]["config"]["registerWithTaints"][0]["value"], value)

    def test_al2(self) -> None:
        for case, (name, value) in CASES.items():
            kind, script = parts(snapshot("al2", case))[-1]
            self.assertEqual(kind, "text/x-shellscript")
            arguments = output("bash", "-c", script.replace("/etc/eks/bootstrap.sh", r"printf '%s\0'")).split("\0")
            self.assertEqual((arguments[0], arguments[-3], arguments[-1]), (name, "--kubelet-extra-args", ""))
            self.assertTrue(arguments[-2].startswith(first_flags(value)), arguments[-2])

    def test_bottlerocket(self) -> None:
        for case, (name, value) in CASES.items():
            settings = tomllib.loads(snapshot("bottlerocket", case))["settings"]["kubernetes"]
            self.assertEqual((settings["cluster-name"], settings["max-pods"]), (name, 29))
            self.assertEqual(settings["node-labels"]["team"], value)
            taints = {"example.com/team": [f"{value}:NoSchedule"], "karpenter.sh/unregistered": [":NoExecute"]}
            self.assertEqual(settings["node-taints"], taints)

    def test_windows(self) -> None:
        for case, (name, value) in CASES.items():
            block = snapshot("windows", case).removeprefix("<powershell>").split("</powershell>")[0]
            with tempfile.TemporaryDirectory() as folder:
                bootstrap, script = Path(folder, "Amazon/EKS/Start-EKSBootstrap.ps1"), Path(folder, "user-data.ps1")
                bootstrap.parent.mkdir(parents=True)
                bootstrap.write_text(WINDOWS_BOOTSTRAP)
                script.write_text(block, encoding="ascii")
                printed = output("pwsh", "-NoProfile", "-Command", PARSE, SCRIPT=str(script), ProgramFiles=folder)
            *own, last = printed.splitlines()
            self.assertEqual(own, ["mine"] if case == "merged" else [])
            parameters = json.loads(last)
            self.assertEqual(parameters["EKSClusterName"], name)
            self.assertTrue(parameters["KubeletExtraArgs"].startswith(first_flags(value)), last)


if __name__ == "__main__":
    unittest.main(argv=sys.argv[:1])
