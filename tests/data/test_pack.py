import io

import numpy as np
import pytest
import webdataset
from PIL import Image

from mae.data.pack import pack
from mae.errors import UserError
from tests.support import encoded, picture, write_folder


def samples(folder):
    return list(webdataset.WebDataset([str(path) for path in sorted(folder.glob("*.tar"))], shardshuffle=False))


def test_bytes_and_classes_are_kept_and_order_is_shuffled(tmp_path):
    for name in ("cats", "dogs"):
        write_folder(tmp_path / "in" / name, 20)
    assert pack(str(tmp_path / "in"), tmp_path / "out").samples == 40
    packed, classes = samples(tmp_path / "out"), (tmp_path / "out/classes.txt").read_text().split()
    for sample in packed:
        assert sample["png"] == (tmp_path / "in" / f"{sample['__key__']}.png").read_bytes()
        assert sample["__key__"].startswith(classes[int(sample["cls"])])
    assert np.count_nonzero(np.diff([int(sample["cls"]) for sample in packed])) > 10


def test_awkward_names_stay_separate_and_broken_files_are_reported(tmp_path):
    (tmp_path / "in").mkdir()
    whole = encoded(picture(0, (99, 99)), "JPEG")
    for name in ("a.v2.jpg", "a.v3.jpg", "B.JPEG", "B.jpg", "__x__.jpg", "é " * 60 + ".jpg"):
        (tmp_path / "in" / name).write_bytes(whole)
    (tmp_path / "in/half.jpg").write_bytes(whole[:-200])
    packed = pack(str(tmp_path / "in"), tmp_path / "out")
    assert len(samples(tmp_path / "out")) == packed.samples == 6
    assert len(packed.left_out) == 1 and "half.jpg" in packed.left_out[0]


def test_max_side_shrinks_only_large_photographs(tmp_path):
    write_folder(tmp_path / "in", 1)
    (tmp_path / "in/large.png").write_bytes(encoded(picture(1, (200, 100))))
    pack(str(tmp_path / "in"), tmp_path / "out", max_side=50)
    by_key = {sample["__key__"]: sample for sample in samples(tmp_path / "out")}
    assert Image.open(io.BytesIO(by_key["large"]["jpg"])).size == (25, 50)
    assert by_key["0"]["png"] == encoded(picture(0))


def test_existing_output_is_not_overwritten(tmp_path):
    with pytest.raises(UserError, match="not an empty folder"):
        pack(str(write_folder(tmp_path / "in", 1)), write_folder(tmp_path / "out", 1))
