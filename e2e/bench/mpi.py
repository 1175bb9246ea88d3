"""How to launch each MPI, and its tunings. A rival's figure is its best tuning at each size."""

import os
import subprocess
from collections.abc import Iterator
from pathlib import Path

from common import ENVS, HERE

Env = dict[str, str]

# Otherwise glibc unmaps a large scratch buffer after every call, and page faults set the time.
KEEP_HEAP = "glibc.malloc.mmap_max=0:glibc.malloc.trim_threshold=4294967296"
MALLOC = {"GLIBC_TUNABLES": KEEP_HEAP + ":glibc.malloc.hugetlb=1"}

FABRIC = {"FI_PROVIDER": "tcp", "FI_TCP_IFACE": "lo"}
BASE: dict[str, Env] = {
    "openmpi": {
        "OMPI_MCA_pml": "ob1",
        "OMPI_MCA_btl_tcp_if_include": "lo",
        "PRTE_MCA_prte_if_include": "lo",
    },
    "mpich": {"MPIR_CVAR_CH4_NETMOD": "ofi", **FABRIC},
    "intelmpi": {
        "I_MPI_ROOT": f"{ENVS}/intelmpi",
        "FI_PROVIDER_PATH": f"{ENVS}/intelmpi/lib/libfabric",
        **FABRIC,
    },
}
TRANSPORT: dict[tuple[str, str], Env] = {
    ("openmpi", "shm"): {"OMPI_MCA_btl": "self,sm"},
    ("openmpi", "tcp"): {"OMPI_MCA_btl": "self,tcp"},
    ("mpich", "shm"): {},
    ("mpich", "tcp"): {"MPIR_CVAR_NOLOCAL": "1"},
    ("intelmpi", "shm"): {"I_MPI_FABRICS": "shm"},
    # I_MPI_FABRICS=ofi alone still runs small collectives through shared memory.
    ("intelmpi", "tcp"): {
        "I_MPI_FABRICS": "ofi",
        "I_MPI_SHM": "off",
        "I_MPI_COLL_INTRANODE": "pt2pt",
    },
}
# For more ranks than cores. MPICH is left out there: it takes 100 times as long as the others.
CROWDED: dict[str, Env] = {
    "openmpi": {"OMPI_MCA_mpi_yield_when_idle": "1"},
    "intelmpi": {"I_MPI_THREAD_YIELD": "2", "I_MPI_SPIN_COUNT": "1"},
}
TUNINGS: dict[tuple[str, str], dict[str, Env]] = {
    ("openmpi", "shm"): {
        "small-pages": {"GLIBC_TUNABLES": KEEP_HEAP},
        "ring-no-cma": {
            "OMPI_MCA_coll_tuned_use_dynamic_rules": "1",
            "OMPI_MCA_coll_tuned_allreduce_algorithm": "5",
            "OMPI_MCA_coll_tuned_allreduce_algorithm_segmentsize": "262144",
            "OMPI_MCA_smsc": "^cma",
        },
    },
    ("openmpi", "tcp"): {
        "eager": {
            f"OMPI_MCA_btl_tcp_{name}": "1100000"
            for name in ("eager_limit", "rndv_eager_limit", "max_send_size")
        },
    },
    ("mpich", "shm"): {
        "rabenseifner": {
            "MPIR_CVAR_ALLREDUCE_DEVICE_COLLECTIVE": "0",
            "MPIR_CVAR_DEVICE_COLLECTIVES": "percoll",
            "MPIR_CVAR_ALLREDUCE_INTRA_ALGORITHM": "reduce_scatter_allgather",
        },
    },
    ("intelmpi", "shm"): {
        "ring": {"I_MPI_ADJUST_ALLREDUCE": "8"},
        "shared-heap": {
            "I_MPI_ADJUST_ALLREDUCE": "8",
            "I_MPI_SHM_HEAP": "1",
            "LD_PRELOAD": f"{ENVS}/intelmpi/lib/libmpi_shm_heap_proxy.so",
        },
    },
    ("intelmpi", "tcp"): {"rabenseifner": {"I_MPI_ADJUST_ALLREDUCE": "2"}},
}


def build(source: str, output: Path, *flags: str) -> str:
    if not output.exists():
        compiler = ["cc", "-O3", "-march=native", str(HERE / source), "-o", str(output)]
        subprocess.run([*compiler, *flags, "-lm", "-pthread"], check=True)
    return str(output)


def program(name: str, scratch: Path) -> str:
    # Intel MPI has MPICH's ABI, and its wheel has no headers.
    sdk = ENVS / ("openmpi" if name.startswith("openmpi") else "mpich")
    link = [f"-I{sdk}/include", f"-L{sdk}/lib", f"-Wl,-rpath-link,{sdk}/lib", "-lmpi"]
    return build("mpi_rank.c", scratch / sdk.name, *link)


def launches(transport: str, ranks: int) -> Iterator[tuple[str, list[str], Env]]:
    """The name, launcher and environment of every MPI in every tuning."""
    crowded = ranks > len(os.sched_getaffinity(0))
    for name in CROWDED if crowded else BASE:
        root = ENVS / name
        flags = {
            "openmpi": "--allow-run-as-root --oversubscribe --bind-to core:overload-allowed",
            "mpich": "-localhost 127.0.0.1 -iface lo -launcher fork -bind-to core",
            "intelmpi": "-localhost 127.0.0.1 -iface lo -bootstrap fork",
        }[name].split()
        env = BASE[name] | TRANSPORT[name, transport] | (CROWDED[name] if crowded else {})
        env |= {"PATH": f"{root}/bin:{os.environ['PATH']}", "LD_LIBRARY_PATH": f"{root}/lib"}
        env["MPI4PY_LIBMPI"] = str(min(root.glob("lib/libmpi.so.*")))
        command = [f"{root}/bin/mpiexec", *flags, "-n", str(ranks)]
        for tuning, settings in {"default": {}, **TUNINGS.get((name, transport), {})}.items():
            yield f"{name} {tuning}", command, env | settings
