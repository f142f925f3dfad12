"""The method's tests, in the paper's order. The commands, the data and the four-GPU run are tested in tests/."""

import itertools
import json
import math
import random

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from PIL import Image
from torch.nn.modules.module import register_module_forward_pre_hook
from torch.optim.optimizer import register_optimizer_step_pre_hook

import eval as evaluate
import runs
import train
from backbones.prompt import Prompter
from backbones.weights import load_stock
from config import Config
from corpus.examples import Object
from corpus.images import open_image
from data import box_tokens, sample_targets
from losses import NO_TARGET, Targets, answer_loss, attention_loss, example_losses, relation_loss, total_loss
from model import ReGuLaR
from regformer import Facts, ReGFormer
from tests.fixtures import RELATIONS, make_loader, make_model, metrics_of, read_lines, tiny_flags, write_lines
from tests.launching import (
    call,
)
from tests.oracle import oracle
from training.one_process import OneProcess

# ReGFormer: Eq. 1-6 and 8


def softmax(x):
    return np.exp(x) / np.exp(x).sum(-1, keepdims=True)


def numpy_regformer(w, z, v, heads):
    """One example, straight from the paper. `w` is the module's state dict."""

    def linear(x, name):
        return x @ w[f"{name}.weight"].T + w.get(f"{name}.bias", 0)

    def norm(x, name):
        x = (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + 1e-5)
        return x * w[f"{name}.weight"] + w[f"{name}.bias"]

    def gelu(x):
        return x * (1 + np.vectorize(math.erf)(x / math.sqrt(2))) / 2

    r, x = linear(z, "W_z"), linear(v, "W_v")  # Eq. 1
    h = r
    for layer in ("layers.0", "layers.1"):
        steps, image = norm(h, f"{layer}.norm_steps"), norm(x, f"{layer}.norm_image")
        inputs = (steps, "query"), (image, "key"), (image, "value")
        parts = zip(*(np.split(linear(y, f"{layer}.{name}"), heads, axis=-1) for y, name in inputs), strict=True)
        h = h + linear(np.hstack([softmax(q @ k.T / math.sqrt(q.shape[1])) @ v for q, k, v in parts]), f"{layer}.out")
        h = h + linear(gelu(linear(norm(h, f"{layer}.norm_mlp"), f"{layer}.mlp.0")), f"{layer}.mlp.2")
    u = r + w["gate"] * h  # Eq. 2
    q_s, q_o, k = linear(u, "W_qs"), linear(u, "W_qo"), linear(x, "W_K")  # Eq. 3
    alpha_s, alpha_o = (softmax(q @ k.T / math.sqrt(k.shape[1])) for q in (q_s, q_o))  # Eq. 4
    m = np.hstack([alpha_s @ x, alpha_o @ x, u])  # Eq. 5 and 6
    return alpha_s, alpha_o, softmax(linear(gelu(linear(norm(m, "f_rel.0"), "f_rel.1")), "f_rel.3"))  # Eq. 8


def test_eq_1_to_6_by_hand():
    head = ReGFormer(d=2, relations=3, d_r=2, heads=1).requires_grad_(False)
    head.gate.zero_()  # so u = r
    for W, scale in ((head.W_z, 2), (head.W_v, 1), (head.W_qs, 1), (head.W_qo, -1), (head.W_K, math.sqrt(2))):
        W.weight.copy_(scale * torch.eye(2))
    m = []
    head.f_rel.register_forward_pre_hook(lambda _, inputs: m.append(inputs[0]))

    # u = (ln 3, 0) and the two tokens are the unit vectors, so the scores are (ln 3, 0) and (-ln 3, 0).
    facts = head(torch.tensor([[[math.log(3) / 2, 0]]]), torch.eye(2)[None], torch.ones(1, 2, dtype=torch.bool))
    assert facts.log_alpha_s.exp().flatten().tolist() == pytest.approx([3 / 4, 1 / 4])
    assert facts.log_alpha_o.exp().flatten().tolist() == pytest.approx([1 / 4, 3 / 4])
    assert m[0].flatten().tolist() == pytest.approx([3 / 4, 1 / 4, 1 / 4, 3 / 4, math.log(3), 0])  # over x, not k


