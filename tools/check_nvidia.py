#!/usr/bin/env python3
"""Compares the tables in nvidia/ with checkouts of NVIDIA's open-gpu-kernel-modules.

Every number, size and offset comes from compiling a checkout's own headers. It exits 1 if any
differs.
"""

import argparse
import re
import subprocess
import sys
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).resolve().parent.parent
SDK = "src/common/sdk/nvidia/inc"
UNIX = "src/nvidia/arch/nvalloc/unix"
FOLDERS = (SDK, "src/common/inc", f"{UNIX}/include", "kernel-open/common/inc",
           "kernel-open/nvidia-uvm", "src/nvidia/generated")
HEADERS = ("nvtypes.h", "nvos.h", "nv_escape.h", "nv-ioctl.h", "nv-ioctl-numa.h",
           "nv-unix-nvos-params-wrappers.h", "nv-ioctl-lockless-diag.h", "nv-ioctl-nvlog.h",
           "uvm_ioctl.h", "g_allclasses.h")
DISPATCHERS = ("kernel-open/nvidia/nv.c", f"{UNIX}/src/escape.c", f"{UNIX}/src/osapi.c")
POINTER_FOLLOWERS = ("src/nvidia/src/kernel/rmapi/embedded_param_copy.c",
                     "src/nvidia/interface/deprecated/rmapi_deprecated_control.c")
CLASSES = "src/nvidia/src/kernel/rmapi/resource_list.h"
# The parts of a macro's name that the tables leave out.
LEFT_OUT = re.compile("_CTRL_CMD|_CTRL(?=_)|(?<=_UNIX)_CMD|^NVOS32_FUNCTION_")

# Each escape's arguments, and in them the fields that say what it does and how it went.
ARGUMENTS: dict[str, list[str]] = {
    "RM_ALLOC_MEMORY": ["nv_ioctl_nvos02_parameters_with_fd params.hClass params.status"],
    "RM_ALLOC_OBJECT": ["NVOS05_PARAMETERS hClass status"],
    "RM_FREE": ["NVOS00_PARAMETERS"],
    "RM_CONTROL": ["NVOS54_PARAMETERS cmd status"],
    "RM_ALLOC": ["NVOS21_PARAMETERS hClass status", "NVOS64_PARAMETERS hClass status"],
    "RM_DUP_OBJECT": ["NVOS55_PARAMETERS"],
    "RM_SHARE": ["NVOS57_PARAMETERS"],
    "RM_I2C_ACCESS": ["NVOS_I2C_ACCESS_PARAMS"],
    "RM_IDLE_CHANNELS": ["NVOS30_PARAMETERS"],
    "RM_VID_HEAP_CONTROL": ["NVOS32_PARAMETERS function status"],
    "RM_ACCESS_REGISTRY": ["NVOS38_PARAMETERS"],
    "RM_MAP_MEMORY": ["nv_ioctl_nvos33_parameters_with_fd"],
    "RM_UNMAP_MEMORY": ["NVOS34_PARAMETERS"],
    "RM_GET_EVENT_DATA": ["NVOS41_PARAMETERS"],
    "RM_ALLOC_CONTEXT_DMA2": ["NVOS39_PARAMETERS hClass status"],
    "RM_MAP_MEMORY_DMA": ["NVOS46_PARAMETERS"],
    "RM_UNMAP_MEMORY_DMA": ["NVOS47_PARAMETERS"],
    "RM_BIND_CONTEXT_DMA": ["NVOS49_PARAMETERS"],
    "RM_UPDATE_DEVICE_MAPPING_INFO": ["NVOS56_PARAMETERS"],
    "RM_LOCKLESS_DIAGNOSTIC": ["NV_LOCKLESS_DIAGNOSTIC_PARAMS"],
    "RM_NVLOG_CTRL": ["NV_NVLOG_CTRL_PARAMS"],
    "CARD_INFO": [],  # these two take lists, and have no row
    "ATTACH_GPUS_TO_FD": [],
    "REGISTER_FD": ["nv_ioctl_register_fd_t"],
    "ALLOC_OS_EVENT": ["nv_ioctl_alloc_os_event_t"],
    "FREE_OS_EVENT": ["nv_ioctl_free_os_event_t"],
    "STATUS_CODE": ["nv_ioctl_status_code_t"],
    "CHECK_VERSION_STR": ["nv_ioctl_rm_api_version_t"],
    "IOCTL_XFER_CMD": ["nv_ioctl_xfer_t"],
    "QUERY_DEVICE_INTR": ["nv_ioctl_query_device_intr"],
    "SYS_PARAMS": ["nv_ioctl_sys_params_t"],
    "NUMA_INFO": ["nv_ioctl_numa_info_t"],
    "SET_NUMA_STATUS": ["nv_ioctl_set_numa_status_t"],
    "EXPORT_TO_DMABUF_FD": ["nv_ioctl_export_to_dma_buf_fd_t fd status"],
    "WAIT_OPEN_COMPLETE": ["nv_ioctl_wait_open_complete_t"],
}

