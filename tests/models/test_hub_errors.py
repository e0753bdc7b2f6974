"""What a user is told when a published encoder cannot be fetched. The Hub is a server on loopback."""

import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import huggingface_hub.constants
import pytest

from cdnet.config.encoders import parse_frozen
from cdnet.errors import Refusal
from cdnet.models import published

ANSWERS = {
    "/MahmoodLab/UNI/": (401, "GatedRepo"),
    "/owner/data/resolve/main/": (404, "EntryNotFound"),
    "/owner/data/": (404, "RevisionNotFound"),
    "/": (401, "RepoNotFound"),
}


class Hub(BaseHTTPRequestHandler):
    def do_HEAD(self):
        status, code = next(answer for start, answer in ANSWERS.items() if self.path.startswith(start))
        self.send_response_only(status)
        self.send_header("X-Error-Code", code)
        self.send_header("Content-Length", "0")
        self.end_headers()


@pytest.fixture
def online(hub, monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}"
        template = url + "/{repo_id}/resolve/{revision}/{filename}"
        for name, value in {"ENDPOINT": url, "HUGGINGFACE_CO_URL_TEMPLATE": template, "HF_HUB_OFFLINE": False}.items():
            monkeypatch.setattr(huggingface_hub.constants, name, value)
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        yield
        server.shutdown()


def refusal(name):
    with pytest.raises(Refusal) as caught:
        published.fetch(parse_frozen(name))
    return str(caught.value)


def test_each_answer_of_the_hub_has_its_own_advice(online):
    assert "MahmoodLab/UNI is gated" in refusal("uni")
    assert "Did you mean paige-ai/Virchow2?" in refusal("paige-ai/Virchov2@20x")
    assert "no repository owner/absent" in refusal("owner/absent@20x")
    assert "no such branch" in refusal("owner/data@v9@20x")
    assert "lacks the config.json" in refusal("owner/data@20x")


def test_an_offline_machine_is_told_to_give_a_folder(hub, tmp_path):
    assert "HF_HUB_OFFLINE is set" in refusal("uni") and "--encoder uni:FOLDER" in refusal("uni")
    assert "local-dir:FOLDER@SCALE" in refusal("test_resnet@5x")
    assert "There is no folder" in refusal(f"uni:{tmp_path}/typo")


def test_a_mistyped_timm_name_gets_the_nearest_ones():
    assert "vit_small_patch16_224.dino" in refusal("vit_smal_patch16_224.dino@5x")
    assert "no weights named 'dno'" in refusal("vit_small_patch16_224.dno@5x")


@pytest.mark.parametrize(
    ("name", "advice"),
    [("MahmoodLab/UNI", "Write 'uni'"), ("owner/mine", "its model card"), ("resnet50", "'resnet50@5x' is quick")],
)
def test_the_advice_on_a_missing_scale_suits_the_encoder(name, advice):
    with pytest.raises(Refusal, match=advice):
        parse_frozen(name)
