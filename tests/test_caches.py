"""A cache only saves time: it changes no result, stops no command, and is not thrown away without cause."""

import json
import os
import shutil
from concurrent.futures import ThreadPoolExecutor
from unittest.mock import Mock

import pytest
import torch
from safetensors.torch import load_file, save_file

import eval as evaluate
import infer
import runs
import train
from ask import ask_one
from backbones.token_cache import TokenCache
from common.console import UserError
from common.files import remembered_digest
from data import read_examples
from evaluation.answerer import Answerer, Question, make_prompts
from evaluation.benchmarks import unpack
from tests.fixtures import (
    calls_of,
    edited_code,
    make_loader,
    photo,
    read_lines,
    tiny_flags,
    weights_of,
    write_awkward_examples,
    write_lines,
)
from tests.launching import call


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    return tmp_path / "cache/regular/tokens"


@pytest.fixture
def encoded(folder):
    """The calls of a stock vision encoder. An image for the cache has one to itself."""
    with calls_of(".*Vision(Model|Transformer)") as calls:
        yield calls


@pytest.mark.parametrize("backbone", [pytest.param("qwen3", marks=pytest.mark.slow), "smol"])
def test_training_and_scoring_share_it_and_end_the_same_whatever_it_holds(
    request, backbone, examples, folder, encoded, tmp_path, monkeypatch, capsys
):
    def train_and_score(name):
        encoded.clear()
        flags = *tiny_flags(request.getfixturevalue(backbone), examples), "--cache-images", "--batch-size", 10
        call(train, *flags, "--out", tmp_path / name)
        flags = "--data", examples, "--max-new-tokens", 2, "--out", tmp_path, "--json"
        call(evaluate, "--checkpoint", tmp_path / name, *flags)
        return len(encoded), read_lines(json.loads(capsys.readouterr().out)["predictions"]), weights_of(tmp_path / name)

    cold, warm = train_and_score("cold"), train_and_score("warm")
    first, second, *_ = folder.iterdir()
    first.write_bytes(first.read_bytes()[:100])
    second.unlink()
    results = [warm, train_and_score("damaged")]
    assert [count for count, *_ in (cold, *results)] == [23, 0, 2]
    shutil.rmtree(folder)
    folder.touch()  # so that nothing can be kept
    for _, predictions, weights in (*results, train_and_score("unwritable")):
        assert predictions == cold[1]
        torch.testing.assert_close(weights, cold[2], rtol=0, atol=0)


def test_other_weights_preprocessing_or_precision_are_encoded_anew(smol, examples, encoded, tmp_path):
    def count(*flags):
        encoded.clear()
        asked = "--data", examples, "--limit", 1, "--max-new-tokens", 1, "--out", tmp_path
        call(evaluate, "--checkpoint", model, *asked, *flags)
        return len(encoded)

    def change_weights(part):
        weights = {name: weight + (part in name) for name, weight in load_file(model / "model.safetensors").items()}
        save_file(weights, model / "model.safetensors")

    model = shutil.copytree(smol, tmp_path / "model")
    assert [count(), count(), count("--dtype", "bfloat16")] == [1, 0, 1]
    for part, expected in (("text_model", 0), ("connector", 1), ("vision_model.post", 1)):
        change_weights(part)
        assert count() == expected
    settings = json.loads((model / "processor_config.json").read_text())
    for change in ({"resample": 0}, {"image_mean": [0.1, 0.2, 0.3]}, {"size": {"longest_edge": 32}}):
        settings["image_processor"] |= change
        (model / "processor_config.json").write_text(json.dumps(settings))
        assert count() == 1


def test_two_commands_keep_to_the_limit_and_what_is_in_use_stays(folder, monkeypatch):
    monkeypatch.setenv("REGULAR_CACHE_GB", "1e-4")
    TokenCache([torch.ones(1)], "").write("in use", (1, 1), torch.zeros(1000))
    for i in range(100):
        if i % 5 == 0:  # two new commands
            caches = [TokenCache([torch.ones(1)], "") for _ in range(2)]
            caches[0].read("in use", (1, 1))
        caches[i % 2].write(str(i), (1, 1), torch.full((1000,), i))
        assert caches[0].read("in use", (1, 1)) is not None
        assert sum(path.stat().st_size for path in folder.iterdir()) <= 100_000
    assert caches[0].read("0", (1, 1)) is None and caches[0].read("99", (1, 1)).eq(99).all()

    def write_and_read(cache):
        for i in range(100):
            cache.write(str(i), (1, 1), torch.full((1000,), i))
            assert (tokens := cache.read(str(i), (1, 1))) is None or tokens.eq(i).all()

    with ThreadPoolExecutor() as pool:
        list(pool.map(write_and_read, caches))
    monkeypatch.setenv("REGULAR_CACHE_GB", "lots")
    with pytest.raises(UserError, match="REGULAR_CACHE_GB is 'lots'"):
        TokenCache([torch.ones(1)], "")


