from pathlib import Path

import numpy as np
import pytest
import torch
import torchvision
from PIL import Image

from pyro_vbc import DataWarning, InputError, VBClassifier
from pyro_vbc.data.examples import ReadOptions
from pyro_vbc.data.images.decode import open_picture
from pyro_vbc.data.images.schema import ImageSchema
from pyro_vbc.data.readers.sources import read_for_training

QUICK = {"epochs": 2}


def test_every_mode_reads_as_a_viewer_shows_it():
    colour = Image.new("RGB", (8, 4), (200, 30, 90))
    cases = {
        "p.png": (colour.quantize(), (200, 30, 90)),
        "cmyk.JPG": (colour.convert("CMYK"), (200, 30, 90)),
        "clear.png": (Image.new("RGBA", (8, 4), (0, 0, 0, 0)), (255, 255, 255)),
        "deep.png": (Image.fromarray(np.full((4, 8), 100 * 257, np.uint16)), (100, 100, 100)),
    }
    for name, (picture, shown) in cases.items():
        picture.save(name)
        np.testing.assert_allclose(open_picture(Path(name)).convert("RGB").getpixel((1, 1)), shown, atol=3)
    exif = Image.Exif()
    exif[0x0112] = 6
    colour.save("turned.jpg", exif=exif)
    assert open_picture(Path("turned.jpg")).size == (4, 8)


def test_too_many_pixels_are_refused(monkeypatch):
    monkeypatch.setattr("pyro_vbc.data.images.decode.MAX_PIXELS", 99)
    Image.new("L", (10, 10)).save("big.png")
    with pytest.raises(InputError, match=r"big\.png has more than 99 pixels"):
        open_picture(Path("big.png"))


def test_the_commands_state_no_pixel_limit_but_our_own(monkeypatch, cli, write_folder):
    root = write_folder("photos")
    with Image.open(next(root.glob("a/*.png"))) as one:
        monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", one.width * one.height - 1)
    assert "exceeds limit" not in cli("train", "--data", root, "--epochs", 1).err


def test_litter_is_ignored_and_sizes_may_differ(write_folder):
    root = write_folder("photos")
    for name in (".ipynb_checkpoints/a.png", "__MACOSX/a/._x.jpg", "a/._x.jpg", "a/Thumbs.db", ".DS_Store"):
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text("junk")
    Image.new("L", (50, 31)).save(root / "a" / "0 wide.JPG")
    examples = read_for_training(str(root), ReadOptions())[0]
    assert len(examples) == 91 and set(examples.labels) == set("abc")
    schema = ImageSchema.fit(examples.inputs, None, 64)
    assert schema.encode(examples.inputs).take(slice(None)).shape == (91, 3, 16, 16)


@pytest.mark.parametrize("cache_bytes", [0, 1 << 30])
def test_a_truncated_image_is_named_before_training(write_folder, refused, cache_bytes, monkeypatch):
    monkeypatch.setattr("pyro_vbc.data.images.schema.CACHE_BYTES", cache_bytes)
    broken = write_folder("photos") / "b" / "040.png"
    broken.write_bytes(broken.read_bytes()[:200])
    assert "040.png is not a readable image" in refused("train", "--data", "photos")
    assert not Path("runs").exists()


def test_streaming_from_disk_trains_the_same_model(write_folder, monkeypatch):
    paths = sorted(write_folder("photos").glob("*/*"))
    y = [path.parent.name for path in paths]
    cached = VBClassifier(**QUICK).fit(paths, y).predict_proba(paths)
    monkeypatch.setattr("pyro_vbc.data.images.schema.CACHE_BYTES", 0)
    np.testing.assert_array_equal(VBClassifier(**QUICK).fit(paths, y).predict_proba(paths), cached)


def test_layouts_and_scales_give_one_result(pictures):
    x, y = pictures
    model = VBClassifier(**QUICK).fit(x, y)
    expected = model.predict_proba(x)
    first = torch.from_numpy(x).permute(0, 3, 1, 2)
    twins = [
        x / 255,
        x.astype(np.float32),
        x.astype(np.int64),
        first,
        torch.utils.data.TensorDataset(first / 255),
    ]
    for twin in [*twins, [Image.fromarray(image) for image in x]]:
        np.testing.assert_allclose(model.predict_proba(twin), expected, atol=1e-5)
    np.testing.assert_allclose(
        VBClassifier(**QUICK).fit(first / 255, y).predict_proba(x), expected, atol=1e-3
    )
    np.testing.assert_allclose(model.predict_proba(x[5:6]), expected[5:6], atol=1e-5)
    assert (model.predict(x.repeat(3, 1).repeat(2, 2)) == model.predict(x)).mean() > 0.9


