"""Read an offline W&B run back from its files: a LevelDB log of protobuf records, after a 7-byte header."""

import json
import struct

from wandb.proto.wandb_internal_pb2 import Record

BLOCK, HEADER = 32768, 7
FULL, LAST = 1, 4


def records(path):
    data, position, pending = path.read_bytes(), HEADER, b""
    while position + HEADER <= len(data):
        if (room := BLOCK - position % BLOCK) < HEADER:
            position += room
            continue
        _, length, kind = struct.unpack_from("<IHB", data, position)
        pending += data[position + HEADER : position + HEADER + length]
        position += HEADER + length
        if position <= len(data) and kind in (FULL, LAST):
            yield Record.FromString(pending)
            pending = b""


def segments(run_folder):
    return sorted(run_folder.glob("wandb/offline-run-*/*.wandb"))


def all_records(run_folder, kind):
    return [getattr(record, kind) for path in segments(run_folder) for record in records(path) if record.HasField(kind)]


def history(run_folder):
    return [
        {item.key or ".".join(item.nested_key): json.loads(item.value_json) for item in row.item}
        for row in all_records(run_folder, "history")
    ]
