"""Every base dependency of the installed bitloc has a wheel for 64-bit Arm, and a permissive licence."""

import json
import re
import subprocess
import sys
import tempfile
from importlib.metadata import requires

COPYLEFT = re.compile(r"GPL|General Public|MPL|Mozilla|EPL|Eclipse|EUPL|CDDL|CeCILL|SSPL|-SA\b")
PERMISSIVE = re.compile(r"MIT|BSD|Apache|ISC|PSF|Python Software|zlib|HPND|any-OSI|Unlicense|CC0", re.IGNORECASE)
PLATFORMS = [f"manylinux_2_{minor}_aarch64" for minor in range(17, 32)] + ["manylinux2014_aarch64"]  # to Ubuntu 20.04


def resolved_for_arm(requirements):
    with tempfile.TemporaryDirectory() as nowhere:
        options = [
            "--dry-run",
            "--ignore-installed",
            "--only-binary=:all:",
            "--target",
            nowhere,
            "--report",
            "-",
            "-qq",
        ]
        command = [sys.executable, "-m", "pip", "install", *options, *(f"--platform={each}" for each in PLATFORMS)]
        report = subprocess.run([*command, *requirements], stdout=subprocess.PIPE, check=True).stdout
    return [each["metadata"] for each in json.loads(report)["install"]]


def licence(metadata):
    """The free-text field comes last, and only its first line: it may quote the licences of bundled runtimes."""
    named = [each.split(" :: ")[-1] for each in metadata.get("classifier", []) if each.startswith("License ::")]
    listed = ", ".join(name for name in named if name != "OSI Approved")
    return metadata.get("license_expression") or listed or metadata.get("license", "").strip().partition("\n")[0]


if __name__ == "__main__":
    licences = {
        each["name"]: licence(each) for each in resolved_for_arm([r for r in requires("bitloc") if "extra ==" not in r])
    }
    print("\n".join(f"{name}: {terms}" for name, terms in sorted(licences.items())))
    if refused := [name for name, terms in licences.items() if COPYLEFT.search(terms) or not PERMISSIVE.search(terms)]:
        sys.exit(f"These do not declare a permissive licence: {', '.join(refused)}")