def test_eq_1_to_8_against_numpy_with_padding():
    torch.manual_seed(0)
    head = ReGFormer(d=3, relations=5, d_r=4, heads=2).requires_grad_(False)
    for p in head.parameters():
        p.normal_(std=0.7)
    z, v, counts = torch.randn(2, 3, 3), torch.randn(2, 4, 3), [4, 2]
    facts = head(z, v, torch.arange(4) < torch.tensor(counts)[:, None])
    weights = {name: p.double().numpy() for name, p in head.state_dict().items()}
    for b, n in enumerate(counts):
        alpha_s, alpha_o, p = numpy_regformer(weights, z[b].numpy(), v[b, :n].numpy(), heads=2)
        np.testing.assert_allclose(facts.log_alpha_s[b].exp(), np.pad(alpha_s, ((0, 0), (0, 4 - n))), atol=1e-5)
        np.testing.assert_allclose(facts.log_alpha_o[b].exp(), np.pad(alpha_o, ((0, 0), (0, 4 - n))), atol=1e-5)
        np.testing.assert_allclose(facts.log_p[b].exp(), p, atol=1e-5)


def test_regformer_at_the_papers_sizes():
    d, d_r, R = 3584, 1024, 2111
    head = ReGFormer(d, R)
    layer = 3 * 2 * d_r + 4 * (d_r * d_r + d_r) + (d_r * 4 * d_r + 4 * d_r) + (4 * d_r * d_r + d_r)
    f_rel = 2 * 3 * d_r + (3 * d_r * d_r + d_r) + (d_r * R + R)
    assert sum(p.numel() for p in head.parameters()) == 2 * d * d_r + 2 * layer + 1 + 3 * d_r * d_r + f_rel
    assert head.gate.item() == pytest.approx(1e-3)
    facts = head(torch.randn(1, 4, d), torch.randn(1, 128, d), torch.ones(1, 128, dtype=torch.bool))
    assert [tuple(part.shape) for part in facts] == [(1, 4, 128), (1, 4, 128), (1, 4, R)]


# The objectives: Eq. 7 and 9-11. In each, the second example shows an edge case.


def test_eq_7_by_hand():
    alpha = torch.tensor([[1 / 2, 1 / 4, 1 / 4, 0]]).expand(2, 2, 4)  # the last token is padding
    beta_s = torch.tensor([[[1, 0, 0, 0], [0, 1 / 2, 1 / 2, 0]], [[0] * 4] * 2])  # KL = ln 2, ln 2
    beta_o = torch.tensor([[[0, 1, 0, 0], [1 / 2, 1 / 2, 0, 0]], [[0] * 4] * 2])  # KL = ln 4, (0 + ln 2) / 2
    loss = attention_loss(alpha.log(), alpha.log(), beta_s, beta_o)
    assert loss.tolist() == pytest.approx([np.log(2) * (1 + 1 + 2 + 1 / 2) / 2, 0])


def test_eq_9_by_hand():
    p = torch.tensor([[1 / 2, 1 / 4, 1 / 4], [1 / 8, 1 / 8, 3 / 4]]).expand(2, 2, 3)
    loss = relation_loss(p.log(), torch.tensor([[0, 1], [NO_TARGET, NO_TARGET]]))
    assert loss.tolist() == pytest.approx([-np.log([1 / 2, 1 / 8]).mean(), 0])


def test_eq_10_by_hand():
    logits = torch.tensor([[1.0, 1], [1, 3], [1, 7]]).log()
    is_answer = torch.tensor([[False, True, True], [False, True, False]])
    loss = answer_loss(logits, torch.tensor([[1, 0, 1], [1, 0, 0]]), is_answer)
    assert loss.tolist() == pytest.approx([-np.log([1 / 2, 3 / 4]).mean(), -np.log(1 / 8)])


