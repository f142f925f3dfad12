"""Questions written by a model, as in the paper (Appendix B), through any OpenAI-compatible server.

Each reply is saved as it arrives, under a digest of its request, so a second run pays only for what the first did not
finish. The key comes from WRITER_API_KEY alone: OPENAI_API_KEY is not for whatever server --writer names.
"""

import base64
import hashlib
import json
import os
import threading
from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from io import BytesIO
from pathlib import Path
from typing import Any

import openai

from common.errors import UserError
from common.examples import objects_in
from common.files import drop_torn_line
from common.images import open_image
from common.records import json_lines
from data import HAS_ATTRIBUTE, Triplet, named, stems
from sources.scene import Asked, Drop, Job, Scene
from sources.templates import fits, overlaps

LONGEST_SIDE, RETRIES = 1024, 8
PROMPT = """\
Write one question about this photo, to teach a model to reason about how objects relate.
Its scene graph is below. A box is [x_min, y_min, x_max, y_max], in thousandths of the photo's width and height.

- Ask only what both the graph and the photo show. Answering should take one to three of the graph's facts.
- Exactly one answer must be possible. It is an object's name, an attribute or a relation, spelled as in the graph, \
from one of those facts. Do not give it away, and ask no yes-or-no question.
- Where objects share a name, make clear which one you mean. Never mention ids or boxes.
- Do not ask about a person's origin, beliefs, health or other sensitive traits.
- Check your question against the graph. If no fair one exists, reply {"status": "reject"}.

Reply with one JSON object and nothing else:
{"status": "ok", "question": "...", "answer": "...", "targets": [[subject id, relation, object id], ...]}
List the targets in the order of reasoning. Write an attribute as [id, "has attribute", the attribute].

"""


def request(scene: Scene) -> list[dict[str, Any]]:
    try:
        image, stored = open_image(Path(scene.images[0])), BytesIO()
    except UserError:
        raise Drop("unreadable image") from None
    objects = [
        {"id": id, "name": o.name, "attributes": o.attributes}
        | {"box": [round(1000 * n / side) for n, side in zip(o.box, image.size * 2, strict=True)]}
        for id, o in scene.objects.items()
    ]
    image.thumbnail((LONGEST_SIDE, LONGEST_SIDE))
    image.save(stored, "JPEG", quality=90)
    url = "data:image/jpeg;base64," + base64.b64encode(stored.getvalue()).decode()
    text = PROMPT + json.dumps({"objects": objects, "relations": scene.relations})
    return [{"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": text}]


def check(reply: str, scene: Scene, model: str) -> Asked:
    """The question in a reply, if the graph bears it out."""
    try:
        written = json.loads(reply[reply.index("{") : reply.rindex("}") + 1])
        if written["status"] != "ok":
            raise Drop("the writer declined")
        question, answer = written["question"].strip(), written["answer"].strip()
        targets: list[Triplet] = list(dict.fromkeys((str(s), str(r), str(o)) for s, r, o in written["targets"]))
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError):
        raise Drop("a reply that is not the JSON asked for") from None
    facts = {*scene.relations, *((id, HAS_ATTRIBUTE, a) for id, o in scene.objects.items() for a in o.attributes)}
    if not question or not targets or not facts.issuperset(targets):
        raise Drop("a reply whose targets are not in the graph")

    anchors = set(objects_in(targets))
    values = [o if r == HAS_ATTRIBUTE else r for _, r, o in targets] + [scene.objects[id].name for id in anchors]
    if not stems(answer) or stems(answer) not in map(stems, values):
        raise Drop("a reply whose answer is not in its targets")
    if named([answer], question) and " or " not in question:
        raise Drop("a reply that gives its answer away")
    meant = {id for id in anchors if stems(scene.objects[id].name) == stems(answer)}
    fitting = [  # for each relation that leads to the answer, all that it could lead to
        {edge[end] for edge in scene.relations if edge[2 - end] == target[2 - end] and overlaps(edge[1], target[1])}
        for target in targets
        for end in (0, 2)
        if target[1] != HAS_ATTRIBUTE and target[end] in meant
    ]
    others = set.intersection(*fitting) if fitting else set()
    described = [a for s, r, a in targets if r == HAS_ATTRIBUTE and s in meant]
    if any(
        not fits(answer, (o := scene.objects[id]).name) and set(described) <= set(o.attributes) for id in others - meant
    ):
        raise Drop("a reply with several answers in the graph")
    return Asked(f"{scene.id}-w", scene, question, answer, anchors, targets, writer=model)


class Writer:
    def __init__(self, url: str, model: str, saved: Path, jobs: int) -> None:
        self.key = os.environ.get("WRITER_API_KEY", "").strip()
        self.client = openai.OpenAI(base_url=url, api_key=self.key or "none", max_retries=RETRIES)
        self.model, self.saved, self.jobs, self.lock = model, saved, jobs, threading.Lock()
        drop_torn_line(saved)
        self.replies = {row.text("request"): row["reply"] for row in json_lines(saved)}

    def without_key(self, text: str) -> str:
        return text.replace(self.key, "<key>") if self.key else text

    def reply(self, scene: Scene) -> str:
        messages: Any = [{"role": "user", "content": request(scene)}]
        name = hashlib.sha256(json.dumps([self.model, messages]).encode()).hexdigest()
        if name in self.replies:
            return self.replies[name]
        try:
            answer = self.client.chat.completions.create(model=self.model, messages=messages)
            text = self.without_key(answer.choices[0].message.content or "")
        except openai.BadRequestError:
            raise Drop("the server refused the request") from None
        except (openai.OpenAIError, ValueError, TypeError, AttributeError, IndexError) as error:
            cause = self.without_key(f"{type(error).__name__}: {error}")[:300]
            raise UserError(f"--writer: {cause}\nThe same command goes on from the replies in {self.saved}") from None
        with self.lock, self.saved.open("a") as file:
            print(json.dumps({"request": name, "reply": text}), file=file)
        return text

    def write_questions(self, scenes: Iterable[Scene], job: Job) -> Iterator[Asked]:
        """In the scenes' order, however the replies arrive."""

        def take() -> Iterator[Asked]:
            scene, future = waiting.popleft()
            try:
                yield check(future.result(), scene, self.model)
            except Drop as reason:
                job.counts[f"dropped: {reason}"] += 1

        waiting: deque[tuple[Scene, Future[str]]] = deque()
        pool = ThreadPoolExecutor(self.jobs)
        try:
            for scene in scenes:
                if not (scene.relations or any(thing.attributes for thing in scene.objects.values())):
                    job.counts["dropped: a graph with no fact"] += 1
                    continue
                waiting.append((scene, pool.submit(self.reply, scene)))
                if len(waiting) >= 2 * self.jobs:
                    yield from take()
            while waiting:
                yield from take()
        finally:
            pool.shutdown(cancel_futures=True)  # waits for those in flight, which are paid for, and saves them
