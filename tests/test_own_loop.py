"""A training loop of one's own: the script of docs/python.md, and the mistakes that are near it."""

import json
import shutil

import pytest
import torch

import eval as evaluate
import infer
import prepare
import runs
import train
from ask import ask_one, read_steps
from common.console import UserError
from corpus.examples import Example, Object
from data import collate, read_examples, relations_of
from losses import example_losses
from model import ReGuLaR
from regformer import ReGFormer
from tests.fixtures import RELATIONS, make_model, manuals_loop, metrics_of, put_on_hub, tiny_flags, weights_of
from tests.launching import call

SLOW = [("qwen3", 0), ("qwen35", 8), ("smol2", 8), ("qwen", 8)]


@pytest.mark.parametrize(
    ("backbone", "lora"), [("qwen", 0), ("smol", 8), *(pytest.param(*case, marks=pytest.mark.slow) for case in SLOW)]
)
def test_the_manuals_script_trains_a_model_that_every_command_opens(request, backbone, lora, tmp_path, capsys):
    base, data, mine = request.getfixturevalue(backbone), tmp_path / "data/coco.jsonl", tmp_path / "out/mine"
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(tmp_path)
        exec(manuals_loop(base, lora, tmp_path), names := {})
    trained, image = names["model"].eval(), data.with_name("0-0.png")
    reply = ask_one(trained, trained.prompter, "What is the cup on?", image, 3)
    untrained = ReGuLaR.from_pretrained(base, regformer=False)
    assert not reply.z.allclose(ask_one(untrained, untrained.prompter, "What is the cup on?", image, 3).z, atol=1e-2)

    call(prepare, "export", mine, "--out", tmp_path / "shared")
    for folder in (mine, tmp_path / "shared"):
        model, prompter, run = runs.load(str(folder), probe=True)
        torch.testing.assert_close(
            ask_one(model, prompter, "What is the cup on?", image, 3).z, reply.z, atol=1e-4, rtol=0
        )
        torch.testing.assert_close(model.regformer.state_dict(), trained.regformer.state_dict(), atol=0, rtol=0)
        assert run.relations == RELATIONS and "not known which photos" in (folder / "README.md").read_text()
        assert "steps" not in json.loads((folder / "run.json").read_text())["settings"]  # it cannot know them
    capsys.readouterr()
    flags = "--checkpoint", mine, "--max-new-tokens", 3
    call(infer, *flags, "--question", "What is the cup on?", "--image", image)
    assert capsys.readouterr().out == f"{reply.answer}\n"
    call(evaluate, *flags, "--data", data, "--limit", 2, "--out", tmp_path, "--json")
    assert json.loads(capsys.readouterr().out)["trained_on"] is None


def test_its_losses_are_those_of_train_py(qwen, examples, tmp_path):
    flags = "--steps", 1, "--batch-size", 23, "--held-out", 0, "--assign", "ordered", "--latent-steps", 6
    call(train, *tiny_flags(qwen, examples), *flags, "--lr", 0, "--regformer-lr", 0, "--out", tmp_path)
    model = ReGuLaR.from_pretrained(tmp_path)
    batch, targets = collate(list(read_examples(examples)), model.prompter, model.relations, model.T)
    logits, _, facts = model(batch)
    ours = example_losses(logits, batch.reply, batch.is_answer, facts, targets)
    (logged,) = metrics_of(tmp_path)
    assert ours["ans"].mean().item() == pytest.approx(logged["ans"], rel=1e-5)
    assert ours["rel"].mean().item() == pytest.approx(logged["rel"], rel=0.05)  # its targets come in another order


def test_torchs_seed_fixes_the_new_weights_and_the_targets(qwen, examples):
    def drawn(seed):
        torch.manual_seed(seed)
        model = ReGuLaR.from_pretrained(qwen, RELATIONS, regformer_width=8, min_visual_tokens=4)
        return model.regformer.W_z.weight, collate(read_examples(examples)[:12], model.prompter, RELATIONS, 4)[1].y

    assert all(a.equal(b) and not a.equal(c) for a, b, c in zip(drawn(0), drawn(0), drawn(1), strict=True))


