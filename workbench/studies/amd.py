"""Compiles the attention kernels for AMD cards, with no card, and reads their resources from the assembly."""

import json
import os
import re
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch

import workbench as wb
from workbench.kernels.attention import ladder
from workbench.kernels.sources import CSRC

WAVES = {"gfx1151": 32, "gfx942": 64}
CLANG = "clang++-19"
REMEDY = "on Debian 12, install clang-19, libamdhip64-dev and rocm-device-libs"
Resources = dict[str, Any]


def _resources(assembly: str, dynamic_bytes: int) -> Resources:
    def field(name: str) -> int:
        return int(re.findall(rf"\.{name}:\s+(\d+)", assembly)[0])

    return {
        "wave": field("wavefront_size"),
        "registers": field("vgpr_count"),
        "spills": field("vgpr_spill_count") + field("sgpr_spill_count"),
        "scratch_bytes": field("private_segment_fixed_size"),
        "lds_bytes": field("group_segment_fixed_size") + dynamic_bytes,
        "matrix_instructions": len(re.findall(r"^\s+v_(?:wmma|mfma)_", assembly, re.MULTILINE)),
    }


def bitcode() -> Path | None:
    """Where Debian's ROCm device libraries are, if the compiler is here too."""
    return next(Path("/usr/lib").glob("*/amdgcn/bitcode"), None) if shutil.which(CLANG) else None


def compile_rung(rung: ladder.Rung, target: str, wave: int, dim: int, libraries: Path) -> Resources:
    """With every option, and with LDS for the most scores that the rung takes."""
    # Debian's libraries are older than both cards, so they are named one by one, with the nearest card that they know.
    names = ["ocml", "ockl", "oclc_daz_opt_off", "oclc_unsafe_math_off", "oclc_finite_only_off", "oclc_abi_version_500"]
    names += ["oclc_correctly_rounded_sqrt_on", f"oclc_wavefrontsize64_{'on' if wave == 64 else 'off'}"]
    names += [f"oclc_isa_version_{940 if target == 'gfx942' else 1036}"]
    command = [CLANG, "-x", "hip", f"--offload-arch={target}", "--cuda-device-only", "-O3", "-S", "-o", "-"]
    command += [f"--hip-device-lib-path={libraries}", *(f"--hip-device-lib={name}.bc" for name in names)]
    command += ["-include", "hip/hip_runtime.h", *["-mwavefrontsize64"] * (wave == 64), str(CSRC / f"{ladder.NAME}.cu")]
    assembly = _output([*command, *ladder.flags(ladder.defines(rung, dim, wave, True, True, True))])
    return _resources(assembly, 4 * ladder.MOST_SCORES * (rung.number <= 3))


def _output(command: list[str], **environment: str) -> str:
    result = subprocess.run(command, capture_output=True, text=True, env=os.environ | environment)
    if result.returncode:
        raise RuntimeError(f"a kernel did not compile for AMD:\n{result.stderr[-2000:]}")
    return result.stdout


def compile_portable(target: str, heads: int, dim: int, dtype: str = "bfloat16") -> list[Resources]:
    """In a process of its own, since it stands in for the driver."""
    output = _output([sys.executable, "-m", __name__, target, str(heads), str(dim), dtype], TRITON_INTERPRET="0")
    return [json.loads(line) for line in output.splitlines()]


def _print_portable(target: str, heads: str, dim: str, dtype: str) -> None:
    from workbench.studies import offline

    found: list[Resources] = []
    offline.stand_in(target, lambda kernel: found.append(_resources(kernel.asm["amdgcn"], kernel.metadata.shared)))
    q = torch.zeros(8, int(heads), int(dim), dtype=getattr(torch, dtype))
    compressed: dict[str, Any] = {"compressed": q[:, 0], "ratio": 4}
    indexed = compressed | {"indices": torch.zeros(8, 16, dtype=torch.int32)}
    masked = indexed | {"mask": q.new_zeros(8, 8)}
    for keys, options in {
        "raw": {},
        "compressed": compressed,
        "indices": indexed,
        "indices and a mask": masked,
    }.items():
        wb.prefill_attention(q, q[:, 0], q[0, :, 0].float(), **options, backend="triton")
        print(json.dumps({"kernel": f"Triton, {keys}", "target": target} | found[-1]))


def compile_all(heads: int, dim: int) -> list[Resources]:
    """A row a kernel and card. One that cannot be compiled here has a `reason`."""
    libraries = bitcode()

    def rung_row(rung: ladder.Rung, target: str) -> Resources:
        row = {"kernel": f"rung {rung.number}{', fp64' * rung.fp64}", "target": target}
        if libraries is None or dim % 4:
            return row | {"reason": f"no HIP compiler: {REMEDY}" if libraries is None else "it takes D in fours"}
        return row | compile_rung(rung, target, WAVES[target], dim, libraries)

    with ThreadPoolExecutor(os.cpu_count()) as pool:
        portable = pool.map(lambda target: compile_portable(target, heads, dim), WAVES)
        rungs = pool.map(rung_row, *zip(*((rung, target) for target in WAVES for rung in ladder.RUNGS), strict=True))
        return sorted([*rungs, *(row for rows in portable for row in rows)], key=lambda row: row["target"])


if __name__ == "__main__":
    _print_portable(*sys.argv[1:])
