"""prepare.py --writer, against a stand-in server on the loopback address."""

import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from PIL import Image

import prepare
from common.errors import UserError
from data import Object
from sources.scene import Drop, Scene
from sources.writer import check
from tests.fixtures import read_lines
from tests.launching import (
    call,
)

KEY = "a-key-for-the-test"
GOOD = {"status": "ok", "question": "What is the cup on?", "answer": "desk", "targets": [[1, "on", 2]]}


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.seen.append((self.headers["Authorization"], request))
        status, text = self.server.behave(len(self.server.seen))
        body = {"choices": [{"message": {"content": text}}]} if status == 200 else {"error": {"message": text}}
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.send_header("Retry-After-Ms", "1")
        self.end_headers()
        self.wfile.write(json.dumps(body).encode())

    def log_message(self, *_):
        pass


@pytest.fixture
def server(tmp_path, monkeypatch):
    """With twelve GQA scenes to ask it about."""
    monkeypatch.setenv("WRITER_API_KEY", KEY)
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    box = {"x": 0, "y": 0, "w": 50, "h": 25, "attributes": [], "relations": []}
    objects = {"1": box | {"name": "cup", "relations": [{"name": "on", "object": "2"}]}, "2": box | {"name": "desk"}}
    scenes = {i: {"width": 100, "height": 50, "objects": objects} for i in range(12)}
    (tmp_path / "val_sceneGraphs.json").write_text(json.dumps(scenes))
    (tmp_path / "images").mkdir()
    for i in scenes:
        Image.new("RGB", (100, 50), (20 * i, 0, 0)).save(tmp_path / f"images/{i}.jpg")
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.seen = []
        flags = "--writer", f"http://127.0.0.1:{server.server_port}/v1", "--writer-model", "m"
        server.convert = lambda *more: call(
            prepare, "gqa", "--root", tmp_path, "--out", tmp_path / "w.jsonl", *flags, *more
        )
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.shutdown()


def test_rate_limits_are_waited_out_and_bad_replies_counted(server, tmp_path, capsys):
    script = {1: (429, "slow down"), 2: (503, "busy"), 3: (200, "Sure!"), 4: (200, None), 5: (400, "no")}
    server.behave = lambda n: script.get(n, (200, f"```json\n{json.dumps(GOOD)}\n```"))
    server.convert("--writer-jobs", 1)
    counts = "9 kept, with targets; 2 dropped: a reply that is not the JSON asked for; 1 dropped: the server refused"
    assert counts in capsys.readouterr().out
    assert {(r["writer"], r["answer"]) for r in read_lines(tmp_path / "w.jsonl")} == {("m", "desk")}
    key, request = server.seen[0]
    image, text = request["messages"][0]["content"]
    assert key == f"Bearer {KEY}" and image["image_url"]["url"].startswith("data:image/jpeg;base64,")
    assert '"box": [0, 0, 500, 500]' in text["text"]


def test_requests_run_together_and_come_out_in_order(server, tmp_path):
    together = threading.Barrier(4, timeout=60)
    server.behave = lambda _: (together.wait(), (200, json.dumps(GOOD)))[1]
    server.convert("--writer-jobs", 4)
    assert [record["id"] for record in read_lines(tmp_path / "w.jsonl")] == [f"gqa-{i}-w" for i in range(12)]


def test_after_a_crash_nothing_is_paid_for_twice_and_the_key_is_nowhere(server, tmp_path, capsys):
    server.behave = lambda n: (200, json.dumps(GOOD | {"echo": KEY})) if n <= 5 else (401, f"bad key {KEY}")
    with pytest.raises(UserError, match="bad key <key>"):
        server.convert("--writer-jobs", 3)
    assert not (tmp_path / "w.jsonl").exists()
    with (tmp_path / "w.replies").open("a") as file:
        file.write('{"request": "cut sh')
    server.seen, server.behave = [], lambda _: (200, json.dumps(GOOD))
    server.convert()
    assert (len(server.seen), len(read_lines(tmp_path / "w.jsonl"))) == (7, 12)
    assert KEY not in "".join([*capsys.readouterr(), *(path.read_text() for path in tmp_path.glob("w.*"))])


def test_openais_key_is_not_sent_to_another_server(server, monkeypatch):
    monkeypatch.delenv("WRITER_API_KEY")
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    server.behave = lambda _: (200, json.dumps(GOOD))
    server.convert("--limit", 1)
    assert {key for key, _ in server.seen} == {"Bearer none"}


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"status": "reject"}, "declined"),
        ({"targets": "on"}, "not the JSON"),
        ({"targets": [[1, ["on"], 2]]}, "not in the graph"),
        ({"answer": 3}, "not the JSON"),
        ({"targets": []}, "not in the graph"),
        ({"targets": [[2, "on", 1]]}, "not in the graph"),
        ({"answer": "floor"}, "not in its targets"),
        ({"question": "What desk is it on?"}, "gives its answer away"),
        ({"question": "What is on the desk?", "answer": "cup"}, "several answers"),
    ],
)
def test_a_reply_is_checked_against_the_graph(change, cause):
    objects = {"1": Object("cup", ()), "2": Object("desk", ()), "3": Object("lamp", ())}
    scene = Scene("", [], objects, [("1", "on", "2"), ("3", "standing on", "2")])
    assert check(json.dumps(GOOD), scene, "m").targets == [("1", "on", "2")]
    with pytest.raises(Drop, match=cause):
        check(json.dumps(GOOD | change), scene, "m")
