"""Every base dependency of the installed bitloc has a wheel for 64-bit Arm, and a permissive licence."""

import re
import subprocess
import sys
import tempfile
from importlib.metadata import distributions, requires
from pathlib import Path

COPYLEFT = re.compile(r"GPL|General Public|MPL|Mozilla|EPL|Eclipse|EUPL|CDDL|CeCILL|SSPL|-SA\b")
PERMISSIVE = re.compile(r"MIT|BSD|Apache|ISC|PSF|Python Software|zlib|HPND|any-OSI|Unlicense|CC0", re.IGNORECASE)
PLATFORMS = [f"manylinux_2_{minor}_aarch64" for minor in range(17, 32)] + ["manylinux2014_aarch64"]  # to Ubuntu 20.04


def wheels_for_arm(requirements):
    """The metadata of each. pip fails if one has no wheel."""
    with tempfile.TemporaryDirectory() as folder:
        options = ["-qq", "--only-binary=:all:", "--dest", folder, *(f"--platform={each}" for each in PLATFORMS)]
        subprocess.run([sys.executable, "-m", "pip", "download", *options, *requirements], check=True)
        return [each.metadata for each in distributions(path=list(map(str, Path(folder).glob("*.whl"))))]


def licence(metadata):
    """The free-text field comes last, and only its first line: it may quote the licences of bundled runtimes."""
    named = [each.split(" :: ")[-1] for each in metadata.get_all("Classifier", []) if each.startswith("License ::")]
    listed = ", ".join(name for name in named if name != "OSI Approved")
    return metadata.get("License-Expression") or listed or metadata.get("License", "").strip().partition("\n")[0]


if __name__ == "__main__":
    base = [each for each in requires("bitloc") if "extra ==" not in each]
    licences = {each["Name"]: licence(each) for each in wheels_for_arm(base)}
    assert "numba" in licences
    print("\n".join(f"{name}: {terms}" for name, terms in sorted(licences.items())))
    if refused := [name for name, terms in licences.items() if COPYLEFT.search(terms) or not PERMISSIVE.search(terms)]:
        sys.exit(f"These do not declare a permissive licence: {', '.join(refused)}")
