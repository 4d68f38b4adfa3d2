"""Which sample stands at each global position, `step × batch_size + slot`.

Each epoch lays the shards end to end in a fresh order and cuts that line into lanes. A lane fills a fixed block of
every batch, so a node needs only its own lanes' shards, and it shuffles within one window of shards at a time. One
lane with an unbounded window is a full shuffle.
"""

from typing import NamedTuple

import numpy as np

from mae.data.hashing import Integers, Purpose, hashed, permute


class _Layout(NamedTuple):
    """One epoch's line of samples."""

    shards: Integers  # the shards in this epoch's order
    shard_starts: Integers  # [shards + 1] places on the line
    lane_starts: Integers  # [lanes + 1]
    window_starts: Integers  # [windows + 1]


class Order:
    def __init__(self, counts: Integers, batch_size: int, seed: int, lanes: int = 1, window: int = 0) -> None:
        self.counts, self.total = counts, int(counts.sum())
        self.batch_size, self.seed = batch_size, seed
        self.blocks = np.arange(lanes + 1) * batch_size // lanes  # each lane's first slot
        self.window = window or len(counts)
        self._layouts: dict[int, _Layout] = {}

    def samples(self, positions: Integers) -> tuple[Integers, Integers]:
        """The shard, and the row within it, of the sample at each position."""
        epochs = positions // self.total
        shards, rows = np.empty_like(positions), np.empty_like(positions)
        for epoch in np.unique(epochs).tolist():
            layout, here = self._layout(epoch), epochs == epoch
            _, places, windows = self._locate(positions[here], epoch)
            start, stop = layout.window_starts[windows], layout.window_starts[windows + 1]
            places = start + permute(places - start, stop - start, hashed(self.seed, Purpose.SAMPLES, epoch, windows))
            turns = _span_of(places, layout.shard_starts)
            shards[here], rows[here] = layout.shards[turns], places - layout.shard_starts[turns]
        return shards, rows

    def upcoming(self, positions: Integers) -> list[int]:
        """The shards of the windows that hold `positions`, then of the windows that follow in their lanes."""
        epoch = int(positions[-1]) // self.total
        layout = self._layout(epoch)
        lanes, _, windows = self._locate(positions[positions // self.total == epoch], epoch)
        current, following = [], []
        for lane, window in sorted(set(zip(lanes.tolist(), windows.tolist(), strict=True))):
            current += _window_shards(layout, window)
            if layout.window_starts[window + 1] < layout.lane_starts[lane + 1]:
                following += _window_shards(layout, window + 1)
            elif (later := self._layout(epoch + 1)).lane_starts[lane] < self.total:
                following += _window_shards(later, int(_span_of(later.lane_starts[lane], later.window_starts)))
        return list(dict.fromkeys(current + following))

    def _locate(self, positions: Integers, epoch: int) -> tuple[Integers, Integers, Integers]:
        """Each position's lane, its place on the line before shuffling, and the window around that place."""
        layout = self._layout(epoch)
        lanes = _span_of(positions % self.batch_size, self.blocks)
        places = layout.lane_starts[lanes] + self._drawn(lanes, positions) - self._drawn(lanes, epoch * self.total)
        return lanes, places, _span_of(places, layout.window_starts)

    def _drawn(self, lanes: Integers, positions: Integers | int) -> Integers:
        """How many samples each lane has given before a position."""
        steps, slots = np.divmod(positions, self.batch_size)
        widths = self.blocks[lanes + 1] - self.blocks[lanes]
        return steps * widths + np.clip(slots - self.blocks[lanes], 0, widths)

    def _layout(self, epoch: int) -> _Layout:
        if epoch not in self._layouts:
            self._layouts = {near: layout for near, layout in self._layouts.items() if abs(near - epoch) == 1}
            self._layouts[epoch] = self._lay_out(epoch)
        return self._layouts[epoch]

    def _lay_out(self, epoch: int) -> _Layout:
        shards = np.flatnonzero(self.counts)
        shards = shards[hashed(self.seed, Purpose.SHARDS, epoch, shards).argsort(kind="stable")]
        shard_starts = np.cumulative_sum(self.counts[shards], include_initial=True)
        lanes = np.arange(len(self.blocks) - 1)
        lane_sizes = self._drawn(lanes, (epoch + 1) * self.total) - self._drawn(lanes, epoch * self.total)
        lane_starts = np.cumulative_sum(lane_sizes, include_initial=True)
        turns = _span_of(lane_starts, shard_starts)
        cuts = [shard_starts[turns[lane] + self.window : turns[lane + 1] + 1 : self.window] for lane in lanes]
        return _Layout(shards, shard_starts, lane_starts, np.unique(np.concatenate([lane_starts, *cuts])))


def _span_of(values: Integers, starts: Integers) -> Integers:
    return starts.searchsorted(values, side="right") - 1


def _window_shards(layout: _Layout, window: int) -> list[int]:
    first, last = _span_of(layout.window_starts[window : window + 2] - np.arange(2), layout.shard_starts)
    return layout.shards[first : last + 1].tolist()
