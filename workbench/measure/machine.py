"""The device: what it is, and what it did while it was timed."""

import contextlib
import os
import platform
import threading
from collections.abc import Iterator
from statistics import median
from typing import Any

import pynvml
import torch

THROTTLES = {0x4: "power limit", 0x8: "hardware slowdown", 0x20: "thermal", 0x40: "thermal", 0x80: "power brake"}


def default_device() -> str:
    return "cuda" if torch.cuda.is_available() else "cpu"


def _nvml(device: torch.device) -> Any:
    """None where NVML does not serve the device."""
    if device.type != "cuda" or torch.version.hip:
        return None
    with contextlib.suppress(pynvml.NVMLError):
        pynvml.nvmlInit()
        return pynvml.nvmlDeviceGetHandleByUUID(f"GPU-{torch.cuda.get_device_properties(device).uuid}")
    return None


def describe(device: torch.device) -> dict[str, Any]:
    if device.type != "cuda":
        memory = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
        facts = {"threads": torch.get_num_threads(), "memory_mib": memory >> 20}
        return {"name": f"CPU ({platform.machine()})", "type": "cpu", **facts}
    card = torch.cuda.get_device_properties(device)
    described = {
        "name": card.name,
        "type": "cuda",
        "architecture": card.gcnArchName.split(":")[0] if torch.version.hip else f"sm_{card.major}{card.minor}",
        "multiprocessors": card.multi_processor_count,
        "memory_mib": card.total_memory >> 20,
        "runtime": f"ROCm {torch.version.hip}" if torch.version.hip else f"CUDA {torch.version.cuda}",
    }
    if (handle := _nvml(device)) is not None:
        with contextlib.suppress(pynvml.NVMLError):
            described["driver"] = pynvml.nvmlSystemGetDriverVersion()
            described["power_limit_watts"] = pynvml.nvmlDeviceGetEnforcedPowerLimit(handle) // 1000
    return described


@contextlib.contextmanager
def watch(device: torch.device, own_processes: int) -> Iterator[dict[str, Any]]:
    """Yields a dict that is filled on leaving. What the driver does not tell stays None."""
    seen: dict[str, Any] = dict.fromkeys(("clock_mhz", "throttled", "other_processes"))
    handle, done = _nvml(device), threading.Event()
    readings: list[tuple[int, int]] = []

    def poll() -> None:
        with contextlib.suppress(pynvml.NVMLError):
            while handle is not None and not done.wait(0.05):
                clock = pynvml.nvmlDeviceGetClockInfo(handle, pynvml.NVML_CLOCK_SM)
                readings.append((clock, pynvml.nvmlDeviceGetCurrentClocksEventReasons(handle)))

    thread = threading.Thread(target=poll, daemon=True)
    thread.start()
    try:
        yield seen
    finally:
        done.set()
        thread.join()
    if readings:
        seen["clock_mhz"] = median(clock for clock, _ in readings)
        seen["throttled"] = sorted(
            {name for _, reasons in readings for bit, name in THROTTLES.items() if reasons & bit}
        )
    if handle is not None:
        with contextlib.suppress(pynvml.NVMLError):  # counted, since a container's pids are not the driver's
            seen["other_processes"] = max(len(pynvml.nvmlDeviceGetComputeRunningProcesses(handle)) - own_processes, 0)
