"""The model as an ordinary torch module: in other people's trainers, and saved as it is now."""

import copy
import shutil

import pytest
import torch
from accelerate import Accelerator
from accelerate.state import AcceleratorState
from accelerate.utils import send_to_device
from safetensors.torch import load_file, save_file
from torch import nn

import runs
from common.console import UserError
from data import collate, read_examples
from losses import example_losses, total_loss
from model import ReGuLaR
from regformer import ReGFormer
from tests.fixtures import full_disk, make_model, manuals_code, manuals_loop
from tests.launching import ROOT, finish, fork


def inputs_of(model, some):
    return collate(some, model.prompter, model.relations, model.T, seeds=[example.id for example in some])


def loss_of(model, some, wrapped=None):
    batch, targets = inputs_of(model, some)
    logits, _, facts = (wrapped or model)(batch)
    losses = example_losses(logits, batch.reply, batch.is_answer, facts, targets)
    return total_loss(losses, {"ans": 1, "rel": 1, "attn": 0.1}).mean()


def gradient_of(model):
    return torch.cat([p.grad.flatten() for p in model.parameters() if p.requires_grad])


@pytest.fixture
def four(examples):
    return read_examples(examples)[:4]


@pytest.fixture
def no_accelerator_yet():
    """Accelerate keeps its precision for the whole process."""
    AcceleratorState._reset_state(reset_partial_state=True)
    yield
    AcceleratorState._reset_state(reset_partial_state=True)


@pytest.mark.parametrize("lora", [0, 4])
def test_under_autocast_the_gradient_is_that_of_float32(base, four, lora):
    plain, mixed = (make_model(base, T=5, checkpointing=True, lora=lora) for _ in range(2))
    with torch.autocast("cpu", torch.bfloat16):
        loss = loss_of(mixed, four)
        assert len(mixed.generate(inputs_of(mixed, four)[0], 2).tokens) == 4
    (loss + (exact := loss_of(plain, four))).backward()
    assert loss.item() == pytest.approx(exact.item(), rel=0.01)
    assert torch.cosine_similarity(gradient_of(mixed), gradient_of(plain), dim=0) > 0.95


def test_under_autocast_eq_4_is_still_in_float32():
    torch.manual_seed(0)
    head, q, k, mask = ReGFormer(8, 3, 8), torch.randn(1, 2, 8), torch.randn(1, 50, 8), torch.ones(1, 50) > 0
    with torch.autocast("cpu", torch.bfloat16):
        log_alpha = head.locate(q, k, mask)
    torch.testing.assert_close(log_alpha, (q @ k.mT / 8**0.5).log_softmax(-1), atol=1e-6, rtol=0)


def test_a_batch_and_its_targets_move_as_accelerate_and_torch_expect(qwen, four):
    batch, targets = inputs_of(make_model(qwen, T=2), four)
    moved = send_to_device({"batch": batch, "targets": targets}, "meta", non_blocking=True)
    for part in (*moved.values(), batch.to("meta", non_blocking=True), targets.to("meta", non_blocking=True)):
        assert {x.device.type for x in vars(part).values() if isinstance(x, torch.Tensor)} == {"meta"}


def assert_loads_as_it_is(model, folder, some):
    batch = inputs_of(model, some)[0]
    with torch.no_grad():
        ours, theirs = (m.eval()(batch) for m in (model, runs.load(str(folder), probe=True)[0]))
    torch.testing.assert_close(theirs, ours, atol=1e-4, rtol=0)


def test_accelerate_trains_it_in_bfloat16(qwen, four, tmp_path, no_accelerator_yet):
    accelerator, model = Accelerator(mixed_precision="bf16", cpu=True), make_model(qwen, T=2)
    before = loss_of(model, four).item()
    loader = torch.utils.data.DataLoader(four * 8, batch_size=4, collate_fn=lambda some: inputs_of(model, some))
    prepared, optimizer, loader = accelerator.prepare(model, torch.optim.AdamW(model.parameters(), 3e-3), loader)
    for batch, targets in loader:
        logits, _, facts = prepared(batch)
        accelerator.backward(sum(example_losses(logits, batch.reply, batch.is_answer, facts, targets).values()).mean())
        optimizer.step()
        optimizer.zero_grad()
    model.save_pretrained(tmp_path / "mine")
    model = accelerator.unwrap_model(prepared, keep_fp32_wrapper=False)
    assert loss_of(model, four) < 0.8 * before
    assert_loads_as_it_is(model, tmp_path / "mine", four)


@pytest.mark.parametrize(("backbone", "lora", "more"), [("smol", 8, ""), ("tied", 0, "bf16=True, use_cpu=True, ")])
def test_the_manuals_trainer(request, backbone, lora, more, tmp_path, monkeypatch, no_accelerator_yet):
    monkeypatch.chdir(tmp_path)
    loop = manuals_loop(request.getfixturevalue(backbone), lora, tmp_path)
    exec(loop.replace("latent_steps=4", "latent_steps=4, regformer_width=16, min_visual_tokens=4"), names := {})
    model, examples = names["model"], list(names["examples"])
    before = loss_of(model, examples).item()
    (code,) = manuals_code("python.md", "Other trainers")
    exec(code.replace("learning_rate=", f"{more}learning_rate="), names)
    assert loss_of(ReGuLaR.from_pretrained("out/trained"), examples) < before


