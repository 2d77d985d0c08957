"""The size of each step's batch: constant, or ramped up as samples are consumed."""

from __future__ import annotations

import warnings
from collections.abc import Iterator, Mapping
from itertools import count, islice
from typing import Any

import torch
from torch.utils.data import DataLoader, IterableDataset, Sampler

from pipehelper._numbers import whole_number


class BatchSize:
    """What the calculators share. The size depends on the samples consumed and on nothing else.

    Attributes:
        final_batch_size: The global batch size once any ramp-up is over.
        micro_batch_size: The rows of one chunk.
        data_parallel_size: The number of replicas that share a global batch.
        consumed_samples: The samples trained on so far, by all replicas together.
    """

    def __init__(self, global_batch_size: int, micro_batch_size: int, data_parallel_size: int = 1) -> None:
        self.final_batch_size = whole_number("global_batch_size", global_batch_size, least=1)
        self.micro_batch_size = whole_number("micro_batch_size", micro_batch_size, least=1)
        self.data_parallel_size = whole_number("data_parallel_size", data_parallel_size, least=1)
        self.consumed_samples = 0
        self._check_divisible(self.final_batch_size)

    @property
    def global_batch_size(self) -> int:
        """The samples in the next step, over all replicas."""
        return self.size_at(self.consumed_samples)

    @property
    def num_microbatches(self) -> int:
        """The chunks that each replica runs in the next step."""
        return self.global_batch_size // (self.micro_batch_size * self.data_parallel_size)

    def size_at(self, consumed_samples: int) -> int:
        """The global batch size of the step that starts after `consumed_samples`."""
        return self.final_batch_size

    def step(self) -> None:
        """Count the current batch as consumed. Call it once for each batch trained on."""
        self.update(self.consumed_samples + self.global_batch_size)

    def update(self, consumed_samples: int, consistency_check: bool = True) -> None:
        """Set the running total of samples. A refusal changes nothing.

        Args:
            consumed_samples: The samples trained on so far, by all replicas together.
            consistency_check: Whether to refuse a size that is not a whole number of chunks on each replica.
        """
        consumed = whole_number("consumed_samples", consumed_samples, least=0)
        if consistency_check:
            self._check_divisible(self.size_at(consumed))
        self.consumed_samples = consumed

    def loader(
        self, dataset: Any, *, shuffle: bool = False, seed: int = 0, rank: int = 0, **options: Any
    ) -> DataLoader[Any]:
        """A `DataLoader` whose batches have these sizes. Call `step` after each.

        One pass runs from `consumed_samples` to the end of that epoch, so a restored run goes on where it
        stopped. An epoch's last batch is filled from the next epoch: none is short and no sample is dropped.

        Args:
            dataset: A dataset with a length and indexing.
            shuffle: Whether each epoch has a random order of its own.
            seed: Fixes those orders. Give every replica the same.
            rank: This replica's number. It gets its share of each global batch.
            **options: Passed on to `DataLoader`, such as `collate_fn` and `num_workers`.
        """
        if isinstance(dataset, IterableDataset) or not hasattr(dataset, "__len__"):
            raise TypeError(
                f"loader needs a dataset with a length and indexing, not a {type(dataset).__name__}. "
                "From a stream, take global_batch_size samples for each step yourself."
            )
        if not len(dataset):
            raise ValueError("The dataset is empty.")
        if whole_number("rank", rank, least=0) >= self.data_parallel_size:
            raise ValueError(
                f"rank must be below data_parallel_size ({self.data_parallel_size}), not {rank}."
            )
        for size in self._first_sizes():  # now, rather than hours into the run
            self._check_divisible(size)
        sampler = _Batches(self, len(dataset), whole_number("seed", seed) if shuffle else None, rank)
        # Each pass draws a seed. Drawn from the default generator, it would shift a restored run's dropout.
        options.setdefault("generator", _generator(seed, rank, self.consumed_samples))
        return DataLoader(dataset, batch_sampler=sampler, **options)

    def state_dict(self) -> dict[str, int]:
        """The progress made. It does not depend on the number of replicas."""
        return {"consumed_samples": self.consumed_samples}

    def load_state_dict(self, state_dict: Mapping[str, int]) -> None:
        """Go on from what `state_dict` returned."""
        if "consumed_samples" not in state_dict:
            raise ValueError(
                f"The state of a batch size has 'consumed_samples'; this has {list(state_dict)}."
            )
        self.update(state_dict["consumed_samples"], consistency_check=False)

    def __repr__(self) -> str:
        return (
            f"<{type(self).__name__}: {self.global_batch_size} of {self.final_batch_size} samples a step, "
            f"after {self.consumed_samples}>"
        )

    def _first_sizes(self) -> range:
        """Sizes whose divisibility implies that of all the others."""
        return range(0)

    def _check_divisible(self, size: int) -> None:
        unit = self.micro_batch_size * self.data_parallel_size
        if size % unit:
            raise ValueError(
                f"The global batch size {size} is not divisible by micro_batch_size "
                f"({self.micro_batch_size}) times data_parallel_size ({self.data_parallel_size}). "
                f"Make every size a multiple of {unit}."
            )


