"""The wheels for a machine without a network, gathered by the real pip from a folder."""

import zipfile

from tests.gpu.wheels import gather, installed

# For each wheel, what it requires.
INDEX = {
    "top-1-py3-none-any": [
        "large>=2",
        "stale>=2",
        "native",
        "bounded<2",
        'old_python; python_version < "3.13"',
        'unasked; extra == "more"',
    ],
    "native-1-cp313-cp313-manylinux_2_28_x86_64": [],
    "native-1-cp311-cp311-manylinux_2_28_x86_64": [],
    "bounded-1-py3-none-any": [],
    "bounded-2-py3-none-any": [],
    "stale-2-py3-none-any": [],
}


def write_wheel(folder, stem, requirements):
    name, version, tag = stem.split("-", 2)
    lines = ["Metadata-Version: 2.1", f"Name: {name}", f"Version: {version}"]
    lines += [f"Requires-Dist: {each}" for each in requirements]
    with zipfile.ZipFile(folder / f"{stem}.whl", "w") as wheel:
        wheel.writestr(f"{name}-{version}.dist-info/METADATA", "\n".join(lines))
        wheel.writestr(f"{name}-{version}.dist-info/WHEEL", f"Wheel-Version: 1.0\nTag: {tag}")


def test_only_what_the_other_machine_lacks_is_gathered(tmp_path, monkeypatch):
    for stem, requirements in INDEX.items():
        write_wheel(tmp_path, stem, requirements)
    monkeypatch.setenv("PIP_NO_INDEX", "1")
    monkeypatch.setenv("PIP_FIND_LINKS", str(tmp_path))
    wheels = gather(["top", "bounded"], {"large": None, "stale": "1"}, tmp_path / "wheels", "3.13", "x86_64")
    assert [wheel.stem for wheel in wheels] == [
        "bounded-1-py3-none-any",
        "native-1-cp313-cp313-manylinux_2_28_x86_64",
        "stale-2-py3-none-any",
        "top-1-py3-none-any",
    ]


def test_what_it_has_is_a_list_or_the_output_of_pip_freeze(tmp_path):
    frozen = tmp_path / "has.txt"
    frozen.write_text("# Editable install\n-e /src/own\nhuggingface_hub==1.3\nflash-attn @ file:///flash.whl\n")
    expected = {"huggingface-hub": "1.3", "flash-attn": None, "torch": None, "pyyaml": "6"}
    assert installed([str(frozen), "torch,PyYAML==6"]) == expected
