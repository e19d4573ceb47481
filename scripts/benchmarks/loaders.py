"""How fast micro-batches come, with no engine."""

import gc
import statistics
import tempfile
from collections import deque
from collections.abc import Iterator
from typing import Any

import local_ranks
import numpy as np
import psutil
import torch
from torch.utils.data import DataLoader

import ds_pipeline_data as dpd
from ds_pipeline_data.corpus import TokenFile, TokenFileWriter, TokenRows
from ds_pipeline_data.feed.step.metadata import StepMetadata
from ds_pipeline_data.feed.step.planner import StepLimits

from .measure import Times, has, interleaved, ours, report, taking
from .workloads import Cheap, Images

SIZE, PER_STEP = 4, 16


def plain(dataset: Any, workers: int, size: int = SIZE, kind: Any = DataLoader) -> Iterator[Any]:
    from deepspeed.utils import RepeatingLoader

    return RepeatingLoader(kind(dataset, size, shuffle=True, num_workers=workers, persistent_workers=workers > 0))


def grain_batches(dataset: Any, workers: int, collate: Any) -> Any:
    import grain
    from absl import flags

    flags.FLAGS.mark_as_parsed()
    batched = grain.MapDataset.source(dataset).shuffle(seed=0).repeat().batch(SIZE, batch_fn=collate)
    # Its read threads only slow it down on data that is in memory.
    batches = batched.to_iter_dataset(grain.ReadOptions(num_threads=0, prefetch_buffer_size=0))
    if workers:
        batches = batches.mp_prefetch(grain.multiprocessing.MultiprocessingOptions(workers, per_worker_buffer_size=8))
    return iter(batches)


def peers(dataset: Any, workers: int, for_grain: Any, grain_collate: Any) -> dict[str, Iterator[Any]]:
    found = {"plain": plain(dataset, workers)}
    if has("torchdata"):
        from torchdata.stateful_dataloader import StatefulDataLoader

        def stateful(*arguments: Any, **options: Any) -> Any:
            return StatefulDataLoader(*arguments, **options, snapshot_every_n_steps=PER_STEP)

        found["torchdata"] = plain(dataset, workers, kind=stateful)
    if has("grain"):
        found["Grain"] = grain_batches(for_grain, workers, grain_collate)
    return found


def rates(label: str, contenders: dict[str, Iterator[Any]], against: str, count: int, rounds: int) -> Times:
    times = interleaved({name: taking(batches, count) for name, batches in contenders.items()}, rounds)
    for name, taken in times.items():
        report(
            f"{label}: {name} / {against}, rate",
            times[against],
            taken,
            f"{statistics.median(taken) / count * 1e6:.1f} µs",
        )
    contenders.clear()
    gc.collect()
    return times


class _Windows:
    """The least that a map-style dataset over a token file can do."""

    def __init__(self, rows: Any, as_tensors: bool) -> None:
        self.rows, self.as_tensors = rows, as_tensors

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, row: int) -> Any:
        return torch.from_numpy(self.rows[row].astype(np.int64)) if self.as_tensors else self.rows[row]


def _stack_as_int64(rows: Any) -> Any:
    return torch.from_numpy(np.array(rows, np.int64))


def token_files(quick: bool) -> None:
    generator = np.random.default_rng(0)
    with tempfile.TemporaryDirectory() as folder:
        with TokenFileWriter(f"{folder}/tokens", 50_000) as writer:
            for _ in range(2 if quick else 128):
                writer.add(generator.integers(50_000, size=2**20))
        rows = TokenFile(f"{folder}/tokens").tokens.reshape(-1, 2048)

        def gather() -> Iterator[Any]:
            while True:
                for batch in generator.permutation(len(rows)).reshape(-1, SIZE):
                    yield torch.from_numpy(rows[batch].astype(np.int64))

        contenders = {
            "gather": gather(),
            "ours": ours(TokenRows(f"{folder}/tokens", 2048), SIZE, PER_STEP, inputs="input_ids", labels="input_ids"),
            **peers(_Windows(rows, True), 0, _Windows(rows, False), _stack_as_int64),
        }
        rates("4x2048 tokens", contenders, "gather", 64 if quick else 4096, 3 if quick else 30)


class _AsArrays(Cheap):
    """Grain sends numpy arrays between processes faster than tensors."""

    def __init__(self) -> None:
        super().__init__()
        self.x, self.y = self.x.numpy(), self.y.numpy()


def cheap_dataset(quick: bool) -> None:
    dataset = Cheap()
    for workers in (0,) if quick else (0, 2):
        loader = DataLoader(dataset, SIZE, shuffle=True, num_workers=workers)
        contenders = {"ours": ours(loader, SIZE, PER_STEP), **peers(dataset, workers, _AsArrays(), None)}
        rates(f"cheap dataset, {workers} workers", contenders, "plain", 64 if quick else 1024, 3 if quick else 15)


IMAGES, IMAGE_STEP = 16, 4


def _as_in_training(workers: int) -> Iterator[Any]:
    """A Rehearsal hands out whole steps, and so holds one more than the engine's reader does."""
    loader = DataLoader(Images(), IMAGES, shuffle=True, num_workers=workers)
    rehearsal = dpd.Rehearsal(loader, IMAGES, IMAGE_STEP)
    while True:
        pairs = deque(rehearsal._planner.plan(StepLimits(), StepMetadata()).pairs)
        while pairs:
            rehearsal._planner.hand_over()
            yield pairs.popleft()
        rehearsal._counters.global_steps += 1


def _image_batches(name: str, workers: int) -> Iterator[Any]:
    return plain(Images(), workers, IMAGES) if name == "plain" else _as_in_training(workers)


def _image_memory(name: str, workers: int, count: int) -> int:
    """Return the peak memory of the reader and its workers, for a consumer that touches a batch and drops it."""
    me, peak, batches = psutil.Process(), 0, _image_batches(name, workers)
    for _ in range(count):
        next(batches)[0].sum()
        peak = max(peak, sum(process.memory_full_info().pss for process in (me, *me.children())))
    return peak


def images(quick: bool) -> None:
    for workers in (0, 2):
        contenders = {name: _image_batches(name, workers) for name in ("ours", "plain")}
        rates(f"16x3x224x224 images, {workers} workers", contenders, "plain", 4 if quick else 48, 3 if quick else 15)
        peaks = {
            name: local_ranks.run(1, _image_memory, name, workers, 4 if quick else 40)[0] for name in ("ours", "plain")
        }
        step = IMAGES * IMAGE_STEP * 3 * 224 * 224 * 4
        print(
            f"  memory above the plain loader's: {(peaks['ours'] - peaks['plain']) / step:.2f} steps of "
            f"{step / 1e6:.0f} MB"
        )