# What abi.h has, and the driver's expression for it.
CONSTANTS = {
    "kInvalidArgument": "NV_ERR_INVALID_ARGUMENT",
    "kInvalidClass": "NV_ERR_INVALID_CLASS",
    "kInvalidClient": "NV_ERR_INVALID_CLIENT",
    "kNotSupported": "NV_ERR_NOT_SUPPORTED",
    "kOperatingSystemError": "NV_ERR_OPERATING_SYSTEM",
    "kDuplicateHandle": "NV_ERR_INSERT_DUPLICATE_NAME",
    "kInsufficientResources": "NV_ERR_INSUFFICIENT_RESOURCES",
    "kInsufficientPermissions": "NV_ERR_INSUFFICIENT_PERMISSIONS",
    "kNoMemory": "NV_ERR_NO_MEMORY",
    "kObjectNotFound": "NV_ERR_OBJECT_NOT_FOUND",
    "kRegisterVideoMemory": "NV503C_CTRL_CMD_REGISTER_VIDMEM",
    "kUnregisterVideoMemory": "NV503C_CTRL_CMD_UNREGISTER_VIDMEM",
    "kSerialized": "NVOS54_FLAGS_FINN_SERIALIZED",
    "kAllocEscape": "NV_ESC_RM_ALLOC",
    "kHeapHandleOffset": "offsetof(NVOS32_PARAMETERS, data.AllocOsDesc.hMemory)",
    "kHeapFlagsOffset": "offsetof(NVOS32_PARAMETERS, data.AllocOsDesc.flags)",
    "kHeapHandleProvided": "NVOS32_ALLOC_FLAGS_MEMORY_HANDLE_PROVIDED",
    "sizeof(Allocation)": "sizeof(NVOS64_PARAMETERS)",
    "kGpuGetInfo": "NV2080_CTRL_CMD_GPU_GET_INFO_V2",
    "kDmabufCapability": "NV2080_CTRL_GPU_INFO_INDEX_DMABUF_CAPABILITY",
    "sizeof(GpuInfo)": "sizeof(NV2080_CTRL_GPU_INFO)",
    "sizeof(Control)": "sizeof(NVOS54_PARAMETERS)",
    **{f"offsetof({ours}, {field})": f"offsetof({theirs}, {field})" for ours, theirs, fields in (
        ("Control", "NVOS54_PARAMETERS", "hClient hObject cmd flags params paramsSize status"),
        ("Allocation", "NVOS64_PARAMETERS", "hObjectNew pAllocParms pRightsRequested"),
        ("GpuInfo", "NV2080_CTRL_GPU_INFO", "index data"),
        ("ExportHead", "nv_ioctl_export_to_dma_buf_fd_t",
         "fd hClient totalObjects numObjects index totalSize"),
    ) for field in fields.split()},
}