def test_eq_11_by_hand():
    """One latent step, two visual tokens and one answer token, through the two functions that training calls."""
    alpha_s, alpha_o, p = (torch.tensor([[pair]]) for pair in ([1 / 2, 1 / 2], [3 / 4, 1 / 4], [1 / 8, 7 / 8]))
    targets = Targets(beta_s=torch.tensor([[[1.0, 0]]]), beta_o=torch.tensor([[[0.0, 1]]]), y=torch.tensor([[0]]))
    logits, reply = torch.tensor([[1.0, 31]]).log(), torch.tensor([[0]])
    losses = example_losses(logits, reply, reply == 0, Facts(alpha_s.log(), alpha_o.log(), p.log()), targets)
    bits = {name: loss.item() / math.log(2) for name, loss in losses.items()}
    assert bits == pytest.approx({"ans": 5, "rel": 3, "attn": 1 + 2})
    total = total_loss(losses, Config(lambda_ans=1, lambda_rel=10, lambda_attn=100).lambdas)
    assert total.item() / math.log(2) == pytest.approx(5 + 30 + 300)


# The latent steps (§3.1), on each backbone. Examples 0 to 3 have 1, 2, 0 and 1 images; the last two have no targets.


def stock_inputs(loader, i, text_after=""):
    """An example as the stock processor prepares it."""
    processor, example = loader.prompter.processor, loader.corpus[i]
    images = [open_image(loader.corpus.folder / name) for name in example.images]
    content = [{"type": "image"} for _ in images] + [{"type": "text", "text": example.question}]
    text = processor.apply_chat_template([{"role": "user", "content": content}], add_generation_prompt=True)
    return processor(text=text + text_after, images=images or None, return_tensors="pt")


def spoken(loader, i):
    """The answer as the template has it: after a space, or at the start of a line."""
    return " " * ("assistant\n" not in loader.prompter.processor.chat_template) + loader.corpus[i].answer


@torch.no_grad()
def test_without_latent_steps_the_logits_are_the_stock_models(base, examples):
    loader, model = make_loader(base, examples, mode="sft"), make_model(base, T=0)
    (micro,) = loader.micro_batches(range(4), loader.config.latent_steps, "")
    lengths = micro.batch.is_answer.sum(-1).tolist()
    for i, ours in zip(micro.examples, model(micro.batch).logits.split(lengths), strict=True):
        inputs = stock_inputs(loader, i, spoken(loader, i))
        torch.testing.assert_close(
            ours, load_stock(base, torch.float32)(**inputs).logits[0, -len(ours) :], atol=2e-5, rtol=0
        )


def test_without_latent_steps_generation_is_the_stock_models(base, examples):
    loader, model = make_loader(base, examples, mode="sft"), make_model(base, T=0)
    ours = model.generate(question_batch(loader, range(4)), 8).tokens
    for i in range(4):
        inputs = stock_inputs(loader, i)
        stock = model.backbone.stock.generate(**inputs, max_new_tokens=8, do_sample=False)[
            0, inputs.input_ids.shape[1] :
        ]
        assert ours[i] == [token for token in stock.tolist() if token not in model.backbone.stop_tokens]


def test_generation_ends_at_any_of_the_models_stop_tokens(qwen, examples):
    model, batch = make_model(qwen, T=4), question_batch(make_loader(qwen, examples), [0])
    (said,) = model.generate(batch, 6).tokens
    model.backbone.stop_tokens.add(said[-1])  # as Qwen's <|endoftext|> is, beside its end of turn
    assert model.generate(batch, 6).tokens == [said[: said.index(said[-1])]]


def boxes_to_beta(thing, sizes, grids):
    """Uniform over the patches that the box overlaps, found by trying each."""
    x1, y1, x2, y2 = thing.box
    inside = [
        image == thing.image
        and (x1 * columns < (column + 1) * width and column * width < x2 * columns)
        and (y1 * rows < (row + 1) * height and row * height < y2 * rows)
        for image, ((width, height), (rows, columns)) in enumerate(zip(sizes, grids, strict=True))
        for row in range(rows)
        for column in range(columns)
    ]
    return torch.tensor(inside) / sum(inside)


