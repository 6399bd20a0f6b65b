"""Work for a device, recorded once into a command buffer and run any number of times."""

import struct
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import vulkan as vk
from numpy.typing import NDArray

from minillm.backends.vulkan.device import Device, Region, release_with
from minillm.backends.vulkan.hardware import translated_errors
from minillm.backends.vulkan.spirv import Kernel
from minillm.errors import BackendError

_WORK = vk.VK_PIPELINE_STAGE_COMPUTE_SHADER_BIT | vk.VK_PIPELINE_STAGE_TRANSFER_BIT
_WRITES = vk.VK_ACCESS_SHADER_WRITE_BIT | vk.VK_ACCESS_TRANSFER_WRITE_BIT
_READS = vk.VK_ACCESS_SHADER_READ_BIT | vk.VK_ACCESS_TRANSFER_READ_BIT
_NAN = 0x7FC07FFF  # as f32, and as each of two f16


class Dispatch(NamedTuple):
    kernel: Kernel
    grid: tuple[int, int, int]  # workgroups
    addresses: Sequence[Region | None]  # the kernel's push constants, in its order
    numbers: Sequence[int | float]
    group_work: int = 0  # one workgroup's multiply-adds, where they can add up to much
    first: tuple[int, int] = (0, 0)  # the workgroup at which the grid starts

    def halves(self) -> tuple["Dispatch", "Dispatch"]:
        (x, y), (across, down, deep) = self.first, self.grid
        if across > down:
            cut = across // 2
            second = self._replace(grid=(across - cut, down, deep), first=(x + cut, y))
            return self._replace(grid=(cut, down, deep)), second
        cut = down // 2
        second = self._replace(grid=(across, down - cut, deep), first=(x, y + cut))
        return self._replace(grid=(across, cut, deep)), second


class Copy(NamedTuple):
    source: Region
    target: Region


class Poison(NamedTuple):
    target: Region


Command = Dispatch | Copy | Poison


class Stage(NamedTuple):
    """Commands that may run at once. A barrier follows them."""

    kind: str  # for profiles
    commands: Sequence[Command]


def kernels_in(stages: Sequence[Stage]) -> list[Kernel]:
    """Each once, in order of first use."""
    return list(dict.fromkeys(c.kernel for stage in stages for c in stage.commands if isinstance(c, Dispatch)))


def _barrier(source: int, written: int, target: int, used: int) -> tuple[Any, ...]:
    """The arguments of vkCmdPipelineBarrier."""
    memory = vk.ffi.new("VkMemoryBarrier[]", [vk.VkMemoryBarrier(srcAccessMask=written, dstAccessMask=used)])
    return source, target, 0, 1, memory, 0, vk.ffi.NULL, 0, vk.ffi.NULL


_BETWEEN_ANY = _barrier(_WORK, _WRITES, _WORK, _READS | _WRITES)
_BEFORE_HOST = _barrier(
    _WORK, _WRITES, _WORK | vk.VK_PIPELINE_STAGE_HOST_BIT, _READS | _WRITES | vk.VK_ACCESS_HOST_READ_BIT
)
_BETWEEN_KERNELS = _barrier(
    vk.VK_PIPELINE_STAGE_COMPUTE_SHADER_BIT,
    vk.VK_ACCESS_SHADER_WRITE_BIT,
    vk.VK_PIPELINE_STAGE_COMPUTE_SHADER_BIT,
    vk.VK_ACCESS_SHADER_READ_BIT | vk.VK_ACCESS_SHADER_WRITE_BIT,
)