# A control, and in its parameters a pointer, its count and its entries' type; or else an fd.
FIELDS = [line.split() for line in """
NV0000 SYSTEM_GET_BUILD_VERSION pDriverVersionBuffer sizeOfStrings char
NV0000 SYSTEM_GET_BUILD_VERSION pVersionBuffer sizeOfStrings char
NV0000 SYSTEM_GET_BUILD_VERSION pTitleBuffer sizeOfStrings char
NV0000 SYSTEM_GET_P2P_CAPS busPeerIds gpuCount NvU32
NV0000 SYSTEM_GET_P2P_CAPS busEgmPeerIds gpuCount NvU32
NV0041 GET_SURFACE_INFO surfaceInfoList surfaceInfoListSize NV0041_CTRL_SURFACE_INFO
NV0080 GPU_GET_CLASSLIST classList numClasses NvU32
NV0080 GR_GET_CAPS capsTbl capsTblSize char
NV0080 GR_GET_INFO grInfoList grInfoListSize NV0080_CTRL_GR_INFO
NV0080 FB_GET_CAPS capsTbl capsTblSize char
NV0080 HOST_GET_CAPS capsTbl capsTblSize char
NV0080 FIFO_GET_CAPS capsTbl capsTblSize char
NV0080 FIFO_GET_CHANNELLIST pChannelHandleList numChannels NvU32
NV0080 FIFO_GET_CHANNELLIST pChannelList numChannels NvU32
NV0080 MSENC_GET_CAPS capsTbl capsTblSize char
NV0080 BSP_GET_CAPS capsTbl capsTblSize char
NV2080 GPU_GET_INFO gpuInfoList gpuInfoListSize NV2080_CTRL_GPU_INFO
NV2080 GPU_EXEC_REG_OPS regOps regOpCount NV2080_CTRL_GPU_REG_OP
NV2080 GPU_GET_ENGINES engineList engineCount NvU32
NV2080 GPU_GET_NVENC_SW_SESSION_INFO sessionInfoTbl sessionInfoTblEntry \
    NV2080_CTRL_NVENC_SW_SESSION_INFO
NV2080 BIOS_GET_INFO biosInfoList biosInfoListSize NV2080_CTRL_BIOS_INFO
NV2080 GR_GET_INFO grInfoList grInfoListSize NV2080_CTRL_GR_INFO
NV2080 FB_GET_INFO fbInfoList fbInfoListSize NV2080_CTRL_FB_INFO
NV2080 BUS_GET_INFO busInfoList busInfoListSize NV2080_CTRL_BUS_INFO
NV2080 CE_GET_CAPS capsTbl capsTblSize char
NV83DE DEBUG_READ_MEMORY buffer length char
NV0000 CLIENT_SUBSCRIBE_TO_IMEX_CHANNEL devDescriptor
NV0000 OS_UNIX_EXPORT_OBJECT_TO_FD fd
NV0000 OS_UNIX_IMPORT_OBJECT_FROM_FD fd
NV0000 OS_UNIX_GET_EXPORT_OBJECT_INFO fd
NV0000 OS_UNIX_EXPORT_OBJECTS_TO_FD fd
NV0000 OS_UNIX_IMPORT_OBJECTS_FROM_FD fd
NV0000 OS_UNIX_MEMACCT_GET_LIMITS cgroupFd
NV00E0 EXPORT_MEM devDescriptor
NV00FD ATTACH_GPU devDescriptor
""".strip().splitlines()]

OURS = """
#include <cstddef>
#include <cstdio>
#include "dmabuf/abi.h"
#include "nvidia/class_table.h"
#include "nvidia/control_table.h"
#include "nvidia/ioctl_table.h"
#include "nvidia/strict_table.h"
#include "protocol/window.h"
using namespace rdmashim::dmabuf;
using namespace rdmashim::nvidia;
void Print(const char* kind, const auto& rows) {
  for (const Row& row : rows)
    printf("%s %s %u %u %u\\n", kind, row.name, row.number, row.since, row.until);
}
void PrintTables() {
  Print("class", kClasses);
  Print("control", kControls);
  Print("function", kHeapFunctions);
  Print("request", kUvmRequests);
  for (const Escape& row : kEscapes) {
    printf("escape %s %u %u %u %u\\n", row.name, row.number, row.size, row.subcommand_offset,
           row.status_offset);
  }
  for (const ListField& row : kListFields)
    printf("field - %u %u %u %u\\n", row.control, row.offset, row.count_offset, row.entry_bytes);
  for (const FdField& row : kFdFields) printf("field - %u %u 0 0\\n", row.control, row.offset);
  printf("limit - %u %zu\\n", kMostClassParameterBytes,
         rdmashim::protocol::kRequestBytes - sizeof(Control));
}
"""


class Row(NamedTuple):
    kind: str
    name: str
    numbers: list[int]