def test_a_command_with_more_images_than_fit_finds_most_of_the_cache_again(folder, monkeypatch):
    monkeypatch.setenv("REGULAR_CACHE_GB", "1e-4")  # room for 24 of the 60

    def hits():
        cache, found = TokenCache([torch.ones(1)], ""), 0
        for i in range(60):
            if cache.read(str(i), (1, 1)) is None:
                cache.write(str(i), (1, 1), torch.zeros(1000))
            else:
                found += 1
        return found

    assert hits() == 0 and hits() >= 18 and hits() >= 18


def test_a_cache_that_is_only_for_reading_is_still_read(folder, monkeypatch):
    cache = TokenCache([torch.ones(1)], "")
    cache.write("photo", (1, 1), torch.ones(3))
    monkeypatch.setattr(os, "utime", Mock(side_effect=PermissionError))
    assert cache.read("photo", (1, 1)).tolist() == [1, 1, 1]


@pytest.mark.parametrize("is_cached", [False, True])
def test_a_photo_that_is_replaced_after_its_check_never_lends_its_tokens(run, folder, tmp_path, is_cached):
    photo(0).save(frame := tmp_path / "frame.bmp")
    original, answerer = shutil.copy2(frame, tmp_path / "original.bmp"), Answerer(runs.SavedModel(str(run)), 1, 1)

    def asked(path):
        return [Question("1", "line 1", "?", "", [path])]

    if is_cached:
        next(answerer.replies(asked(frame)))
    prompts = make_prompts(asked(frame), answerer.prompter, 4)
    photo(1).save(frame)
    shutil.copystat(original, frame)  # the same size and the same date
    with pytest.raises(UserError, match="frame.bmp: the image changed"):
        answerer.model.generate(*answerer.as_tensors([prompts]), 1)
    uncached = ask_one(*runs.load(str(run))[:2], "?", original, 1)
    assert next(answerer.replies(asked(original))).v.equal(uncached.v)


def test_every_command_works_where_there_can_be_no_cache(qwen, examples, tmp_path, monkeypatch):
    (tmp_path / "a file").touch()
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "a file/cache"))
    monkeypatch.setattr("common.files.LARGE_FILE", 0)
    call(train, *tiny_flags(qwen, examples), "--lora", 2, "--cache-images", "--steps", 1, "--out", tmp_path / "run")
    flags = "--checkpoint", tmp_path / "run", "--max-new-tokens", 1
    call(evaluate, *flags, "--out", tmp_path)
    call(infer, *flags, "--questions", examples)
    assert unpack(b"an image from a table").read_bytes() == b"an image from a table"


@pytest.mark.parametrize("damage", [b"", b"{", b"[]", b'{"of": 1}'])
def test_a_damaged_cache_is_made_again(examples, folder, monkeypatch, damage):
    monkeypatch.setattr("common.files.LARGE_FILE", 0)

    def found():
        corpus = read_examples(examples)
        return corpus.entries, corpus.thumbnails.tobytes(), remembered_digest(examples), unpack(b"xy").read_bytes()

    before = found()
    for kind in ("*.npy", "*.json", "images/*"):
        for path in folder.parent.glob(kind):
            path.write_bytes(damage)
        assert found() == before


def test_only_new_and_changed_images_are_decoded_again(folder, tmp_path, opened, monkeypatch):
    file = write_awkward_examples(tmp_path, count=8)
    monkeypatch.setattr("common.files.ROOT", code := edited_code(tmp_path / "code"))

    def decoded():
        opened.clear()
        return read_examples(file) and len(opened)

    assert [decoded(), decoded()] == [8, 0]
    for name, edit in (("data.py", "NEW = 1"), ("corpus/images.py", "# a comment")):
        (code / name).write_text(f"{(code / name).read_text()}\n{edit}\n")
        assert decoded() == 0
    write_lines(file, read_lines(file)[::-1])
    assert decoded() == 0
    image, copy = tmp_path / "0-0.png", shutil.copy2(tmp_path / "0-0.png", tmp_path / "copy.png")
    image.write_bytes(image.read_bytes()[:-1] + b"!")
    shutil.copystat(copy, image)  # as `cp -p` of another photo of the same size would leave it
    assert decoded() == 1


def test_a_change_of_permissions_does_not_stop_training(qwen, tmp_path):
    loader = make_loader(qwen, write_awkward_examples(tmp_path, count=2))
    for path in tmp_path.iterdir():
        path.chmod(0o440)
    assert len(loader.micro_batches([0, 1], 4, "")[0].batch.images) == 3
