"""Downloads the wheels that the GPU suite needs, for a Linux machine without a network.

pip cannot leave out what another machine has, and would fetch gigabytes of torch. So each round downloads only the
requirements known so far, and reads the next ones from their wheels.
"""

import argparse
import re
import subprocess
import sys
import tomllib
import zipfile
from email import message_from_bytes
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name, parse_wheel_filename

ROOT = Path(__file__).parents[2]

Installed = dict[str, str | None]
"""The version of each package that the machine has, where it is known."""


def installed(entries: list[str]) -> Installed:
    """Each entry is a name, NAME==VERSION, or a file of those, such as `pip freeze` writes."""
    text = "\n".join(Path(entry).read_text() if Path(entry).is_file() else entry for entry in entries)
    text = re.sub(r"(?m)^-.*|#.*| @ .*", "", text)
    pins = (word.partition("==") for word in text.replace(",", " ").split())
    return {canonicalize_name(name): version or None for name, _, version in pins}


def lacking(requirements: list[str], has: Installed, markers: dict[str, str], extras: set[str]) -> set[Requirement]:
    """Return the requirements that apply to the machine, and that it does not meet."""
    found = set()
    for requirement in map(Requirement, requirements):
        marker, requirement.marker = requirement.marker, None
        if marker and not any(marker.evaluate(markers | {"extra": extra}) for extra in {"", *extras}):
            continue
        name = canonicalize_name(requirement.name)
        if name not in has or (has[name] and not requirement.specifier.contains(has[name], prereleases=True)):
            found.add(requirement)
    return found


def gather(requirements: list[str], has: Installed, folder: Path, python: str, machine: str) -> list[Path]:
    markers = {"python_version": python, "python_full_version": f"{python}.0", "platform_machine": machine}
    markers |= {"sys_platform": "linux", "platform_system": "Linux", "os_name": "posix"}
    platforms = [f"manylinux_2_{glibc}_{machine}" for glibc in range(28, 16, -1)] + [f"manylinux2014_{machine}"]
    download = [sys.executable, "-m", "pip", "download", "-q", "--no-deps", "--only-binary=:all:", f"--dest={folder}"]
    download += [f"--python-version={python}", *(f"--platform={platform}" for platform in platforms)]
    wanted: set[Requirement] = set()
    needed = lacking(requirements, has, markers, set())
    while True:
        for wheel in folder.glob("*.whl"):  # A new bound may choose another release.
            wheel.unlink()
        wanted |= needed
        if wanted:
            subprocess.run([*download, *sorted(map(str, wanted))], check=True)
        wheels = sorted(folder.glob("*.whl"))
        for wheel in wheels:
            name = parse_wheel_filename(wheel.name)[0]
            extras = {extra for each in wanted if canonicalize_name(each.name) == name for extra in each.extras}
            needed |= lacking(_requirements_of(wheel), has, markers, extras)
        if needed == wanted:
            return wheels


def _requirements_of(wheel: Path) -> list[str]:
    with zipfile.ZipFile(wheel) as archive:
        [metadata] = (name for name in archive.namelist() if re.fullmatch(r"[^/]+\.dist-info/METADATA", name))
        return message_from_bytes(archive.read(metadata)).get_all("Requires-Dist", [])


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m tests.gpu.wheels", description=__doc__)
    parser.add_argument("folder", type=Path, help="where the wheels go. Those that are there are removed")
    parser.add_argument("--has", nargs="*", default=[], help=installed.__doc__)
    parser.add_argument("--also", nargs="*", default=[], help="further packages, such as optional kernels")
    parser.add_argument("--python", default="{}.{}".format(*sys.version_info), help="its Python, such as 3.12")
    parser.add_argument("--machine", default="x86_64", help="its processor, as `uname -m` prints it")
    args = parser.parse_args()
    if missing := [entry for entry in args.has if re.search(r"/|\.txt$", entry) and not Path(entry).is_file()]:
        parser.error(f"--has names the file {missing[0]}, which does not exist")
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    extras = project["optional-dependencies"]
    requirements = project["dependencies"] + extras["peft"] + extras["vision"] + args.also
    wheels = gather(requirements, installed(args.has), args.folder, args.python, args.machine)
    for wheel in wheels:
        print(f"{wheel.stat().st_size / 2**20:8.1f} MiB  {wheel.name}")
    print(f"{sum(wheel.stat().st_size for wheel in wheels) / 2**20:8.1f} MiB  in {args.folder}")


if __name__ == "__main__":
    main()