def output_of(source: str, compiler: list[str], run: bool = True) -> str:
    with tempfile.TemporaryDirectory() as folder:
        made = Path(folder) / "made"
        subprocess.run([*compiler, "-w", "-o", made, "-"], input=source, text=True, check=True)
        return subprocess.check_output([made], text=True) if run else made.read_text()


def printing(expressions: Iterable[str]) -> str:
    return "".join(f'printf("%lu\\n", (unsigned long)({one}));\n' for one in expressions)


def read_ours() -> tuple[list[Row], dict[str, int]]:
    lines = output_of(f"{OURS}int main() {{ {printing(CONSTANTS)} PrintTables(); }}",
                      ["c++", "-std=c++20", f"-I{ROOT}", "-xc++"]).splitlines()
    rows = [Row(kind, name, list(map(int, numbers)))
            for kind, name, *numbers in map(str.split, lines[len(CONSTANTS):])]
    return rows, dict(zip(CONSTANTS, map(int, lines)))


class Driver:
    def __init__(self, checkout: Path) -> None:
        self.checkout = checkout
        self.version = re.findall(r"NVIDIA_VERSION = (\S+)", self.read("version.mk"))[0]
        self.branch = int(self.version.partition(".")[0])
        self.compiler = ["c++", "-xc++", *(f"-I{checkout / folder}" for folder in FOLDERS)]
        headers = [name for name in HEADERS
                   if any((checkout / folder / name).exists() for folder in FOLDERS)]
        for pattern in ("ctrl/**/*.h", "class/cl????.h", "alloc/*.h"):
            headers += sorted(map(str, (checkout / SDK).glob(pattern)))
        self.includes = "".join(f"#include <{name}>\n"
                                for name in ("stddef.h", "stdio.h", *headers))
        self.source = output_of(self.includes, [*self.compiler, "-E"], run=False)
        macros = re.findall(r"^#define (\w+) \S", output_of(
            self.includes, [*self.compiler, "-E", "-dM"], run=False), re.MULTILINE)
        self.macros = {LEFT_OUT.sub("", macro): macro for macro in macros}  # by the tables' names

    def read(self, name: str) -> str:
        return (self.checkout / name).read_text()

    def has(self, struct: str, field: str = "") -> bool:
        body = re.search(rf"struct {struct}\b.*?\}} *{struct};", self.source, re.DOTALL)
        return body is not None and field in body[0]

    def values(self, expressions: Iterable[str]) -> list[int]:
        source = f"{self.includes}int main() {{ {printing(expressions)} }}"
        return list(map(int, output_of(source, self.compiler).split()))


def check_escapes(driver: Driver, rows: list[Row]) -> Iterator[str]:
    served = set(re.findall(r"(?:case|==) NV_ESC_(\w+)", "".join(map(driver.read, DISPATCHERS))))
    for name in sorted(served - set(ARGUMENTS)):
        yield f"the escape {name} is new; give it a row, and name its argument in this script"
    names, expressions = [], []
    for name in sorted(served & set(ARGUMENTS)):
        for struct, *fields in map(str.split, ARGUMENTS[name]):
            names.append(name)
            expressions += [f"NV_ESC_{name}", f"sizeof({struct})",
                            *([f"offsetof({struct}, {field})" for field in fields] or ["0", "0"])]
    values = driver.values(expressions)
    for index, name in enumerate(names):
        number, size, subcommand, status = numbers = values[4 * index:4 * index + 4]
        if Row("escape", name, numbers) not in rows:
            yield (f"no row has the escape {name} as {number:#x}, of {size} bytes, with its "
                   f"subcommand at {subcommand} and its status at {status}")


def check_numbers(driver: Driver, rows: list[Row], absent: list[str]) -> Iterator[str]:
    """Adds to `absent` the rows that the headers lack, as NVIDIA does not publish every one."""
    rows = [row for row in rows if row.kind not in ("escape", "field", "limit")]
    names = {row.name for row in rows}
    macros = {name: driver.macros[name] for name in names if name in driver.macros}
    theirs = dict(zip(macros, driver.values(macros.values())))
    applying = [row for row in rows if row.numbers[1] <= driver.branch < row.numbers[2]]
    for kind, name, (number, _, _) in applying:
        if name not in theirs:
            absent.append(name)
        elif theirs[name] != number:
            yield f"the {kind} {name} is {theirs[name]:#x}, and not {number:#x}"
    for name in sorted(set(theirs) - {row.name for row in applying}):
        yield f"the driver has {name} as {theirs[name]:#x}, but no row of that name applies to it"


