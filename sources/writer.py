"""Questions written by a model, as in the paper (Appendix B), through any OpenAI-compatible server.

Each reply is saved as it arrives, under a digest of its request, so a second run pays only for what the first did not
finish. The key comes from WRITER_API_KEY alone: nothing in OPENAI_* is meant for whatever server --writer names.
"""

import base64
import hashlib
import json
import os
import threading
from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from io import BytesIO
from itertools import islice
from pathlib import Path
from typing import Any

import openai

from common.console import UserError
from common.files import drop_torn_line
from common.records import json_lines
from corpus.examples import HAS_ATTRIBUTE, Triplet, objects_in
from corpus.images import open_image
from corpus.words import named, stems
from sources.scene import Asked, Drop, Job, Scene
from sources.templates import fits, overlaps

LONGEST_SIDE, RETRIES = 1024, 8
MOST_FAILURES, MOST_UNUSABLE = 3, 30  # in a row: requests that bring no reply, and replies that are not the JSON
SHORTEST_SECRET = 8  # a shorter key is a placeholder such as "x", and its letters in a reply are no echo of it
NOT_JSON = "a reply that is not the JSON asked for"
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
    except UserError as error:
        raise Drop("unreadable image", error) from None
    objects = [
        {"id": id, "name": o.name, "attributes": o.attributes}
        | {"box": [round(1000 * n / side) for n, side in zip(o.box, image.size * 2, strict=True)]}
        for id, o in scene.objects.items()
    ]
    image.thumbnail((LONGEST_SIDE, LONGEST_SIDE))
    image.info.clear()  # or the photo's comment would be sent with it
    image.save(stored, "JPEG", quality=90)
    url = "data:image/jpeg;base64," + base64.b64encode(stored.getvalue()).decode()
    text = PROMPT + json.dumps({"objects": objects, "relations": scene.relations})
    return [{"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": text}]


def last_object(reply: str) -> Any:
    """The last JSON object with a status. A model may think aloud first, with braces of its own."""
    reply = reply.rpartition("</think>")[2]
    for start in reversed([i for i, character in enumerate(reply) if character == "{"]):
        with suppress(ValueError, RecursionError):
            found, _ = json.JSONDecoder().raw_decode(reply, start)
            if "status" in found:
                return found
    return None


def check(reply: str, scene: Scene, model: str) -> Asked:
    """The question in a reply, if the graph bears it out."""
    try:
        written = last_object(reply)
        if written["status"] != "ok":
            raise Drop("the writer declined")
        question, answer = written["question"].strip(), written["answer"].strip()
        targets: list[Triplet] = list(dict.fromkeys((str(s), str(r), str(o)) for s, r, o in written["targets"]))
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError):
        raise Drop(NOT_JSON) from None
    if "<key>" in question + answer:
        raise Drop("a reply that repeats the key")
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


class NoReply(Drop):
    """The server refused one request, or answered it with nothing. A rerun asks again."""


class Writer:
    def __init__(self, url: str, model: str, saved: Path, jobs: int) -> None:
        self.key = os.environ.get("WRITER_API_KEY", "").strip()
        for name in [name for name in os.environ if name.startswith("OPENAI_")]:
            del os.environ[name]  # the client would send the organisation, the project and headers of its own
        http = openai.DefaultHttpxClient(follow_redirects=False)  # the photos go to this server, and to no other
        self.client = openai.OpenAI(base_url=url, api_key=self.key or "none", max_retries=RETRIES, http_client=http)
        self.model, self.saved, self.jobs = model, saved, jobs
        self.lock, self.stopped = threading.Lock(), threading.Event()
        self.replies: dict[str, str] = {}  # of earlier runs; empty for a request that brought none
        self.failed: set[int] = set()  # the numbers of the scenes whose first request brought no reply
        self.unusable = 0

    def read_saved(self) -> None:
        start = b'{"request": '
        if self.saved.exists() and not start.startswith(self.saved.read_bytes()[: len(start)]):
            raise UserError(f"{self.saved}: --writer keeps its replies there, but did not write it; give another --out")
        drop_torn_line(self.saved)
        self.replies = {row.text("request"): row["reply"].strip() for row in json_lines(self.saved)}

    def save(self, name: str, reply: str) -> None:
        with self.saved.open("a") as file:
            print(json.dumps({"request": name, "reply": reply}), file=file)

    def without_key(self, text: str) -> str:
        return text.replace(self.key, "<key>") if len(self.key) >= SHORTEST_SECRET else text

    def stop(self, cause: str) -> UserError:
        self.stopped.set()
        return UserError(f"--writer: {cause}\nThe same command goes on from the replies in {self.saved}")

    def send(self, messages: Any) -> str:
        try:
            choice = self.client.chat.completions.create(model=self.model, messages=messages).choices[0]
            text = self.without_key(choice.message.content or "")
        except openai.BadRequestError as error:  # perhaps for this one photo
            raise NoReply(f"the server refused the request ({self.without_key(str(error)):.300})") from None
        except (openai.OpenAIError, ValueError, TypeError, AttributeError, IndexError) as error:
            raise self.stop(self.without_key(f"{type(error).__name__}: {error}")[:300]) from None
        if not text.strip() or choice.finish_reason == "length":
            raise NoReply("a reply that is empty or was cut short")
        return text

    def reply(self, number: int, scene: Scene) -> str:
        messages = [{"role": "user", "content": request(scene)}]
        name = hashlib.sha256(json.dumps([self.model, messages]).encode()).hexdigest()
        if self.replies.get(name):
            return self.replies[name]
        if self.stopped.is_set():
            raise Drop("not sent")
        try:
            text = self.send(messages)
        except NoReply as reason:
            if name not in self.replies:  # a photo that was refused before says nothing new about the server
                with self.lock:
                    self.save(name, "")
                    self.failed.add(number)
                    rows = (range(number - back, number - back + MOST_FAILURES) for back in range(MOST_FAILURES))
                    if any(map(self.failed.issuperset, rows)):
                        raise self.stop(f"{MOST_FAILURES} times in a row, {reason}") from None
            raise
        with self.lock:
            self.save(name, text)
            self.unusable = 0 if last_object(text) else self.unusable + 1
            if self.unusable >= MOST_UNUSABLE:
                raise self.stop(f"{MOST_UNUSABLE} times in a row, {NOT_JSON}; the last was {text!r:.200}")
        return text

    def write_questions(self, scenes: Iterable[Scene], job: Job, limit: int) -> Iterator[Asked]:
        """About the first `limit` scenes that hold a fact, in their order, however the replies arrive."""

        def with_facts() -> Iterator[Scene]:
            for scene in scenes:
                if scene.relations or any(thing.attributes for thing in scene.objects.values()):
                    yield scene
                else:
                    job.drop(f"the scene {scene.id}", Drop("a graph with no fact"))

        def take() -> Iterator[Asked]:
            scene, future = waiting.popleft()
            try:
                yield check(future.result(), scene, self.model)
            except Drop as reason:
                job.drop(f"the scene {scene.id}", reason)

        self.read_saved()
        waiting: deque[tuple[Scene, Future[str]]] = deque()
        pool = ThreadPoolExecutor(self.jobs)
        try:
            for number, scene in enumerate(islice(with_facts(), limit)):
                waiting.append((scene, pool.submit(self.reply, number, scene)))
                if len(waiting) >= 2 * self.jobs:
                    yield from take()
            while waiting:
                yield from take()
        finally:
            pool.shutdown(cancel_futures=True)  # waits for those in flight, which are paid for, and saves them