def oracle_losses(model, loader, i, relations):
    """Eq. 10, 9 and 7 for one example alone: the stock model's embeddings and positions, and the oracle's loop."""
    stock, inputs, example = model.backbone.stock, stock_inputs(loader, i), loader.corpus[i]
    text_model, seen = stock.get_decoder(), {}
    with text_model.register_forward_pre_hook(lambda _, args, kwargs: seen.update(kwargs), with_kwargs=True):
        stock.model.rope_deltas = None
        stock(**inputs)
    prompt, positions = seen["inputs_embeds"], seen["position_ids"]
    positions = torch.arange(prompt.shape[1])[None] if positions is None else positions
    v = prompt[inputs.input_ids == stock.config.image_token_id][None]

    tokenizer = loader.prompter.processor.tokenizer
    for token in tokenizer.encode("<latent>"):
        prompt = torch.cat([prompt, model.embed(torch.tensor([[token]]))], dim=1)
        positions = F.pad(positions, (0, 1), value=positions.max() + 1)
    marker = tokenizer.encode("</latent>")
    answer = [*tokenizer.encode(spoken(loader, i)), stock.config.text_config.eos_token_id]

    def text_pass(inputs_embeds, **options):  # with Qwen3-VL's deepstack, as the stock model hands it over
        if seen.get("deepstack_visual_embeds"):
            is_image = F.pad(seen["visual_pos_masks"], (0, inputs_embeds.shape[1] - inputs.input_ids.shape[1]))
            options |= {"visual_pos_masks": is_image, "deepstack_visual_embeds": seen["deepstack_visual_embeds"]}
        return text_model(inputs_embeds=inputs_embeds, **options)

    z, states = oracle(text_pass, prompt, model.embed(torch.tensor([marker + answer[:-1]])), positions, model.T)
    ans = F.cross_entropy(stock.lm_head(states[0, -len(answer) :]), torch.tensor(answer))
    rel = attn = torch.tensor(0.0)
    if example.targets:
        log_s, log_o, log_p = (part[0] for part in model.regformer(z, v, torch.ones(v.shape[:2], dtype=torch.bool)))
        sizes = [file.size for file in example.files]
        grids = [loader.prompter.grid(size) for size in sizes]
        for t, (subject, relation, other) in zip(range(model.T), itertools.cycle(example.targets)):
            rel = rel - log_p[t, relations.index(relation)] / model.T
            for log_alpha, id in ((log_s, subject), (log_o, subject if relation == "has attribute" else other)):
                beta = boxes_to_beta(example.objects[id], sizes, grids)
                attn = attn + F.kl_div(log_alpha[t], beta, reduction="sum") / model.T
    return torch.stack([ans, rel, attn])


@pytest.fixture(scope="session")
def six_examples(examples):
    return write_lines(examples.with_name("six.jsonl"), read_lines(examples)[:6])


