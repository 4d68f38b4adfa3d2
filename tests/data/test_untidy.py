import io
import json
import pickle
import struct
import tarfile
import zlib

import imagecodecs
import numpy as np
import pytest
import tifffile
import torch
import webdataset
from PIL import Image

from mae.config.schema import DataConfig
from mae.data.cifar import pack_labelled
from mae.data.labels import read_labels
from mae.data.pack import pack
from mae.errors import UserError
from mae.recipes.inspection import inspect, summary
from tests.support import encoded, loader, numbers_in, picture, prepared, tiny_config, views, write_folder, write_shards


def labels_of(source, **settings):
    dataset = prepared(source)[0].train
    classes, codes = read_labels(dataset.store, DataConfig(**settings))
    keys = map(dataset.key, *dataset.locate(np.arange(len(dataset))))
    return {key: [*classes, None][code] for key, code in zip(keys, codes, strict=True)}


def test_each_odd_file_gives_its_tidy_twins_tensor_in_a_folder_and_packed(tmp_path):
    colour, folder = picture(1), tmp_path / "in"
    grey, palette = colour[..., 0], Image.fromarray(colour).quantize(16)
    turned = Image.Exif()
    turned[274] = 6

    def saved(image, kind, **options):
        image.save(file := io.BytesIO(), kind, **options)
        return file.getvalue()

    twins = {
        "a.v2.PNG": (encoded(colour), colour),
        "a.v3.jpg": (encoded(colour), colour),
        "nested deep/写真 é.BMP": (encoded(colour, "BMP"), colour),
        "lossless.webp": (encoded(colour, "WEBP", lossless=True), colour),
        "alpha.png": (encoded(np.dstack([colour, grey])), colour),
        "cmyk.tiff": (saved(Image.fromarray(colour).convert("CMYK"), "TIFF"), colour),
        "turned.png": (encoded(np.rot90(colour), exif=turned), colour),
        "turned-too.tif": (encoded(np.rot90(colour), "TIFF", exif=turned), colour),
        "deep.png": (imagecodecs.png_encode(colour.astype("uint16") * 257), colour),
        "grey.png": (encoded(grey), np.dstack([grey] * 3)),
        "deep-grey.png": (encoded(grey.astype("uint16") * 257), np.dstack([grey] * 3)),
        "palette.gif": (saved(palette, "GIF"), np.array(palette.convert("RGB"))),
    }
    clutter = ["._a.png", ".DS_Store", "Thumbs.db", "__MACOSX/a.png", ".ipynb_checkpoints/a.png", "notes.txt"]
    for name, data in [*((name, data) for name, (data, _) in twins.items()), *((name, b"x") for name in clutter)]:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(data)
    (folder / "loop").symlink_to(folder)
    (tmp_path / "tidy").mkdir()
    for number, (_, pixels) in enumerate(twins.values()):
        (tmp_path / f"tidy/{number}.png").write_bytes(encoded(pixels))

    tidy = views(tmp_path / "tidy")
    expected = {name: tidy[f"{number}.png"] for number, name in enumerate(twins)}
    torch.testing.assert_close(views(folder), expected, rtol=0, atol=0)
    pack(str(folder), tmp_path / "out")
    expected = {name.rpartition(".")[0].replace(".", "%2E"): view for name, view in expected.items()}
    torch.testing.assert_close(views(tmp_path / "out"), expected, rtol=0, atol=0)


