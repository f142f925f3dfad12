"""prepare.py --writer, against a stand-in server on the loopback address."""

import base64
import json
import threading
from functools import partial
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from io import BytesIO

import pytest
from PIL import Image

import prepare
from common.console import UserError
from corpus.examples import Object
from sources.scene import Drop, Scene
from sources.writer import check
from tests.fixtures import read_lines
from tests.launching import (
    call,
)

KEY = "a-key-for-the-test"
GOOD = {"status": "ok", "question": "What is the cup on?", "answer": "desk", "targets": [[1, "on", 2]]}


class Handler(BaseHTTPRequestHandler):
    counting = threading.Lock()

    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        with self.counting:  # or two requests could get one number
            self.server.seen.append((self.headers["Authorization"], request))
            self.server.headers += str(self.headers)
            number = len(self.server.seen)
        status, text = self.server.behave(number)
        body = {"choices": [{"message": {"content": text}}]} if status == 200 else {"error": {"message": text}}
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.send_header("Retry-After-Ms", "1")
        self.send_header("Location", "/elsewhere")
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
        server.seen, server.headers = [], ""
        server.url = f"http://127.0.0.1:{server.server_port}/v1"
        flags = "--writer", server.url, "--writer-model", "m", "--limit", 12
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
    counts = capsys.readouterr().out
    assert (
        "9 kept, with targets; 1 dropped: a reply that is not the JSON asked for; 1 dropped: a reply that is empty"
        in counts
    )
    assert "1 dropped: the server refused the request" in counts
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


@pytest.mark.parametrize("reply", [{"status": "reject"}, GOOD, GOOD | {"answer": "floor"}])
def test_the_limit_counts_requests_and_is_required(server, tmp_path, reply):
    server.behave = lambda n: (200, json.dumps(GOOD if n == 1 else reply))
    server.convert("--limit", 5)
    server.convert("--limit", 5)
    assert len(server.seen) == 5
    with pytest.raises(UserError, match="--writer needs --limit"):
        call(prepare, "gqa", "--root", tmp_path, "--writer", server.url, "--writer-model", "m")


@pytest.mark.parametrize(
    ("status", "text", "most", "shown"),
    [(400, "no images here", 3, "no images here"), (404, "no such model", 1, "no such model"), (200, "", 3, "empty")]
    + [(307, "moved", 1, "307")],
)
def test_an_error_that_repeats_stops_it_and_a_mended_server_is_asked_again(server, tmp_path, status, text, most, shown):
    server.behave = lambda _: (status, text)
    with pytest.raises(UserError, match=shown):
        server.convert("--writer-jobs", 1)
    assert len(server.seen) == most
    server.behave = lambda _: (200, json.dumps(GOOD))
    server.convert()
    assert len(read_lines(tmp_path / "w.jsonl")) == 12


@pytest.mark.parametrize(("refused", "jobs"), [({1, 3, 5}, 1), ({1, 3, 5}, 8), ({1, 2, 3}, 1)])
def test_photos_that_are_always_refused_do_not_stop_every_rerun(server, tmp_path, refused, jobs):
    def behave(number, outage_from):
        url = server.seen[number - 1][1]["messages"][0]["content"][0]["image_url"]["url"]
        scene = round(Image.open(BytesIO(base64.b64decode(url.partition(",")[2]))).getpixel((0, 0))[0] / 20)
        return (400, "not this one") if scene in refused else (401 if scene >= outage_from else 200, json.dumps(GOOD))

    server.behave = partial(behave, outage_from=8)
    with pytest.raises(UserError, match="in a row" if 2 in refused else "401"):
        server.convert("--writer-jobs", jobs)
    server.behave = partial(behave, outage_from=12)
    server.convert("--writer-jobs", jobs)
    assert {int(record["id"].split("-")[1]) for record in read_lines(tmp_path / "w.jsonl")} == set(range(12)) - refused


def test_a_model_that_never_writes_json_is_not_paid_for_long(server, monkeypatch):
    monkeypatch.setattr("sources.writer.MOST_UNUSABLE", 4)
    server.behave = lambda _: (200, "What a nice photo!")
    with pytest.raises(UserError, match="What a nice photo"):
        server.convert("--writer-jobs", 1)
    assert len(server.seen) == 4


def test_a_placeholder_key_and_a_thought_with_braces_spoil_nothing(server, tmp_path, monkeypatch):
    monkeypatch.setenv("WRITER_API_KEY", "x")
    asked = GOOD | {"question": "What is the cup on, next to the box?"}
    server.behave = lambda _: (200, f'<think>Not {{"status": "reject"}} {{</think>{{ok}} {json.dumps(asked)} }}')
    server.convert("--limit", 1)
    assert read_lines(tmp_path / "w.jsonl")[0]["question"].startswith(asked["question"])


def test_a_photos_own_notes_are_not_sent(server, tmp_path):
    exif = Image.Exif()
    exif[0x010E] = "private"
    Image.new("RGB", (100, 50)).save(tmp_path / "images/0.jpg", comment="private", exif=exif, xmp=b"private")
    server.behave = lambda _: (200, json.dumps(GOOD))
    server.convert("--limit", 1)
    url = server.seen[0][1]["messages"][0]["content"][0]["image_url"]["url"]
    assert b"private" not in base64.b64decode(url.partition(",")[2])


def test_a_users_file_in_the_place_of_the_replies_is_left_alone(server, tmp_path):
    (tmp_path / "w.replies").write_text("mine")
    with pytest.raises(UserError, match="did not write it"):
        server.convert()
    assert (tmp_path / "w.replies").read_text() == "mine" and not server.seen


def test_nothing_meant_for_openai_is_sent_to_another_server(server, monkeypatch):
    monkeypatch.delenv("WRITER_API_KEY")
    for name in ("API_KEY", "ADMIN_KEY", "ORG_ID", "PROJECT_ID"):
        monkeypatch.setenv(f"OPENAI_{name}", KEY)
    monkeypatch.setenv("OPENAI_CUSTOM_HEADERS", f"X-Gateway: {KEY}")
    server.behave = lambda _: (200, json.dumps(GOOD))
    server.convert("--limit", 1)
    assert {key for key, _ in server.seen} == {"Bearer none"} and KEY not in server.headers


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
