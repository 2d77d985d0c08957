"""The rates that a replay assumes."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Machine:
    """Rates are for each second, and times are in seconds. The defaults are about an RTX 4090's on PCIe 4.

    Attributes:
        flops: The rate of a device's matrix products and attention, whatever their shape and type.
        memory: The bytes that a device's kernels read and write.
        link: The bytes that enter a device, and as many again that leave it.
        pageable: The same for a copy whose end on the host is not pinned, unless the link is slower.
        host_memory: The bytes that a host_op reads and writes.
        host_optimizer: The bytes of weights, gradients and state that the host's fused optimizers update.
        least_kernel: The time of the smallest kernel or copy.
        launch: The host's time for what a trace leaves out of each op, copy, record and wait: the checks of
            the arguments, the allocator and the driver's call.
        host_scale: Multiplies the host's measured times, to stand for a slower or a faster processor.
        queue: How many entries of a stream may be unfinished before the next launch blocks.
    """

    flops: float = 165e12
    memory: float = 1e12
    link: float = 25e9
    pageable: float = 12e9
    host_memory: float = 50e9
    host_optimizer: float = 30e9
    least_kernel: float = 2e-6
    launch: float = 6e-6
    host_scale: float = 1.0
    queue: int = 1024

    def duration(self, entry):
        """The time of an op, a copy or a host_op. A kernel takes the longer of its arithmetic and traffic."""
        if entry.kind == "host_op":
            is_optimizers = entry.what.startswith("aten::_fused_")
            return entry.nbytes / (self.host_optimizer if is_optimizers else self.host_memory)
        if entry.crosses_a_link:
            rate = min(self.link, self.pageable) if entry.pageable else self.link
            return max(entry.nbytes / rate, self.least_kernel)
        return max(entry.flops / self.flops, entry.nbytes / self.memory, self.least_kernel)