class ConstantBatchSize(BatchSize):
    """The same global batch size at every step.

    Args:
        global_batch_size: The samples in a step, over all replicas.
        micro_batch_size: The rows of one chunk.
        data_parallel_size: The number of replicas.
    """


class RampUpBatchSize(BatchSize):
    """A global batch size that grows in equal steps, evenly spread over the first samples.

    Args:
        global_batch_size: The final size, over all replicas.
        micro_batch_size: The rows of one chunk.
        data_parallel_size: The number of replicas.
        start: The first size.
        increment: What each rise adds.
        samples: The samples after which the final size is reached.
    """

    def __init__(
        self,
        global_batch_size: int,
        micro_batch_size: int,
        data_parallel_size: int = 1,
        *,
        start: int,
        increment: int,
        samples: int,
    ) -> None:
        super().__init__(global_batch_size, micro_batch_size, data_parallel_size)
        self.start = whole_number("start", start, least=1)
        self.increment = whole_number("increment", increment, least=1)
        self.samples = whole_number("samples", samples, least=0)
        unit = self.micro_batch_size * self.data_parallel_size
        if not unit <= self.start <= self.final_batch_size:
            raise ValueError(
                f"start must lie between one chunk for each replica ({unit}) and global_batch_size "
                f"({self.final_batch_size}), not at {self.start}."
            )
        if (growth := self.final_batch_size - self.start) % self.increment:
            raise ValueError(
                f"increment ({self.increment}) must divide global_batch_size minus start ({growth})."
            )

    def size_at(self, consumed_samples: int) -> int:
        """The global batch size of the step that starts after `consumed_samples`."""
        if whole_number("consumed_samples", consumed_samples, least=0) >= self.samples:
            return self.final_batch_size
        rises = (self.final_batch_size - self.start) // self.increment
        return self.start + self.increment * (consumed_samples * rises // self.samples)

    def _first_sizes(self) -> range:
        return range(self.start, self.final_batch_size, self.increment)[:2]


class _Batches(Sampler[list[int]]):
    """One replica's indices for the rest of an epoch.

    It only reads the calculator: a DataLoader's workers fetch ahead, and what they hold is not yet consumed.
    """

    def __init__(self, sizes: BatchSize, length: int, seed: int | None, rank: int) -> None:
        self.sizes, self.length, self.seed, self.rank = sizes, length, seed, rank
        self._finished_from: int | None = None

    def __len__(self) -> int:
        return sum(1 for _ in self._sizes(self.sizes.consumed_samples))

    def __iter__(self) -> Iterator[list[int]]:
        start = self.sizes.consumed_samples
        if start == self._finished_from:
            warnings.warn(
                "this pass repeats the last one, since no sample was counted as consumed. "
                f"Call {type(self.sizes).__name__}.step() after each batch.",
                stacklevel=2,
            )
        indices = self._indices(start)
        for size in self._sizes(start):
            share = size // self.sizes.data_parallel_size
            yield list(islice(indices, size))[self.rank * share : (self.rank + 1) * share]
        self._finished_from = start

    def _sizes(self, consumed: int) -> Iterator[int]:
        end = (consumed // self.length + 1) * self.length
        while consumed < end:
            yield (size := self.sizes.size_at(consumed))
            consumed += size

    def _indices(self, consumed: int) -> Iterator[int]:
        first, skip = divmod(consumed, self.length)
        for epoch in count(first):
            if self.seed is None:
                yield from range(skip, self.length)
            else:
                order = torch.randperm(self.length, generator=_generator(self.seed, epoch), device="cpu")
                for block in order[skip:].split(65_536):
                    yield from block.tolist()
            skip = 0


def _generator(*numbers: int) -> torch.Generator:
    seed = 0
    for number in numbers:  # mixed, so that seed 1 is not seed 0 an epoch later
        seed = (seed * 1_000_003 + number) % 2**63
    return torch.Generator().manual_seed(seed)
