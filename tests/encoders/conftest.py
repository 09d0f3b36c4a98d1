import json
import shutil

import pytest


class HubCache:
    """A Hugging Face cache with one model, laid out as the hub's client leaves it."""

    NAME = "owner/model"
    COMMIT = "0" * 40

    def __init__(self, root):
        self.repository = root / "models--owner--model"

    def add(self, folder):
        shutil.copytree(folder, self.repository / "snapshots" / self.COMMIT)
        self.write("refs/main", self.COMMIT)
        return self.NAME

    def list_files(self, *filenames):
        files = {filename: {"size": 1, "blob_id": self.COMMIT} for filename in filenames}
        self.write(f"trees/{self.COMMIT}.json", json.dumps({"format_version": 1, "files": files}))

    def write(self, filename, text):
        path = self.repository / filename
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)


@pytest.fixture
def hub_cache(tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "hub"))
    return HubCache(tmp_path / "hub")