@pytest.mark.parametrize(
    ("T", "checkpointing"), [(1, "--checkpointing"), (4, "--checkpointing"), (4, "--no-checkpointing")]
)
def test_a_step_of_train_py_has_the_oracles_losses_and_every_gradient(base, six_examples, tmp_path, T, checkpointing):
    flags = [*tiny_flags(base, six_examples), "--steps", 1, "--batch-size", 6, "--held-out", 0, "--token-budget", 250]
    flags += ["--latent-steps", T, checkpointing, "--assign", "ordered", "--clip", 0, "--lr", 0, "--regformer-lr", 0]
    flags += ["--lambda-ans", 0.7, "--lambda-rel", 1.9, "--lambda-attn", 0.3]
    gradients = []

    def open_gate(module, _):  # so that the cross-attention stack matters
        if isinstance(module, ReGFormer):
            module.gate.data.fill_(0.5)

    def keep_gradients(optimizer, *_):
        gradients.extend((p.detach(), p.grad.clone()) for group in optimizer.param_groups for p in group["params"])

    with register_module_forward_pre_hook(open_gate), register_optimizer_step_pre_hook(keep_gradients):
        call(train, *flags, "--out", tmp_path)  # at a learning rate of 0, it saves the weights that it used

    model, _, run = runs.load(str(tmp_path), probe=True)
    trained = {name: p.requires_grad_() for name, p in model.named_parameters() if not name.startswith("tower.")}
    loader = make_loader(base, six_examples)
    ans, rel, attn = torch.stack([oracle_losses(model, loader, i, run.relations) for i in range(6)]).mean(0)
    (logged,) = metrics_of(tmp_path)
    assert [logged["ans"], logged["rel"], logged["attn"]] == pytest.approx([ans.item(), rel.item(), attn.item()], 1e-5)

    (0.7 * ans + 1.9 * rel + 0.3 * attn).backward()
    norm = torch.cat([p.grad.flatten() for p in trained.values()]).norm().item()
    assert logged["grad_norm"] == pytest.approx(norm, rel=1e-4)
    assert len(gradients) == len(trained)
    for name, p in trained.items():  # each is found by its value, which only the norms and biases share
        errors = [(ours - p.grad).norm() for weight, ours in gradients if weight.equal(p)]
        assert min(errors) <= 1e-4 * p.grad.norm() + 1e-7, name


def test_training_learns_the_answers_and_where_to_look(qwen, six_examples, tmp_path, capsys):
    flags = [*tiny_flags(qwen, six_examples), "--steps", 120, "--batch-size", 6, "--held-out", 0, "--no-checkpointing"]
    call(train, *flags, "--lr", 3e-3, "--regformer-lr", 1e-2, "--assign", "ordered", "--out", tmp_path / "run")
    call(evaluate, "--checkpoint", tmp_path / "run", "--data", six_examples, "--out", tmp_path, "--json")
    scores = json.loads(capsys.readouterr().out)
    assert scores["accuracy"] == scores["grounding"] == scores["triplet_recall"] == 100


@pytest.mark.parametrize("loss", ["rel", "attn"])
def test_each_auxiliary_loss_reaches_the_language_model_and_never_the_tower(base, examples, loss):
    model = make_model(base, T=4, checkpointing=True)
    (micro,) = make_loader(base, examples).micro_batches(range(4), 4, "")
    engine = OneProcess(model, torch.optim.SGD(model.parameters()), clip=0, device=torch.device("cpu"))
    train.forward(engine, micro, Config())[loss].sum().backward()
    assert all(p.grad.abs().sum() > 0 for p in (*model.loop.parameters(), model.embed.weight))
    assert all(p.grad is None for p in (*model.tower.parameters(), model.lm_head.weight))


def questions(loader, chosen):
    prompter, files = loader.prompter, [loader.corpus[i].files for i in chosen]
    grids = [prompter.grids([file.size for file in some]) for some in files]
    return [prompter.encode(loader.corpus[i].question, some) for i, some in zip(chosen, grids, strict=True)], files


def question_batch(loader, chosen):
    return loader.prompter.make_batch(*questions(loader, chosen))


def test_generation_sees_the_latents_and_logits_of_training(base, examples):
    loader, model = make_loader(base, examples), make_model(base, T=4)
    rows, files = questions(loader, range(4))
    tokens, z, _ = model.generate(loader.prompter.make_batch(rows, files), 6)
    taught = [row._replace(reply=row.reply + said) for row, said in zip(rows, tokens, strict=True)]
    output = model(loader.prompter.make_batch(taught, files))
    torch.testing.assert_close(z, output.z, atol=1e-5, rtol=0)
    assert output.logits.argmax(-1).tolist() == [token for said in tokens for token in said]


def test_an_answer_depends_neither_on_its_batch_nor_on_earlier_questions(base, examples):
    loader, model = make_loader(base, examples), make_model(base, T=4)
    together = model.generate(question_batch(loader, range(4)), 8).tokens
    for i in (0, 1, 0, 2, 3):
        assert model.generate(question_batch(loader, [i]), 8).tokens == [together[i]]