def test_an_odd_image_does_not_change_its_neighbours_answers(pictures):
    x, y = pictures
    model = VBClassifier(**QUICK).fit(x / 255, y)
    expected, overshot = model.predict_proba(x[:2]), x[:3] / 255
    overshot[2, 0, 0] = 2.1
    palette = Image.fromarray(x[0]).resize((20, 20)).quantize()
    for batch in (overshot, [x[0], x[1], x[2, :10, :10]], [*map(Image.fromarray, x[:2]), palette]):
        np.testing.assert_allclose(model.predict_proba(batch)[:2], expected, atol=1e-5)
    np.testing.assert_array_equal(
        model.predict_proba([palette]), model.predict_proba([palette.convert("RGB")])
    )
    with pytest.raises(InputError, match="one colour image"):
        model.predict(x[0])


def test_parts_under_other_names_are_not_taken_for_classes(write_folder):
    for name in ("known/Training", "known/Testing", "odd/2023", "odd/2024"):
        write_folder(name, rows=slice(6))
    assert [set(part.labels) for part in read_for_training("known", ReadOptions())] == [set("abc")] * 2
    with pytest.warns(DataWarning, match="each holds the same folders"):
        read_for_training("odd", ReadOptions())


def test_bad_image_arrays_are_refused(pictures):
    x, y = pictures[0] / 255, pictures[1]
    model = VBClassifier(**QUICK).fit(*pictures)
    with pytest.raises(InputError, match="already normalised"):
        model.predict((x - 0.5) / 0.2)
    with pytest.raises(InputError, match="cannot tell which axis"):
        VBClassifier().fit(x[:, :3, :3], y)
    x[41, 2, 2] = np.nan
    for call in (lambda: model.predict(x), lambda: VBClassifier().fit(x, y)):
        with pytest.raises(InputError, match="image 41 holds NaN"):
            call()


@pytest.mark.parametrize("freeze", [True, False])
def test_a_timm_backbone_trains_and_opens_without_a_download(pictures, monkeypatch, freeze):
    timm = pytest.importorskip("timm")
    create, asked, passes = timm.create_model, [], []

    def offline(name, pretrained, **settings):
        asked.append(pretrained)
        model = create(name, pretrained=False, **settings)
        model.register_forward_hook(lambda _, inputs, __: passes.append(len(inputs[0])))
        return model

    monkeypatch.setattr(timm, "create_model", offline)
    x, y = pictures[0][:30], pictures[1][:30]
    model = VBClassifier(encoder="timm:test_resnet.r160_in1k", freeze=freeze, epochs=3).fit(x, y)
    assert (sum(passes) <= len(x) + 4) == freeze
    model.save("run")
    np.testing.assert_array_equal(VBClassifier.load("run").predict_proba(x), model.predict_proba(x))
    assert asked == [True, False]

    smooth = Image.fromarray(x[0, :4, :4]).resize((16, 16), Image.Resampling.BICUBIC)
    stem = model.module_.encoder.stem.cpu()
    ours = (stem[0] if freeze else stem)(torch.from_numpy(np.array(smooth)).permute(2, 0, 1)[None])
    settings = timm.data.resolve_data_config(timm.get_pretrained_cfg("test_resnet.r160_in1k").to_dict())
    assert (ours[0] - timm.data.create_transform(**settings)(smooth)).abs().mean() < 0.01


def test_idx_and_npz_files(pictures, write_idx):
    x, y = np.ascontiguousarray(pictures[0][..., 0]), pictures[1]
    write_idx(Path("idx"), x, y)
    np.savez("set.npz", X_train=x, y_train=y[:, None], X_test=x, y_test=y)
    for source in ("idx", "set.npz"):
        for part in read_for_training(source, ReadOptions()):
            np.testing.assert_array_equal(part.inputs, x)
            np.testing.assert_array_equal(part.labels, y)
    Path("idx/train-images-idx3-ubyte.gz").write_bytes(b"\x1f\x8b")
    np.savez("objects.npz", x=x, y=y.astype(object))
    for source, message in (("idx", "cut short"), ("objects.npz", "plain arrays")):
        with pytest.raises(InputError, match=message):
            read_for_training(source, ReadOptions())


@pytest.mark.parametrize("name", ["mnist", "fashion-mnist", "cifar10", "cifar100", "svhn", "imagenet"])
def test_named_sets_load_from_their_official_layouts(name, official):
    x, y = official(name)
    _, test = read_for_training(name, ReadOptions())
    rows = ImageSchema.fit(test.inputs, None, 64).encode(test.inputs)
    if name == "imagenet":
        assert list(test.labels) == list("aabbcc") and len(rows) == 6
    else:
        np.testing.assert_array_equal(rows.fetch(slice(None)).squeeze(), x)
        np.testing.assert_array_equal(test.labels.astype(int), y)


def test_a_failed_download_says_how_to_use_local_files(refused, monkeypatch):
    def offline(*_, **__):
        raise OSError("no route")

    monkeypatch.setattr(torchvision.datasets.CIFAR10, "download", offline)
    assert "--data PATH" in refused("train", "--data", "cifar10")