def test_inspect_counts_and_names_each_unreadable_file(tmp_path):
    folder = write_folder(tmp_path / "in/cats", 5).parent
    write_folder(folder / "dogs", 2)
    huge = bytearray(encoded(picture(0)))
    huge[16:24] = struct.pack(">II", 13_000, 13_000)
    huge[29:33] = struct.pack(">I", zlib.crc32(huge[12:29]))
    np.save(folder / "pickled.npy", np.array([[print]]), allow_pickle=True)
    jpeg = encoded(picture(0, (99, 99)), "JPEG")
    for name, data in {"huge.png": huge, "half.jpg": jpeg[:-300], "page.jpg": b"<html>", "empty.png": b""}.items():
        (folder / name).write_bytes(data)
    (folder / "gone.jpg").symlink_to("nowhere")

    facts = inspect(str(folder), tiny_config("data.max_unreadable=0.5"), tmp_path / "sheet.png")
    reasons = {entry["name"].rpartition("/")[2]: entry["reason"] for entry in facts["unreadable"]}
    expected = {"huge.png": "limit", "half.jpg": "truncated", "page.jpg": "not an image", "empty.png": "empty"}
    expected |= {"pickled.npy": "type object", "gone.jpg": "empty"}
    assert reasons.keys() == expected.keys() and all(expected[name] in reasons[name] for name in reasons)
    assert (facts["samples"], facts["sizes"], facts["classes"]) == (13, {"20x24": 7}, {"cats": 5, "dogs": 2})
    assert (facts["min"][2], facts["max"][2], facts["nodata"]) == (0, 4, 0)
    assert "from 2 (dogs) to 5 (cats)" in summary(json.loads(json.dumps(facts)))
    assert Image.open(tmp_path / "sheet.png").width > 600
    assert "data.max_unreadable" in inspect(str(folder), tiny_config())["refusal"]


@pytest.mark.parametrize(
    "text",
    [
        "file,label\n0.png,cat\n1.png,Zürich\n2.png,cat\n",
        "\ufeffMy pets\r\n\r\nClass;Image;Age\r\ncat;C:\\pets\\0.png;1,5\r\n Zürich ; 1.png;2\r\n;;\r\ncat;2.png;0\r\n",
        '0\tcat\n1\t"Zürich"\n2\tcat\n3\t\n',
        ",file_name,label\n0,images/2.png,cat\n1,images/1.png,Zürich\n2,images/0.png,cat\n",
    ],
)
def test_csv_as_people_save_it(text, tmp_path):
    (write_folder(tmp_path, 4) / "labels.csv").write_bytes(text.encode())
    assert labels_of(tmp_path) == {"0.png": "cat", "1.png": "Zürich", "2.png": "cat", "3.png": None}


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"file,kind,age\n0.png,cat,x\n", "data.label_field"),
        (b"0.png,cat\n0.png,dog\n", "row 2: 0.png is both cat and dog"),
        (b"other.png,cat\n", "No column"),
        ("0.png,Zürich\n".encode("cp1252"), "UTF-8"),
    ],
)
def test_ambiguous_csv_is_refused(content, message, tmp_path):
    (write_folder(tmp_path, 2) / "labels.csv").write_bytes(content)
    with pytest.raises(UserError, match=message):
        labels_of(tmp_path)


def test_other_tools_shards_and_their_labels(tmp_path):
    samples = [
        {"__key__": "timm", "JPEG": encoded(picture(0), "JPEG"), "cls": 10, "json": {"label": 10, "kind": "a"}},
        {"__key__": "hub/one", "image.webp": encoded(picture(1), "WEBP"), "json": {"label": 2, "kind": "b"}},
        {"__key__": "extras", "a.mask.png": b"x", "npy": b"x", "png": encoded(picture(2)), "pyd": pickle.dumps(print)},
        {"__key__": "text-only", "txt": "no image"},
    ]
    with webdataset.TarWriter(str(tmp_path / "a.tar")) as tar:
        for sample in samples:
            tar.write(sample)
    assert labels_of(tmp_path) == {"timm": "10", "hub/one": "2", "extras": None}
    assert labels_of(tmp_path, label_field="kind") == {"timm": "a", "hub/one": "b", "extras": None}
    assert views(tmp_path)["extras"]["images"][2, 0, 0] == 2


