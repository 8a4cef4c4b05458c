"""What may differ between the machine that works and the one that does not. Nothing here is secret."""

import os
import platform
import re
import shutil
import subprocess
from pathlib import Path

SETTINGS = re.compile(
    r"(NCCL|GLOO|TORCH_NCCL|CUBLAS|CUDNN)_\w+|CUDA_(VISIBLE_DEVICES|DEVICE_ORDER|LAUNCH_BLOCKING)"
    r"|NVIDIA_TF32_OVERRIDE|TORCH_ALLOW_TF32_CUBLAS_OVERRIDE|OMP_NUM_THREADS|PYTORCH_(CUDA_)?ALLOC_CONF"
)
SECRET = re.compile(r"TOKEN|KEY|SECRET|PASS|CRED|AUTH")
ON = "on"
TF32, FORCED = "TF32", "forced on"
UNREADABLE = "unreadable"
TOOL_SECONDS = 5  # a tool that hangs must not hold the doctor up


def describe() -> dict[str, str]:
    found = {
        "system": platform.platform(),
        "python": platform.python_version(),
        "processor": _first(r"model name\s*: (.*)", _read("/proc/cpuinfo")) or platform.machine(),
        "cores": str(os.cpu_count()),
        "shared memory": f"{shutil.disk_usage('/dev/shm').total / 2**20:.0f} MB" if os.path.isdir("/dev/shm") else "",
        "IOMMU": _iommu(),
        "ACS": acs(_output("lspci", "-vvv")),
        "driver": _first(r"(.+)", _output("nvidia-smi", "--query-gpu=driver_version", "--format=csv,noheader")),
        "topology": topology(_output("nvidia-smi", "topo", "-m")),
    }
    settings = {
        name: value
        for name, value in sorted(os.environ.items())
        if SETTINGS.fullmatch(name) and not SECRET.search(name)
    }
    return {name: value for name, value in {**found, **settings}.items() if value}


def acs(lspci: str) -> str:
    """NCCL's guide reads `SrcValid+` on a bridge as a sign that ACS is on. lspci shows it only to root."""
    controls = re.findall(r"ACSCtl:\s*SrcValid([+-])", lspci)
    if "+" in controls:
        return f"{ON} for {controls.count('+')} of {len(controls)} devices"
    readable = "Capabilities" in lspci and "access denied" not in lspci
    return "off" if controls or readable else UNREADABLE


def topology(table: str) -> str:
    """How each GPU reaches the others, one row after another."""
    rows = [line.split() for line in re.sub(r"\x1b\[\d*m", "", table).splitlines() if re.match(r"GPU\d", line)]
    return " / ".join(" ".join(row[1 : len(rows) + 1]) for row in rows)


def _iommu() -> str:
    groups = Path("/sys/kernel/iommu_groups")
    if not groups.is_dir():
        return UNREADABLE
    modes = {_read(str(group / "type")).strip() for group in groups.iterdir()}
    if not modes:
        return "off"
    return "passthrough" if modes == {"identity"} else ON


def _first(pattern: str, text: str) -> str:
    match = re.search(pattern, text)
    return match[1].strip() if match else ""


def _read(path: str) -> str:
    return Path(path).read_text() if os.access(path, os.R_OK) else ""


def _output(*command: str) -> str:
    try:
        return subprocess.run(command, capture_output=True, text=True, timeout=TOOL_SECONDS, check=False).stdout
    except (OSError, subprocess.TimeoutExpired):
        return ""
