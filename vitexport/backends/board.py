"""A Jetson's release, and any GPU's power mode, clocks and temperature. It imports nothing heavy."""

import re
import subprocess
from dataclasses import dataclass
from pathlib import Path

ROOT = Path("/")
_JETPACKS = {
    "32": "4",
    "35": "5",
    "36.2": "6.0",
    "36.3": "6.0",
    "36.4.0": "6.1",
    "36": "6.2",
    "38": "7",
    "39": "7.2",
}
"""By Jetson Linux's release, or the start of it."""
_GPU_CLOCK = re.compile(r"gpu(?!-nvd)|g[av]1\db")
"""Thor's gpu-nvd is its video decoder."""


@dataclass(frozen=True)
class Jetson:
    model: str
    l4t: str
    jetpack: str | None

    def __str__(self) -> str:
        jetpack = f"JetPack {self.jetpack}, " if self.jetpack else ""
        return f"{self.model}, {jetpack}Jetson Linux {self.l4t}"


@dataclass(frozen=True)
class Conditions:
    """What a timing depends on. Whatever cannot be read is None."""

    power_mode: str | None = None
    clock_mhz: int | None = None
    max_clock_mhz: int | None = None
    clocks_locked: bool | None = None
    """On a Jetson, as `jetson_clocks` leaves them."""
    temperature_c: float | None = None

    def __str__(self) -> str:
        clock = f"{self.clock_mhz} of {self.max_clock_mhz} MHz" if self.clock_mhz is not None else "unknown"
        locked = {True: ", locked", False: ", not locked", None: ""}[self.clocks_locked]
        heat = "unknown" if self.temperature_c is None else f"{self.temperature_c:.0f} C"
        return f"power mode {self.power_mode or 'unknown'}; clock {clock}{locked}; temperature {heat}"


def find_jetson() -> Jetson | None:
    found = re.search(r"R(\d+) .*?REVISION: ([\d.]+)", _read(ROOT / "etc/nv_tegra_release"))
    if not found:
        return None
    l4t = f"{found[1]}.{found[2]}"
    jetpack = next((name for start, name in _JETPACKS.items() if f"{l4t}.".startswith(f"{start}.")), None)
    return Jetson(_read(ROOT / "proc/device-tree/model") or "Jetson", l4t, jetpack)


def read_conditions() -> Conditions:
    """To be called straight after the work, before the clocks fall."""
    return _of_jetson() if find_jetson() else _of_card()


def _of_jetson() -> Conditions:
    clocks = sorted(each for each in ROOT.glob("sys/class/devfreq/*") if _GPU_CLOCK.search(each.name))
    now, least, most = (
        _number(_read(clocks[0] / f"{which}_freq"), 1e6) if clocks else None
        for which in ("cur", "min", "max")
    )
    zones = [
        each for each in ROOT.glob("sys/class/thermal/thermal_zone*") if "gpu" in _read(each / "type").lower()
    ]
    heat = _number(_read(zones[0] / "temp"), 1e3) if zones else None
    mode = re.search(r"NV Power Mode: *(.+)", _output("nvpmodel", "-q"))
    locked = None if most is None else least == most
    return Conditions(mode[1].strip() if mode else None, _whole(now), _whole(most), locked, heat)


def _of_card() -> Conditions:
    fields = "power.limit,clocks.sm,clocks.max.sm,temperature.gpu"
    row = _output("nvidia-smi", f"--query-gpu={fields}", "--format=csv,noheader,nounits", "--id=0")
    if len(cells := row.split(",")) != 4:
        return Conditions()
    watts, now, most, heat = (_number(cell, 1) for cell in cells)
    return Conditions(f"{watts:.0f} W" if watts else None, _whole(now), _whole(most), None, heat)


def _read(path: Path) -> str:
    try:
        # A sensor whose block is switched off has no data, which is None in place of bytes.
        return (path.read_bytes() or b"").decode(errors="replace").strip("\0\n ")
    except OSError:
        return ""


def _output(*command: str) -> str:
    try:
        return subprocess.run(command, capture_output=True, text=True, errors="replace", timeout=5).stdout
    except (OSError, subprocess.TimeoutExpired):
        return ""


def _number(text: str, unit: float) -> float | None:
    return float(text) / unit if re.fullmatch(r"\s*-?\d+(\.\d+)?\s*", text) else None


def _whole(number: float | None) -> int | None:
    return None if number is None else round(number)