def test_member_names_are_never_paths(tmp_path):
    data = encoded(picture(0))
    with tarfile.open(tmp_path / "a.tgz", "w:gz") as tar:
        member = tarfile.TarInfo(f"{tmp_path}/escaped.png")
        member.size = len(data)
        tar.addfile(member, io.BytesIO(data))
        link = tarfile.TarInfo("link.png")
        link.type, link.linkname = tarfile.SYMTYPE, str(tmp_path / "a.tgz")
        tar.addfile(link)
    assert len(views(tmp_path / "a.tgz")) == 1 and not (tmp_path / "escaped.png").exists()


def test_labelled_images_in_memory_become_labelled_shards(tmp_path):
    pack_labelled([(Image.fromarray(picture(n)), n % 2) for n in range(3)], ["pear", "apple"], tmp_path)
    assert labels_of(tmp_path) == {"pear/0": "pear", "apple/1": "apple", "pear/2": "pear"}


def test_index_column_is_not_taken_for_numbered_files(tmp_path):
    (write_folder(tmp_path, 3) / "labels.csv").write_text(",file,label\n0,2.png,two\n1,0.png,zero\n2,1.png,one\n")
    assert labels_of(tmp_path) == {"0.png": "zero", "1.png": "one", "2.png": "two"}


def test_rows_for_another_folder_label_nothing_here(tmp_path):
    write_folder(tmp_path / "train", 2), write_folder(tmp_path / "test", 2)
    (tmp_path / "labels.csv").write_text("file,label\ntrain/0.png,a\ntrain/1.png,b\ntest/1.png,c\n")
    assert labels_of(tmp_path / "test") == {"0.png": None, "1.png": "c"}


def test_each_folder_of_shards_has_its_own_class_names(tmp_path):
    for part, names in enumerate([["cat", "dog"], ["dog", "fox"]]):
        pack_labelled([(Image.fromarray(picture(n)), n) for n in range(2)], names, tmp_path / str(part))
    assert all(key.startswith(label) for key, label in labels_of(tmp_path).items())


def test_dotted_names_and_adjacent_repeats_in_a_plain_tar_lose_no_sample(tmp_path):
    with tarfile.open(tmp_path / "a.tar", "w") as tar:
        for number, name in enumerate(["a.v2.png", "a.v3.png", "B.PNG", "k.png", "k.png"]):
            member = tarfile.TarInfo(name)
            member.size = len(data := encoded(picture(number)))
            tar.addfile(member, io.BytesIO(data))
    assert set(numbers_in(loader(tmp_path).build(0))) == set(range(5))


@pytest.mark.parametrize("orientation", range(1, 9))
def test_16_bit_colour_photographs_are_photographs_and_upright(orientation, tmp_path):
    (exif := Image.Exif())[274] = orientation
    (tmp_path / "twin.png").write_bytes(encoded(picture(0), exif=exif))
    tifffile.imwrite(tmp_path / "a.tif", picture(0).astype("uint16") * 257, extratags=[(274, 3, 1, orientation)])
    (tmp_path / "grey.pgm").write_bytes(encoded(np.full((9, 9), 9 * 257, "uint16"), "PPM"))
    found = views(tmp_path, "data.dtype=uint8")
    torch.testing.assert_close(found["a.tif"], found["twin.png"])
    assert found["grey.pgm"]["images"].unique().tolist() == [9]


def test_wildcards_pass_over_clutter_and_other_spellings_do_not_leak(tmp_path):
    write_folder(tmp_path / "all", 3), write_folder(tmp_path / "all/@eaDir", 1), write_folder(tmp_path / "all/v", 2)
    (tmp_path / "link").symlink_to(tmp_path / "all/v")
    assert len(prepared(f"{tmp_path}/all/**/*.png", f"data.val={tmp_path}/link")[0].train) == 3


def test_a_sorted_shard_is_held_out_from_all_over(tmp_path):
    held_out = prepared(write_shards(tmp_path, [200]))[0].val
    numbers = sorted(int(held_out.key(0, row)) for row in range(10))
    assert max(np.diff([0, *numbers, 200])) < 50
