"""Write every sample's features to an .npz file, in constant memory."""

import json
import shutil
import tempfile
import zipfile
from pathlib import Path
from typing import IO

import numpy as np
from numpy.lib import format as npy

from mae.console import with_progress
from mae.errors import require
from mae.evaluation.held_out import HeldOut
from mae.files import replacing
from mae.models.backbone import Backbone


def write_embeddings(model: Backbone, samples: HeldOut, out: Path) -> int:
    """Returns how many. An array's header needs its size, so both arrays pass through scratch files."""
    dataset, split, count, longest = samples.loader.dataset, samples.loader.split, 0, 1
    with (
        replacing(out) as scratch,
        tempfile.TemporaryFile(dir=out.parent) as features,
        tempfile.TemporaryFile("w+", dir=out.parent) as keys,
    ):
        for number, batch in enumerate(with_progress(samples.batches(), "Embedding", split.accumulation)):
            is_kept = batch.weights.cpu().numpy() > 0
            values = model.features(batch.inputs["images"], batch.inputs.get("valid")).float().cpu().numpy()[is_kept]
            require(np.isfinite(values).all(), "Some features are not finite. Check the weights and data.std.")
            features.write(values.tobytes())
            for key in map(dataset.key, *dataset.locate(split.micro_slots(number)[0][is_kept])):
                print(json.dumps(key), file=keys)
                count, longest = count + 1, max(longest, len(key))
        features.seek(0)
        keys.seek(0)
        with zipfile.ZipFile(scratch, "w") as archive:
            with _array(archive, "features", "<f4", (count, model.encoder.blocks.width)) as member:
                shutil.copyfileobj(features, member)
            with _array(archive, "keys", f"<U{longest}", (count,)) as member:
                member.writelines(np.array(json.loads(line), f"<U{longest}").tobytes() for line in keys)
    return count


def _array(archive: zipfile.ZipFile, name: str, dtype: str, shape: tuple[int, ...]) -> IO[bytes]:
    member = archive.open(zipfile.ZipInfo(f"{name}.npy"), "w", force_zip64=True)  # undated, so a rerun is identical
    npy.write_array_header_1_0(member, {"descr": dtype, "fortran_order": False, "shape": shape})
    return member