def test_under_ddp_a_step_is_that_of_one_process_and_any_ranks_may_save(qwen, examples, four, tmp_path):
    finish(fork("tests/two_ranks.py", qwen, examples, tmp_path, ranks=2, config=None, cwd=ROOT))
    model = make_model(qwen, T=3)
    loss_of(model, four).backward()
    torch.optim.SGD(model.parameters(), lr=0.1).step()
    saved = sorted(path.name for path in tmp_path.iterdir())
    assert saved == ["by-both", "by-the-first", "by-the-second", "by-the-way-out-of-fsdp"]
    for name in saved:
        assert_loads_as_it_is(model, tmp_path / name, four)


def test_an_unfrozen_weight_learns_or_is_refused_at_the_first_pass(base, four):
    model = make_model(base, T=2, checkpointing=True, lora=2).requires_grad_()
    with pytest.raises(UserError, match="tower.* is set to be trained, but the vision tower runs without gradients"):
        loss_of(model, four)
    model.tower.requires_grad_(False)
    loss_of(model, four).backward()
    learning = {name: p.grad.any() for name, p in model.named_parameters() if p.requires_grad and "lora_A" not in name}
    assert all(learning.values()), learning  # lora_A's gradient is 0 for as long as lora_B is


def train_a_step(model, some):
    loss_of(model, some).backward()
    torch.optim.SGD(model.parameters(), lr=0.1).step()


def assign_and_train(model, some):
    model.load_state_dict(copy.deepcopy(model.state_dict()), assign=True)
    train_a_step(model, some)


def train_the_head_and_freeze_it(model, some):
    model.lm_head.requires_grad_()
    train_a_step(model, some)
    model.lm_head.requires_grad_(False)


def edit_frozen_weights_by_hand(model, _):
    for weight in (model.loop.decoder.norm.weight, model.loop.decoder.layers[0].mlp.up_proj.weight):
        weight.data.mul_(1.5)
    list(model.tower.parameters())[-1].data.add_(0.5)


def replace_the_head(model, _):
    model.lm_head = nn.Linear(model.lm_head.in_features, model.lm_head.out_features, bias=False)


@pytest.mark.parametrize(
    "change", [assign_and_train, train_the_head_and_freeze_it, edit_frozen_weights_by_hand, replace_the_head]
)
@pytest.mark.parametrize("lora", [0, 4])
@pytest.mark.parametrize("backbone", [pytest.param("qwen", marks=pytest.mark.slow), "tied"])
def test_the_model_is_saved_as_it_is_now(request, backbone, lora, change, four, tmp_path):
    model = make_model(request.getfixturevalue(backbone), T=2, lora=lora)
    change(model, four)
    model.save_pretrained(tmp_path / "mine")
    assert_loads_as_it_is(model, tmp_path / "mine", four)
    ReGuLaR.from_pretrained(tmp_path / "mine").requires_grad_(False).save_pretrained(tmp_path / "again")
    assert_loads_as_it_is(model, tmp_path / "again", four)


def test_an_adapter_on_an_unchanged_base_is_saved_alone(base, four, tmp_path):
    train_a_step(model := make_model(base, T=2, lora=4, dtype=torch.bfloat16), four)
    model.save_pretrained(tmp_path)
    assert {path.stem for path in tmp_path.glob("*.safetensors")} == {"adapter_model", "regformer"}


@pytest.mark.parametrize("is_replaced", [False, True], ids=["gone", "replaced"])
def test_an_adapter_outlives_its_base(qwen, four, tmp_path, is_replaced):
    base = shutil.copytree(qwen, tmp_path / "base")
    train_a_step(model := make_model(base, T=2, lora=4), four)
    shutil.rmtree(base)
    if is_replaced:
        weights = {name: 2 * weight for name, weight in load_file(f"{qwen}/model.safetensors").items()}
        save_file(weights, shutil.copytree(qwen, base) / "model.safetensors")
    model.save_pretrained(tmp_path / "mine")
    assert_loads_as_it_is(model, tmp_path / "mine", four)


def test_a_model_that_would_not_load_again_is_not_saved(qwen, tmp_path):
    model = make_model(qwen, T=2)
    model.lm_head = nn.Linear(64, 7, bias=False)
    with pytest.raises(UserError, match="lm_head.weight is gone or has another shape, so nothing was saved"):
        model.save_pretrained(tmp_path / "mine")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("name", [".", "../link", "../link/new/folder", "../link-to-nothing"])
def test_saving_to_the_working_directory_or_through_a_link(qwen, four, tmp_path, monkeypatch, name):
    (tmp_path / "empty").mkdir()
    (tmp_path / "link").symlink_to("empty")
    (tmp_path / "link-to-nothing").symlink_to("nothing")
    monkeypatch.chdir(tmp_path / "empty")
    (model := make_model(qwen, T=2)).save_pretrained(name)
    assert_loads_as_it_is(model, name, four)


def test_a_save_that_fails_can_be_tried_again(qwen, four, tmp_path):
    model = make_model(qwen, T=2)
    with full_disk(100_000), pytest.raises(UserError, match="make room and try again"):
        model.save_pretrained(tmp_path / "mine")
    model.save_pretrained(tmp_path / "mine")
    assert_loads_as_it_is(model, tmp_path / "mine", four)