def check_fields(driver: Driver, rows: list[Row]) -> Iterator[str]:
    names, expressions = [], []
    for prefix, control, field, *list_of in FIELDS:
        struct = f"{prefix}_CTRL_{control}_PARAMS"
        if driver.has(struct, field):
            names.append(f"{prefix}_{control}")
            expressions += [driver.macros[names[-1]], f"offsetof({struct}, {field})",
                            *([f"offsetof({struct}, {list_of[0]})", f"sizeof({list_of[1]})"]
                              if list_of else ["0", "0"])]
    values = driver.values(expressions)
    for index, name in enumerate(names):
        if Row("field", "-", numbers := values[4 * index:4 * index + 4]) not in rows:
            yield f"strict_table.h lacks {name}'s field, whose row is {numbers}"
    followed = re.findall(r"(?:case|\{) (NV\w+?)_CTRL(?:_CMD)?(_\w+)[:,]",
                          "".join(map(driver.read, POINTER_FOLLOWERS)))
    allowed = {row.name for row in rows if row.kind == "control"}
    for name in sorted({"".join(parts) for parts in followed} & allowed - set(names)):
        yield f"the driver follows a pointer in {name}; add it to strict_table.h and to this script"


def check_class_sizes(driver: Driver, rows: list[Row]) -> Iterator[str]:
    limit, _ = next(row.numbers for row in rows if row.kind == "limit")
    allowed = {row.name for row in rows if row.kind == "class"}
    entries = re.findall(r"External Class +\*/ (\w+),.*?Alloc Param Info +\*/ RS_\w+\(?(\w*)",
                         driver.read(CLASSES), re.DOTALL)
    structs = {name: struct for name, struct in entries
               if name in allowed and struct and re.search(rf"\b{struct};", driver.source)}
    for name, size in zip(structs, driver.values(f"sizeof({one})" for one in structs.values())):
        if size > limit:
            yield f"{name}'s parameters have {size} bytes; raise kMostClassParameterBytes"


def check_control_sizes(driver: Driver, rows: list[Row]) -> Iterator[str]:
    _, limit = next(row.numbers for row in rows if row.kind == "limit")
    defined = set(re.findall(r"(\w+_PARAMS);", driver.source))
    structs = sorted(defined & {row.name.replace("_", "_CTRL_", 1) + "_PARAMS"
                                for row in rows if row.kind == "control"})
    for struct, size in zip(structs, driver.values(f"sizeof({one})" for one in structs)):
        if size > limit:
            yield f"{struct} has {size} bytes, and gpu.strict copies {limit} at most"


def check_constants(driver: Driver, ours: dict[str, int]) -> Iterator[str]:
    for name, value in zip(CONSTANTS, driver.values(CONSTANTS.values())):
        if ours[name] != value:
            yield f"{name} is {ours[name]}, but {CONSTANTS[name]} is {value}"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkouts", nargs="+", type=Path, metavar="CHECKOUT")
    parser.add_argument("--absent", action="store_true", help="name the rows that headers lack")
    args = parser.parse_args()
    for checkout in args.checkouts:
        if not (checkout / "version.mk").exists():
            parser.error(f"{checkout} has no version.mk; name the top folder of a checkout")
    rows, constants = read_ours()
    differences = 0
    for checkout in args.checkouts:
        driver = Driver(checkout.resolve())
        absent: list[str] = []
        found = [*check_escapes(driver, rows), *check_numbers(driver, rows, absent),
                 *check_fields(driver, rows), *check_class_sizes(driver, rows),
                 *check_control_sizes(driver, rows), *check_constants(driver, constants)]
        differences += len(found)
        print(f"{driver.version}: {len(found)} differ, and its headers lack {len(absent)} rows",
              *found, *(absent if args.absent else []), sep="\n  ", flush=True)
    return 1 if differences else 0


if __name__ == "__main__":
    sys.exit(main())
