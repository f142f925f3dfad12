"""Builds the wheel's one package, `regular`, from the flat checkout.

Installed under their own names, model.py and data.py would clash with a user's. So every file moves into the package,
and its imports are rewritten to match: `from model import ...` becomes `from regular.model import ...`.
"""

import re
import tempfile
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface


def into_package(source: str, modules: list[str]) -> str:
    ours = "|".join(modules)
    source = re.sub(rf"(?m)^( *)from ({ours})(\.[\w.]+)? import ", r"\1from regular.\2\3 import ", source)
    return re.sub(rf"(?m)^( *)import ({ours})$", r"\1from regular import \2", source)


class Hook(BuildHookInterface):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        if version == "editable":
            raise ValueError("the package is a rewritten copy, so it cannot be editable; run the checkout's scripts")
        root = Path(self.root)
        packages = [path.parent for path in root.glob("*/__init__.py") if path.parent.name != "tests"]
        scripts = [path for path in root.glob("*.py") if not path.name.startswith("test_")]
        modules = [path.stem for path in scripts + packages]
        files = [*scripts, *root.glob("ds_*.json"), *(path for package in packages for path in package.glob("*.py"))]
        texts = {path.relative_to(root): into_package(path.read_text("utf-8"), modules) for path in files}
        texts[Path("command.py")] = into_package((root / "install" / "command.py").read_text("utf-8"), modules)
        texts[Path("__init__.py")] = ""

        build_data["force_include"][str(root / "starter")] = "regular/starter"
        self.copies = tempfile.TemporaryDirectory()
        for name, text in texts.items():
            copy = Path(self.copies.name) / name
            copy.parent.mkdir(parents=True, exist_ok=True)
            copy.write_text(text, "utf-8")
            build_data["force_include"][str(copy)] = f"regular/{name.as_posix()}"

    def finalize(self, *_: Any) -> None:
        self.copies.cleanup()
