"""What an edit of the model's code adds, so that it is saved and loaded with the rest: weights, and a feedback rule."""

import ast
import hashlib
import re
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor

from backbones.backbone import saved_settings
from common.console import UserError, blaming
from common.files import ROOT

MODEL_PY = (ROOT / "model.py").read_text(encoding="utf-8")  # read now, since it may be edited while a run trains
FEEDBACK = "loop.feedback."  # how the names of model.Feedback's weights begin


def added_weights(model: Any) -> dict[str, Tensor]:
    """By name, all of a ReGuLaR's weights that neither its backbone nor its ReGFormer saves. Unedited, it has none."""
    backbone, added = model.backbone, {}
    saved, pretrained = set(backbone.saved_parameters().values()), set(backbone.pretrained.values())
    for name, tensor in model.state_dict(keep_vars=True).items():
        is_unchanged = tensor in pretrained and not tensor.requires_grad
        if not (name.startswith("regformer.") or tensor in saved or is_unchanged):
            added[name] = tensor
    return added


@torch.no_grad()
def load_added(model: Any, folder: Path | None, may_be_new: bool) -> None:
    """Give the added weights the model's precision, and load a run's. Only training may start any afresh."""
    for weight in added_weights(model).values():
        if weight.is_floating_point():
            weight.data = weight.data.to(model.backbone.stock.dtype)
    names = (saved_settings(folder) or {}).get("added", []) if folder else []
    names = [name for name in names if hasattr(model.loop, "feedback") or not name.startswith(FEEDBACK)]
    folder = folder or Path(model.backbone.stock.name_or_path)
    ours, stored = model.state_dict(keep_vars=True), dict[str, Tensor]()
    if unknown := sorted(set(names) - ours.keys()):
        raise UserError(f"{folder}: has the weight {unknown[0]}, which this code lacks; use the code that trained it")
    if not may_be_new and (new := sorted(added_weights(model).keys() - names)):
        raise UserError(f"{folder}: lacks the weight {new[0]}, which this code adds; use the code that trained it")
    for path in folder.glob("*.safetensors") if names else ():
        with blaming(f"{path}: damaged"), safe_open(path, "pt") as file:
            stored |= {name: file.get_tensor(name) for name in set(names).intersection(file.keys())}
    for name in names:
        if name not in stored or stored[name].shape != ours[name].shape:
            raise UserError(f"{folder}: its weight {name} is missing, or has another shape in this code")
        ours[name].copy_(stored[name])
        if ours[name] in set(model.backbone.pretrained.values()):
            ours[name].requires_grad_()  # it was trained beside an adapter, and so has to be saved again


def feedback_statements() -> list[ast.stmt]:
    """The class Feedback, with every import, constant and function of model.py that it uses."""

    def names_defined(statement: Any) -> set[str]:
        if isinstance(statement, ast.Import | ast.ImportFrom):
            return {alias.asname or alias.name.split(".")[0] for alias in statement.names}
        return {statement.name} if hasattr(statement, "name") else names_in(statement, ast.Store)

    def names_in(statement: ast.stmt, use: type) -> set[str]:
        return {node.id for node in ast.walk(statement) if isinstance(node, ast.Name) and isinstance(node.ctx, use)}

    statements, needed = ast.parse(MODEL_PY).body, {"Feedback"}
    while True:
        found = [statement for statement in statements if names_defined(statement) & needed]
        used = {name for statement in found for name in names_in(statement, ast.Load)}
        if used <= needed:
            return found
        needed |= used


def feedback_digest() -> str:
    """Changes when the rule does, but not with a comment, a docstring or an import."""
    code = (ast.unparse(one) for one in feedback_statements() if not isinstance(one, ast.Import | ast.ImportFrom))
    return hashlib.sha256(re.sub(r'(?s)\s*""".*?"""', "", "\n".join(code)).encode()).hexdigest()[:32]


def feedback_source() -> str | None:
    """To be copied into an exported model. None if it imports another of our files, and so cannot stand alone."""
    source = "\n\n".join(map(ast.unparse, feedback_statements()))
    ours = {ROOT.name, *(path.stem for path in ROOT.iterdir())}
    return source if ours.isdisjoint(re.findall(r"(?m)^\s*(?:from|import) (\w+)", source)) else None
