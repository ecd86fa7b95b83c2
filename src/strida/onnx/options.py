"""onnxruntime's options and providers. Those that cannot change a result are kept but unused."""

import enum
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TypeAlias

from strida.core.device import Device
from strida.core.errors import ArgumentError
from strida.tensor.devices import CPU, device, search

CPU_PROVIDER, CUDA_PROVIDER = "CPUExecutionProvider", "CUDAExecutionProvider"


class GraphOptimizationLevel(enum.IntEnum):
    ORT_DISABLE_ALL = 0
    ORT_ENABLE_BASIC = 1
    ORT_ENABLE_EXTENDED = 2
    ORT_ENABLE_LAYOUT = 3
    ORT_ENABLE_ALL = 99


class ExecutionMode(enum.IntEnum):
    ORT_SEQUENTIAL = 0
    ORT_PARALLEL = 1


class ExecutionOrder(enum.IntEnum):
    DEFAULT = 0
    PRIORITY_BASED = 1
    MEMORY_EFFICIENT = 2


@dataclass
class _Logging:
    log_severity_level: int = -1
    log_verbosity_level: int = 0
    logid: str = ""

    def __post_init__(self) -> None:
        self._entries: dict[str, str] = {}

    def _add_entry(self, key: str, value: str) -> None:
        self._entries[key] = value

    def _get_entry(self, key: str) -> str:
        return self._entries[key]


@dataclass
class SessionOptions(_Logging):
    intra_op_num_threads: int = 0  # 0 for strida's own number.
    inter_op_num_threads: int = 0
    enable_cpu_mem_arena: bool = True
    enable_mem_pattern: bool = True
    enable_mem_reuse: bool = True
    enable_profiling: bool = False
    execution_mode: ExecutionMode = ExecutionMode.ORT_SEQUENTIAL
    execution_order: ExecutionOrder = ExecutionOrder.DEFAULT
    graph_optimization_level: GraphOptimizationLevel = GraphOptimizationLevel.ORT_ENABLE_ALL
    optimized_model_filepath: str = ""
    profile_file_prefix: str = "onnxruntime_profile_"
    use_deterministic_compute: bool = False

    add_session_config_entry = _Logging._add_entry
    get_session_config_entry = _Logging._get_entry

    def add_free_dimension_override_by_name(self, name: str, size: int) -> None:
        """Every run is planned for its own shapes anyway."""

    add_free_dimension_override_by_denotation = add_free_dimension_override_by_name


@dataclass
class RunOptions(_Logging):
    only_execute_path_to_fetches: bool = False
    terminate: bool = False

    add_run_config_entry = _Logging._add_entry
    get_run_config_entry = _Logging._get_entry


def get_all_providers() -> list[str]:
    return [CUDA_PROVIDER, CPU_PROVIDER]


def get_available_providers() -> list[str]:
    return get_all_providers() if search("cuda").found else [CPU_PROVIDER]


def get_device() -> str:
    return "GPU" if search("cuda").found else "CPU"


ProviderOptions: TypeAlias = Mapping[str, object] | None
Provider: TypeAlias = str | tuple[str, ProviderOptions]


def ignored(*arguments: object, **options: object) -> None:
    """strida keeps no log, sends no telemetry, and finds its own libraries."""


def device_of(
    providers: Sequence[Provider] | None, options: Sequence[ProviderOptions] | None
) -> Device:
    """That of the first provider that is present. As in onnxruntime, the CPU comes last."""
    entries = [providers] if isinstance(providers, str) else providers or ()
    if options and len(options) != len(entries):
        raise ArgumentError(
            f"there are {len(options)} provider_options for {len(entries)} providers"
        )
    for position, entry in enumerate(entries):
        name, own = (
            (entry, options[position] if options else {}) if isinstance(entry, str) else entry
        )
        if name == CPU_PROVIDER:
            break
        if name == CUDA_PROVIDER and search("cuda").found:
            return device(f"cuda:{(own or {}).get('device_id', 0)}")
        reason = search("cuda").obstacle if name == CUDA_PROVIDER else "strida does not have it"
        warnings.warn(f"{name} is passed over: {reason}", stacklevel=4)
    return CPU