# Targets (§3.3, §3.4)


def brightness(picture):
    """The brightest pixel that the tower is given for each visual token."""
    if picture.pixels.shape[2] == 1:  # Qwen: a row of pixel values is one patch, and four in a row make a token
        return picture.pixels.float().view(math.prod(picture.grid), -1).amax(-1)
    return F.adaptive_max_pool2d(picture.pixels.float().amax(1), picture.grid).flatten()


def test_a_painted_box_lights_exactly_its_tokens(base):
    prompter, rng = Prompter(base, "regular", 4, 60), random.Random(0)
    for _ in range(30):
        sizes = [(rng.randrange(200, 700), rng.randrange(200, 700)) for _ in range(rng.randint(1, 3))]
        images, which = [Image.new("RGB", size) for size in sizes], rng.randrange(len(sizes))
        edges = []
        for length, cells in zip(sizes[which], reversed(prompter.grid(sizes[which])), strict=True):
            first, last = sorted(rng.choices(range(cells), k=2))  # edges stay clear of the blur that resizing adds
            edges.append(
                [
                    round((cell + rng.uniform(low, low + 0.15)) * length / cells)
                    for cell, low in ((first, 0.2), (last, 0.65))
                ]
            )
        box = edges[0][0], edges[1][0], edges[0][1], edges[1][1]
        images[which].paste("white", box)
        pictures = [prompter.pixels(image) for image in images]
        painted = torch.cat([brightness(picture) for picture in pictures]) > 127
        assert box_tokens(Object("box", box, which), sizes, [p.grid for p in pictures]).tolist() == painted.tolist()


def test_beta_is_uniform_over_the_box_and_an_edge_on_a_border_adds_no_token(qwen, examples):
    loader = make_loader(qwen, examples)
    picture = loader.prompter.pixels(Image.new("RGB", (112, 56)))  # 2 rows of 4 tokens
    assert box_tokens(Object("", (28, 0, 84, 28)), [(112, 56)], [picture.grid]).nonzero()[0].tolist() == [1, 2]
    (micro,) = loader.micro_batches([0], loader.config.latent_steps, "")
    for beta in (*micro.targets.beta_s[0], *micro.targets.beta_o[0]):
        assert beta[beta > 0].tolist() == pytest.approx([1 / (beta > 0).sum().item()] * (beta > 0).sum().item())
    assert micro.targets.y.tolist() == [[RELATIONS.index("on")] * 4]


def test_targets_are_sampled_without_replacement_and_start_over():
    draws = [sample_targets("abc", 7, random.Random(seed)) for seed in range(50)]
    assert all(len(draw) == 7 and sorted(draw[:3]) == sorted(draw[3:6]) == ["a", "b", "c"] for draw in draws)
    assert {draw[0] for draw in draws} == {"a", "b", "c"}
    assert sample_targets([], 4, random.Random(0)) == []


# Saving


@pytest.mark.parametrize("flags", [[], ["--lora", 4]], ids=["full", "lora"])
def test_a_saved_run_answers_as_the_trained_model_did(base, examples, tmp_path, flags):
    models = []
    with register_module_forward_pre_hook(lambda module, _: models.append(module)):
        call(train, *tiny_flags(base, examples), *flags, "--out", tmp_path)
    trained = next(module for module in models if isinstance(module, ReGuLaR))
    loader = make_loader(base, examples)
    before = trained.generate(question_batch(loader, range(4)), 8)

    loaded, loader.prompter, _ = runs.load(str(tmp_path), probe=True)
    torch.testing.assert_close(loaded.regformer.state_dict(), trained.regformer.state_dict(), rtol=0, atol=0)
    (tmp_path / "regformer.safetensors").unlink()
    after = runs.load(str(tmp_path))[0].generate(question_batch(loader, range(4)), 8)
    assert after.tokens == before.tokens
    torch.testing.assert_close(after.z, before.z)
    assert not torch.allclose(before.z, make_model(base, 4).generate(question_batch(loader, range(4)), 1).z, atol=1e-2)