@pytest.mark.parametrize("lora", [0, 4])
def test_a_run_is_opened_to_train_on_with_new_relations(qwen, examples, hub, tmp_path, lora):
    put_on_hub(qwen, "someone/base", hub)
    call(train, *tiny_flags("someone/base", examples), "--lora", lora, "--latent-steps", 3, "--out", tmp_path / "run")
    model = ReGuLaR.from_pretrained(tmp_path / "run", ["beside", "on"])
    assert (model.T, model.relations) == (3, [*RELATIONS, "beside"])
    assert any(p.requires_grad for p in model.loop.parameters())
    model.save_pretrained(tmp_path / "mine")
    before, after = weights_of(tmp_path / "run"), weights_of(tmp_path / "mine")
    torch.testing.assert_close({name: after[name][: len(w)] for name, w in before.items()}, before, rtol=0, atol=0)
    shutil.rmtree(tmp_path / "run")
    assert runs.load(str(tmp_path / "mine"))[2].base == ("someone/base" if lora else str(tmp_path / "run"))


def test_examples_may_be_made_in_python(qwen, examples):
    model, cup = make_model(qwen, T=2), Object("cup", (0, 0, 5, 5))
    example = Example("1", [str(examples.with_name("0-0.png"))], "What?", "cup", {"a": cup}, [("a", "near", "a")])
    assert relations_of([example]) == ["has attribute", "near"]
    _, targets = collate([example], model.prompter, relations_of([example]), model.T)
    assert targets.beta_s[0, :, 0].tolist() == [1, 1] and targets.y.tolist() == [[1, 1]]
    with pytest.raises(UserError, match="no relation 'near'.*relations_of"):
        collate([example], model.prompter, model.relations, model.T)


def test_saving_loses_neither_the_old_folder_nor_the_new_model(qwen, tmp_path):
    make_model(qwen, T=2).save_pretrained(tmp_path / "mine")
    with pytest.raises(UserError, match="mine: is in use .* saved to .*mine-2"):
        make_model(qwen, T=3).save_pretrained(tmp_path / "mine")
    assert [runs.load(str(tmp_path / name))[0].T for name in ("mine", "mine-2")] == [2, 3]


def test_a_model_that_could_not_learn_is_refused_with_the_way_out(qwen, run, examples):
    stock, frozen, plain = runs.load(qwen)[0], runs.load(str(run))[0], make_model(qwen, T=0)
    batch, plain_batch = (collate(read_examples(examples)[:1], m.prompter, RELATIONS, m.T)[0] for m in (frozen, plain))
    for cause, mistake in (
        ("markers", lambda: ReGuLaR(stock.backbone, 4, ReGFormer(64, 3, 16))),
        ("nothing to train", lambda: ReGuLaR(frozen.backbone, 4, ReGFormer(64, 3, 16))),
        ("nothing to train", lambda: frozen(batch)),
        ("markers", lambda: plain(plain_batch, 4)),
        ("name of each relation", lambda: ReGuLaR.from_pretrained(qwen)),
    ):
        with pytest.raises(UserError, match=f"{cause}.*from_pretrained"):
            mistake()
    with pytest.raises(UserError, match="markers of another model.*model.prompter"):
        make_model(qwen, T=4)(plain_batch)
    with pytest.raises(UserError, match="no ReGFormer.*probe=True"):
        read_steps(frozen, RELATIONS, torch.zeros(4, 64), torch.zeros(6, 64))


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"lr": 1}, "lr is not a setting of the model"),
        ({"mode": "sft", "latent_steps": 4}, "mode sft takes no latent_steps"),
        ({"head": "mine"}, "one of paper, similarity"),
        ({"dtype": torch.float16}, "one of auto, bfloat16, float32"),
    ],
)
def test_a_bad_setting_is_named(qwen, settings, cause):
    with pytest.raises(UserError, match=cause):
        ReGuLaR.from_pretrained(qwen, RELATIONS, **settings)