class Recording:
    @translated_errors()
    def __init__(self, device: Device, stages: Sequence[Stage], *, stamps: Sequence[int] = ()) -> None:
        """The device's clock is read after each number of stages in `stamps`."""
        self._stamps = stamps
        self._device = device
        self.stages = stages  # keeps their buffers alive
        device.compile(kernels_in(stages))
        family = vk.VkCommandPoolCreateInfo(queueFamilyIndex=device.info.queue_family)
        pool = vk.vkCreateCommandPool(device.handle, family, None)
        release_with(self, vk.vkDestroyCommandPool, device, pool)
        request = vk.VkCommandBufferAllocateInfo(commandPool=pool, commandBufferCount=1)
        self._commands = vk.vkAllocateCommandBuffers(device.handle, request)[0]
        self._submit_info = vk.VkSubmitInfo(pCommandBuffers=[self._commands])
        self._submission = vk.ffi.addressof(self._submit_info)

        vk.vkBeginCommandBuffer(self._commands, vk.VkCommandBufferBeginInfo())
        self._bound: Kernel | None = None
        if stamps:
            self._start_clock()
        kernels_only = [all(isinstance(command, Dispatch) for command in stage.commands) for stage in stages]
        for index, stage in enumerate(stages):
            for command in stage.commands:
                self._record(command)
            barrier = _BETWEEN_KERNELS if all(kernels_only[index : index + 2]) else _BETWEEN_ANY
            vk.lib.vkCmdPipelineBarrier(self._commands, *(barrier if index + 1 < len(stages) else _BEFORE_HOST))
            self._stamp(index + 1)
        vk.vkEndCommandBuffer(self._commands)

    def _record(self, command: Command) -> None:
        match command:
            case Dispatch():
                self._dispatch(command)
            case Copy(source, target):
                assert source.size <= target.size
                span = vk.ffi.new("VkBufferCopy*", (source.offset, target.offset, source.size))
                vk.lib.vkCmdCopyBuffer(self._commands, source.buffer.handle, target.buffer.handle, 1, span)
            case Poison(target):
                vk.lib.vkCmdFillBuffer(self._commands, target.buffer.handle, target.offset, target.size, _NAN)

    def _dispatch(self, dispatch: Dispatch) -> None:
        kernel, grid, regions, numbers, _, first = dispatch
        device, commands, most = self._device, self._commands, self._device.info.most_groups
        if kernel != self._bound:
            vk.lib.vkCmdBindPipeline(commands, vk.VK_PIPELINE_BIND_POINT_COMPUTE, device.pipelines[kernel])
            self._bound = kernel
        form = f"<2I{len(regions)}Q" + "".join(["f" if isinstance(number, float) else "I" for number in numbers])
        addresses = [0 if region is None else region.address for region in regions]
        for x in range(0, grid[0], most):
            for y in range(0, grid[1], most):
                data = struct.pack(form, first[0] + x, first[1] + y, *addresses, *numbers)
                vk.lib.vkCmdPushConstants(commands, device.layout, vk.VK_SHADER_STAGE_COMPUTE_BIT, 0, len(data), data)
                vk.lib.vkCmdDispatch(commands, min(most, grid[0] - x), min(most, grid[1] - y), grid[2])

    def _start_clock(self) -> None:
        if not self._device.info.timestamp_bits:
            raise BackendError(f"{self._device.info.name} has no timestamps, so its kernels cannot be timed")
        request = vk.VkQueryPoolCreateInfo(queryType=vk.VK_QUERY_TYPE_TIMESTAMP, queryCount=len(self._stamps))
        self._clock = vk.vkCreateQueryPool(self._device.handle, request, None)
        release_with(self, vk.vkDestroyQueryPool, self._device, self._clock)
        vk.vkCmdResetQueryPool(self._commands, self._clock, 0, len(self._stamps))
        self._stamp(0)

    def _stamp(self, stages_done: int) -> None:
        if stages_done in self._stamps:
            index = self._stamps.index(stages_done)
            vk.lib.vkCmdWriteTimestamp(self._commands, vk.VK_PIPELINE_STAGE_BOTTOM_OF_PIPE_BIT, self._clock, index)

    def run(self) -> None:
        self._device.submit(self._submission)

    @translated_errors()
    def seconds(self) -> NDArray[np.float64]:
        """From each stamp to the next, in the last run."""
        ticks = np.empty(len(self._stamps), np.uint64)
        flags = vk.VK_QUERY_RESULT_64_BIT | vk.VK_QUERY_RESULT_WAIT_BIT
        device, data = self._device, vk.ffi.from_buffer(ticks)
        vk.vkGetQueryPoolResults(device.handle, self._clock, 0, len(ticks), ticks.nbytes, data, 8, flags)
        return (np.diff(ticks) & np.uint64(2**device.info.timestamp_bits - 1)) * device.tick_seconds


def run_once(device: Device, *stages: Sequence[Command]) -> None:
    Recording(device, [Stage("", commands) for commands in stages]).run()


def upload(device: Device, array: NDArray, target: Region) -> Region:
    data = np.ascontiguousarray(array).reshape(-1).view(np.uint8)
    with device.lock:
        host = device.staging[0]
        for start in range(0, len(data), host.size):
            piece = data[start : start + host.size]
            host.mapped[: len(piece)] = piece
            run_once(device, [Copy(host.part(0, len(piece)), target.part(start))])
    return target


def download(device: Device, source: Region) -> NDArray[np.uint8]:
    data = np.empty(source.size, np.uint8)
    with device.lock:
        host = device.staging[0]
        for start in range(0, len(data), host.size):
            piece = data[start : start + host.size]
            run_once(device, [Copy(source.part(start, len(piece)), host)])
            piece[:] = host.mapped[: len(piece)]
    return data
