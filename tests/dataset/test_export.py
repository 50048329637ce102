import pytest
import webdataset
from dataset.making import SETTINGS, contents, noise, numbered, records, render, rewrite, rows_of
from PIL import Image

ROWS = rows_of("a train. v1.0", "Grüße\n公司", "a cat", "a cat", "../test")
CAPTIONS = ["a train. v1.0", "Grüße 公司", "a cat", "a cat", "../test"]


@pytest.fixture
def shards(tmp_path):
    """Two folders that overlap in one image."""
    render(tmp_path / "a", ROWS[:3])
    render(tmp_path / "b", ROWS[2:])
    return "a", "b"


def is_its_image(image, record):
    return image.tobytes() == noise(record["seed"], (8, 8)).tobytes()


def test_folders_merge_into_one_imagefolder(imgx, shards, tmp_path, load):
    result = imgx("export", *shards, "--to", "imagefolder", "-o", "all")
    assert "repeats of an image skipped: 1" in result.stderr
    loaded = load("imagefolder", tmp_path / "all")
    assert list(loaded["text"]) == CAPTIONS
    assert all(is_its_image(item["image"], item) for item in loaded)


def test_webdataset(imgx, shards, tmp_path, load):
    imgx("export", *shards, "--to", "webdataset", "--shard-size", 2, "-o", "all")
    pattern = f"{tmp_path}/all/shard-{{000000..000002}}.tar"
    samples = list(webdataset.WebDataset(pattern, shardshuffle=False).decode("pil"))
    assert [sample["txt"] for sample in samples] == CAPTIONS
    assert all(is_its_image(sample["png"], sample["json"]) for sample in samples)
    assert list(load("webdataset", tmp_path / "all")["txt"]) == CAPTIONS


def test_kohya_pairs_each_image_with_one_line_and_takes_the_users_edits(imgx, shards, tmp_path):
    first, *rest = records(tmp_path / "a")
    rewrite(tmp_path / "a", [first | {"text": "my\nwords"}, *rest])
    imgx("export", *shards, "--to", "kohya", "-o", "all")
    images = list(tmp_path.glob("all/*.png"))
    pairs = {Image.open(path).tobytes(): path.with_suffix(".txt").read_text("utf-8") for path in images}
    seeds = [record["seed"] for record in records(tmp_path / "a") + records(tmp_path / "b")[1:]]
    assert [pairs[noise(seed, (8, 8)).tobytes()] for seed in seeds] == [f"{c}\n" for c in ["my words", *CAPTIONS[1:]]]
    assert len(contents(tmp_path / "all")) == 10


def test_different_images_with_one_id_are_all_kept(imgx, tmp_path):
    render(tmp_path / "a", numbered(1))
    render(tmp_path / "b", numbered(1), settings=SETTINGS | {"model": "other"})
    assert "all kept: 1" in imgx("export", "a", "b", "--to", "imagefolder", "-o", "all").stderr
    assert [record["model"] for record in records(tmp_path / "all")] == ["noise", "other"]
    assert len(contents(tmp_path / "all")) == 3


def test_a_deleted_image_is_left_out_aloud(imgx, shards, tmp_path):
    (tmp_path / "a" / records(tmp_path / "a")[0]["file_name"]).unlink()
    assert "missing skipped: 1" in imgx("export", "a", "--to", "imagefolder", "-o", "all").stderr
    assert [record["id"] for record in records(tmp_path / "all")] == ["r1", "r2"]


@pytest.mark.parametrize(
    ("edit", "to", "message"),
    [
        ({"file_name": "../secret.png"}, "kohya", "which is outside it"),
        ({"file_name": "link.png"}, "kohya", "metadata.jsonl:3: 'link.png' is not an image inside"),
        ({"file_name": "up/secret.png"}, "kohya", "is not an image inside"),
        ({"text": None}, "kohya", "metadata.jsonl:3: Expected `str`"),
        ({"rating": 5}, "imagefolder", "only some lines have the column 'rating'"),
        ({"steps": "many"}, "imagefolder", "the column 'steps' changes its type"),
        ({"file_name": "other.jpg"}, "webdataset", "cannot mix png and jpg"),
    ],
)
def test_what_would_leak_or_not_load_is_refused_and_nothing_is_left(imgx, shards, tmp_path, edit, to, message):
    for name in ("secret.png", "a/other.jpg"):
        (tmp_path / name).write_text(name)
    (tmp_path / "a/link.png").symlink_to(tmp_path / "secret.png")
    (tmp_path / "a/up").symlink_to(tmp_path)
    *rest, last = records(tmp_path / "a")
    rewrite(tmp_path / "a", [*rest, last | edit])
    assert message in imgx("export", "a", "--to", to, "-o", "all", status=2).stderr
    assert not list((tmp_path / "all").iterdir())


@pytest.mark.parametrize(("output", "message"), [("b", "holds files"), ("a/kohya", "is inside a")])
def test_an_export_never_lands_in_a_dataset(imgx, shards, tmp_path, output, message):
    before = contents(tmp_path)
    assert message in imgx("export", "a", "--to", "kohya", "-o", output, status=2).stderr
    assert contents(tmp_path) == before
